"""What an engine is asked, and what it answers."""

from typing import NamedTuple

TOP = 5  # log probabilities a token
Step = dict[int, float]  # those of the likeliest tokens


class Case(NamedTuple):
    model: str
    mode: str = "decode-graphs"  # in the server's MODES
    cache: str = "auto"
    # http, draft, mtp, dcp for context parallelism on two ranks, fa3 to run in its place, control to split keys,
    # or tower to serve the vision tower too
    extra: str = ""
    invariant: bool = False  # in vLLM's batch-invariant mode, or SGLang's deterministic one
    default: bool = False

    def __str__(self) -> str:
        parts = self.model, "invariant" * self.invariant, self.mode, self.cache, self.extra, "default" * self.default
        return "-".join(part for part in parts if part not in ("", "auto", "decode-graphs"))

    @property
    def baseline(self) -> "Case":
        return Case(self.model, cache=self.cache, invariant=self.invariant, default=True)


class Prompt(NamedTuple):
    tokens: list[int]
    images: tuple[int, ...] = ()  # a seed for each of its marks


class Answer(NamedTuple):
    prompt: list[int]  # with its images expanded
    images: tuple[int, ...]
    tokens: list[int]
    log_probabilities: list[Step]
    cached: int
