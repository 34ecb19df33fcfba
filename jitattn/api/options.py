"""Checks of a call's scalar arguments."""

import numbers
from typing import Any

from torch import Tensor

from jitattn.api.call import Options, argument_name

# Kernels add these limits to positions in 32 bits. No sequence is this long, so a larger value means the same.
LARGEST_LIMIT = 2**30 - 1

# Scales and caps are multiplied and inverted in float32, where larger ones would give NaN.
_LARGEST_FACTOR = 1e30


def checked(given: Options) -> Options:
    """The same options as plain Python numbers within their ranges."""
    entry, scale, max_q, max_k = given.entry, given.softmax_scale, given.max_seqlen_q, given.max_seqlen_k
    softcap = 0.0 if given.softcap is None else _finite(name := argument_name("softcap", entry), given.softcap)
    if softcap and softcap < 1 / _LARGEST_FACTOR:
        raise ValueError(f"{name} is {softcap}, but must be at least {1 / _LARGEST_FACTOR:g}, or 0 for no cap.")
    return Options(
        entry,
        None if scale is None else _finite(argument_name("softmax_scale", entry), scale),
        _flag("causal", given.causal),
        max(_integer("window_size[0]", given.window_left), -1),
        max(_integer("window_size[1]", given.window_right), -1),
        0 if given.attention_chunk is None else count("attention_chunk", given.attention_chunk),
        softcap,
        max(_integer("num_splits", given.num_splits), 0),
        count("sm_margin", given.sm_margin),
        _flag("return_softmax_lse", given.wants_lse),
        _flag("only_qv", given.only_qv),
        given.backend,
        None if max_q is None else count("max_seqlen_q", max_q),
        None if max_k is None else count(argument_name("max_seqlen_k", entry), max_k),
        None if given.cache_seqlen is None else count("cache_seqlens", given.cache_seqlen),
        _flag("rotary_interleaved", given.rotary_interleaved),
    )


def count(name: str, value: object) -> int:
    if (number := _integer(name, value)) < 0:
        raise ValueError(f"{name} is {number}, but cannot be negative.")
    return number


def _integer(name: str, value: Any) -> int:
    if type(value) is not int:
        if not isinstance(value, numbers.Integral) or isinstance(value, bool):
            raise _wrong_type(name, value, "an int")
        value = int(value)
    return value if value < LARGEST_LIMIT else LARGEST_LIMIT


def _finite(name: str, value: object) -> float:
    if type(value) is not float and (not isinstance(value, numbers.Real) or isinstance(value, bool)):
        raise _wrong_type(name, value, "a float")
    if not abs(number := float(value)) <= _LARGEST_FACTOR:
        raise ValueError(f"{name} is {value}, but must be finite, and at most {_LARGEST_FACTOR:g} in size.")
    return number


def _flag(name: str, value: object) -> bool:
    if type(value) is not bool and (hasattr(value, "__len__") or value not in (0, 1, None)):
        raise _wrong_type(name, value, "True or False")
    return bool(value)


def _wrong_type(name: str, value: object, wanted: str) -> TypeError:
    # Even printing a tensor would wait for the GPU.
    if isinstance(value, Tensor):
        return TypeError(f"{name} is a tensor, but must be {wanted}, known on the host. Pass {name}.item().")
    return TypeError(f"{name} is {value!r}, but must be {wanted}.")
