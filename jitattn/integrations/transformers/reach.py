"""Measures the narrowest window that holds a dense mask, so that kernels skip the blocks outside it.

An image's tokens see each other, so such a mask is not causal. But none sees further ahead than the image is long.
"""

from functools import partial

import torch
from torch import Tensor

from jitattn.integrations.transformers.mask import Mask, Question


def question(visible: Tensor) -> Question:
    """`visible` is (batch, 1, queries, keys)."""
    queries, keys = visible.shape[2:]
    pairs = visible.any(0)[0].to(torch.uint8)
    (sees, first), after_last = pairs.max(1), pairs.flip(1).max(1).indices
    last, query = keys - 1 - after_last, torch.arange(queries, device=visible.device)
    extents = torch.stack((query - first, last - query, last + 1))
    facts = extents.where(sees.bool(), -queries - keys).amax(1)
    return Question(facts, partial(_narrow, queries, keys, visible.device))


def _narrow(queries: int, keys: int, device: torch.device, mask: Mask, behind: int, ahead: int, end: int) -> None:
    end = max(end, min(queries, keys))
    if end < keys:  # the rest of a static cache
        mask.key_ends = torch.full(mask.shape[:1], end, dtype=torch.int32, device=device)
    # A kernel puts the last query at the last key.
    left, right = max(behind + end - queries, 0), max(ahead - end + queries, 0)
    mask.window = left if left < end - 1 else -1, right if right < queries - 1 else -1
