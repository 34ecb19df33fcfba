"""FlexAttention's block masks, as ours. A pair is visible in a full block, and in a partial one if mask_mod agrees."""

import weakref
from typing import Any

import torch
from torch import Tensor

from jitattn.core.problem import SOME_HIDDEN, SOME_VISIBLE, BlockGrid
from jitattn.hooks.block_masks import BlockLookup, BlockMask, grid_of, shifts_of

_tables: weakref.WeakKeyDictionary[Any, tuple[object, Tensor]] = weakref.WeakKeyDictionary()


class _FlexLookup(BlockLookup):
    """It reads the table too, which so stays right whatever `mask_mod` comes to read."""

    def __init__(self, states: Tensor, grid: BlockGrid, mask_mod: Any) -> None:
        super().__init__(states, grid)
        self.mask_mod = mask_mod

    def __call__(self, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        state, visible = self.state(b, h, q_idx, kv_idx), self.mask_mod(b, h, q_idx - self.first_position, kv_idx)
        return (state == SOME_VISIBLE) | ((state != SOME_HIDDEN) & visible)


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Which blocks of each row are among its first `counts` indices."""
    used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    marks = indices.new_zeros(*counts.shape, columns + 1, dtype=torch.bool)
    return marks.scatter_(-1, indices.long().where(used, columns).clamp(max=columns), True)[..., :columns]


def _states_from(lists: list[Tensor], columns: int) -> Tensor:
    states = torch.where(_listed(lists[0], lists[1], columns), SOME_VISIBLE | SOME_HIDDEN, SOME_HIDDEN)
    if lists[2:]:
        states = states.masked_fill(_listed(lists[2], lists[3], columns), SOME_VISIBLE)
    return states.to(torch.uint8)[(None,) * (4 - states.ndim)]


def _states(mask: Any, columns: int) -> Tensor:
    lists = [
        each
        for each in (mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices)
        if each is not None
    ]
    if torch.compiler.is_compiling():
        return _states_from(lists, columns)
    made_from = columns, [(id(each), each.is_inference() or each._version) for each in lists]
    if (known := _tables.get(mask)) and known[0] == made_from:
        return known[1]
    states = _states_from(lists, columns)
    if not (states.is_cuda and torch.cuda.is_current_stream_capturing()):  # it would be filled only by a replay
        _tables[mask] = made_from, states
    return states


def converted(mask: Any, queries: int, keys: int) -> BlockMask:
    if not hasattr(mask, "kv_num_blocks"):
        raise TypeError(
            f"block_mask has type {type(mask).__name__}, but must come from jitattn.compat.torch.create_block_mask."
        )
    if tuple(mask.seq_lengths) != (queries, keys):
        raise ValueError(
            f"block_mask is for {mask.seq_lengths} queries and keys, but the call has {(queries, keys)}. Make it again."
        )
    grid = grid_of(queries, keys, *shifts_of("BLOCK_SIZE", mask.BLOCK_SIZE))
    states = _states(mask, -(-keys >> grid.key_shift))
    return BlockMask(_FlexLookup(states, grid, mask.mask_mod), states, grid)
