"""The numbers that every backend's dropout works with."""


def threshold(probability: float) -> int:
    """A pair is kept if its 32-bit hash is at least this."""
    return min(round(probability * 2**32), 2**32 - 1)


def scale(probability: float) -> float:
    """Of the probabilities that are kept."""
    return 0.0 if probability == 1 else 1 / (1 - probability)
