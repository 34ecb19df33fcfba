"""The hash of templates/triton/dropout.py, so that one backend's backward pass can follow another's forward pass."""

from torch import Tensor

from jitattn.core import dropout

_WORD = 2**32 - 1  # unsigned 32-bit numbers travel as int64. Both factors are below 2**31, so no product overflows.


def _scrambled(x: Tensor) -> Tensor:
    x = x * 0x7FEB352D & _WORD
    return (x ^ (x >> 15)) * 0x2C1B3C6D & _WORD


def _absorbed(state: Tensor, index: Tensor) -> Tensor:
    x = (state + index) & _WORD
    x = _scrambled(x ^ (x >> 16))
    return x ^ (x >> 16)


def factors(probability: float, seeds: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    """What dropout multiplies each pair's probability by. The indices broadcast."""
    query_seed, key_seed = (_absorbed(seed, b.long()) for seed in seeds.long())
    hashes = _scrambled(_absorbed(_absorbed(query_seed, h), q_idx) ^ _absorbed(key_seed, kv_idx))
    return (hashes >= dropout.threshold(probability)).float() * dropout.scale(probability)
