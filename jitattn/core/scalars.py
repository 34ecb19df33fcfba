"""Checks of scalar arguments. Each takes the name that the caller knows, and gives a plain Python number."""

import numbers
from typing import Any

# Kernels add these limits to positions in 32 bits. No sequence is this long, so a larger value means the same.
LARGEST_LIMIT = 2**30 - 1

# Scales and caps are multiplied and inverted in float32, where larger ones would give NaN.
_LARGEST_FACTOR = 1e30


def integer(name: str, value: Any) -> int:
    if type(value) is not int:
        if not isinstance(value, numbers.Integral) or isinstance(value, bool):
            raise _wrong_type(name, value, "an int")
        value = int(value)
    return value if value < LARGEST_LIMIT else LARGEST_LIMIT


def count(name: str, value: object) -> int:
    if (number := integer(name, value)) < 0:
        raise ValueError(f"{name} is {number}, but cannot be negative.")
    return number


def limit(name: str, value: object) -> int:
    """Any negative one means none."""
    return max(integer(name, value), -1)


def real(name: str, value: object) -> float:
    if type(value) is not float and (not isinstance(value, numbers.Real) or isinstance(value, bool)):
        raise _wrong_type(name, value, "a float")
    if not abs(number := float(value)) <= _LARGEST_FACTOR:
        raise ValueError(f"{name} is {value}, but must be finite, and at most {_LARGEST_FACTOR:g} in size.")
    return number


def cap(name: str, value: object) -> float:
    if (number := real(name, value)) and number < 1 / _LARGEST_FACTOR:
        raise ValueError(f"{name} is {number}, but must be at least {1 / _LARGEST_FACTOR:g}, or 0 for no cap.")
    return number


def probability(name: str, value: object) -> float:
    if not 0 <= (number := real(name, value)) <= 1:
        raise ValueError(f"{name} is {number}, but must be from 0 to 1.")
    return number


def flag(name: str, value: object) -> bool:
    if type(value) is not bool and (hasattr(value, "__len__") or value not in (0, 1, None)):
        raise _wrong_type(name, value, "True or False")
    return bool(value)


def strict_flag(name: str, value: object) -> bool:
    """For one whose default is True, where None must not read as False."""
    if type(value) is not bool:
        raise TypeError(f"{name} has type {type(value).__name__}, but must be True or False.")
    return value


def _wrong_type(name: str, value: object, wanted: str) -> TypeError:
    if hasattr(value, "data_ptr"):  # even printing a tensor would wait for the GPU
        return TypeError(f"{name} is a tensor, but must be {wanted}, known on the host. Pass {name}.item().")
    return TypeError(f"{name} is {value!r}, but must be {wanted}.")
