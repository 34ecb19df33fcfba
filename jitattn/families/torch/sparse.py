"""Sparse attention in float32, for a few tokens at a time. It reads nothing on the host."""

import functools

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from jitattn.core.dtypes import FP8
from jitattn.core.packed_keys import PACKINGS
from jitattn.core.problem import Arguments, Problem
from jitattn.families.index_lists import PREFIXES

_TILE_ELEMENTS = 1 << 24  # of the gathered keys


def run(problem: Problem, given: Arguments) -> None:
    tokens, heads, variant = problem.batch, problem.heads, problem.variant
    lists = [_listed(given, prefix, tokens) for prefix in PREFIXES if getattr(given, f"{prefix}k") is not None]
    q, results = given.q.reshape(tokens, heads, -1), [vars(given).get(name) for name in ("out", "lse", "max_logits")]
    # A GPU's products round by their shapes, so batch invariance takes one token at a time.
    step = 1 if problem.num_splits == 1 else _TILE_ELEMENTS // (variant.head_dim * (problem.max_seqlen_k or 1)) or 1
    for first in range(0, tokens, step):
        rows = slice(first, first + step)
        tile = functools.partial(_attend, problem, [(cache, slots[rows]) for cache, slots in lists], given.sinks)
        with torch.autocast(q.device.type, enabled=False):
            parts = checkpoint(tile, q[rows], use_reentrant=False) if problem.needs_gradients else tile(q[rows])
        for result, part in zip(results, parts, strict=True):
            if result is not None:
                result.view(tokens, heads, -1)[rows] = part


def _listed(given: Arguments, prefix: str, tokens: int) -> tuple[Tensor, Tensor]:
    """A cache of (pages, slots, width), and each token's slots, with -1 for every entry that does not count."""
    cache, indices, lengths = (getattr(given, prefix + name) for name in ("k", "indices", "topk_length"))
    cache, indices = (cache if cache.ndim == 4 else cache[None])[:, :, 0], indices.reshape(tokens, indices.shape[-1])
    counts = indices < cache.shape[0] * cache.shape[1]
    if lengths is not None:
        ends = lengths.reshape(-1, 1, 1).expand(-1, tokens // lengths.numel(), 1).reshape(tokens, 1)
        counts &= torch.arange(indices.shape[1], device=indices.device) < ends
    return cache, indices.where(counts, -1).long()


def _gathered(problem: Problem, cache: Tensor, slots: Tensor) -> Tensor:
    """Unused entries give zeros, whatever the cache holds."""
    dim, page_size, used = problem.variant.head_dim, cache.shape[1], slots.clamp(min=0)
    if not cache.numel():
        return slots.new_zeros((*slots.shape, dim), dtype=torch.float32)
    at = used // page_size, used % page_size
    keys = _unpacked(cache.view(torch.uint8), at, dim) if problem.variant.kv_dtype == FP8 else cache[at]
    return keys.float().masked_fill(slots[..., None] < 0, 0)


def _unpacked(cache: Tensor, at: tuple[Tensor, Tensor], dim: int) -> Tensor:
    packing, page_size = PACKINGS[dim], cache.shape[1]
    if packing.key_bytes == packing.slot_stride:
        narrow, scales, wide = cache[at].split_with_sizes([512, 16, 128], -1)
        scales = scales.view(torch.float32)
    else:
        keys, exponents = cache.flatten(1).split_with_sizes([page_size * packing.slot_stride, page_size * 8], 1)
        narrow, wide = keys.view(len(cache), page_size, -1)[at].split_with_sizes([448, 128], -1)
        scales = (exponents.view(len(cache), page_size, 8)[at][..., :7].int() << 23).view(torch.float32)
    groups = torch.unflatten(narrow.view(torch.float8_e4m3fn).float(), -1, (scales.shape[-1], -1))
    return torch.cat(((groups * scales[..., None]).flatten(-2).bfloat16(), wide.view(torch.bfloat16)), -1).float()


def _attend(
    problem: Problem, lists: list[tuple[Tensor, Tensor]], sinks: Tensor | None, q: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    keys = torch.cat([_gathered(problem, cache, slots) for cache, slots in lists], 1)
    unused = torch.cat([slots for _, slots in lists], 1)[:, None] < 0
    scores = (q.float() @ keys.mT * problem.softmax_scale).masked_fill(unused, -torch.inf)
    largest = torch.nn.functional.pad(scores, (0, 1), value=-torch.inf).amax(-1, keepdim=True)  # there may be no key
    is_empty = largest == -torch.inf
    row_max = largest.detach().masked_fill(is_empty, 0)
    probs = (scores - row_max).exp()
    row_sum = probs.sum(-1, keepdim=True).masked_fill(is_empty, 1)
    out, lse = probs @ keys[..., : problem.variant.head_dim_v] / row_sum, row_max + row_sum.log()
    if sinks is not None:
        out = out * (lse - sinks.float()[:, None]).sigmoid()
    return out, lse.masked_fill(is_empty, -torch.inf), largest
