"""The backward kernel's tile for each pair of head sizes, which registers and shared memory set."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jitattn.core.variant import Variant
from jitattn.families.cuda.recipes import round_up, row_bytes
from jitattn.families.sm90.recipes import SHARED_BYTES_LIMIT

CONSUMERS, GROUP_KEYS = 2, 64
CHUNK_SIDE = 64
CHUNK_BYTES = 4 * CHUNK_SIDE**2
_OPERAND_REGISTERS = 208  # of a consumer's 240, the most that ptxas gives to wgmma's operands without a spill
_HOOK_REGISTERS = 16
_BARRIER_BYTES = 512


@dataclass(frozen=True, slots=True)
class Tiling:
    tile_keys: int
    block_queries: int
    dq_columns: int
    q_stages: int = 2
    dout_stages: int = 2
    out_stages: int = 1
    dp_after_s: bool = False  # one after the other, in the same registers
    held_steps: int = 0  # of 16 columns of V, which a consumer keeps in registers
    early_steps: int = 0  # of wgmma that are still to be issued when the ping-pong barrier is released

    @property
    def splits_roles(self) -> bool:
        """Whether one consumer sums dV and the other dK."""
        return self.tile_keys == GROUP_KEYS


def chunks_across(columns: int) -> int:
    return -(-columns // CHUNK_SIDE)


def hooks_load_by_query(variant: Variant) -> bool:
    """Such loads cannot be shared by a thread's scores, and take many registers."""
    if not (hooks := variant.hooks):
        return False
    from jitattn.hooks.ir import analysis

    return any(hooks.nodes[index].operation == "load" for index in analysis.depending_on(hooks, "q_idx"))


def statistics_bytes(variant: Variant, tiling: Tiling) -> int:
    """Of a block's `RowStatistics`."""
    return (4 * (3 if variant.hooks else 2) + 2) * tiling.block_queries


def shared_bytes(variant: Variant, tiling: Tiling) -> int:
    query, value = (row_bytes(columns, variant.dtype) for columns in (variant.head_dim, variant.head_dim_v))
    scores = tiling.tile_keys * tiling.block_queries
    total = (
        tiling.tile_keys * (2 * tiling.dq_columns + value)
        + tiling.q_stages * (tiling.block_queries * query + statistics_bytes(variant, tiling))
        + tiling.dout_stages * tiling.block_queries * value
        + (scores * (2 + 4) if tiling.splits_roles else 2 * scores * 2)  # dS, and P or a second dS
        + CONSUMERS * tiling.out_stages * CHUNK_BYTES
    )
    return round_up(total + _BARRIER_BYTES, 1024)


def _operand_registers(variant: Variant, tiling: Tiling) -> int:
    """The most that a consumer with both dK and dV holds: S and dP, or one of them, and maybe the rounded P."""
    sums = (round_up(variant.head_dim, 16) + round_up(variant.head_dim_v, 16)) // 2
    scores = tiling.block_queries // 2 * (2 - tiling.dp_after_s)
    return sums + scores + tiling.block_queries // 4 * (variant.softcap or tiling.dp_after_s) + 4 * tiling.held_steps


def _tilings(variant: Variant) -> Iterator[Tiling]:
    """From best to worst, whether or not they fit."""

    def tiling(keys: int, queries: int) -> Tiling:  # each consumer needs a chunk of dQ to work on
        return Tiling(keys, queries, max(round_up(variant.head_dim, CHUNK_SIDE), CONSUMERS * CHUNK_SIDE**2 // queries))

    usual, wide = (tiling(groups * GROUP_KEYS, 64) for groups in (CONSUMERS, 1))
    if max(variant.head_dim, variant.head_dim_v) <= 64 and not hooks_load_by_query(variant):
        yield tiling(usual.tile_keys, 128)
    is_plain = not (variant.softcap or variant.hooks)
    if variant.head_dim_v > 64 and is_plain:
        yield replace(usual, held_steps=4, early_steps=2)  # without V in registers, an early release costs time
    yield usual
    if is_plain:  # a cap's derivative would have to outlive S
        yield replace(usual, dp_after_s=True)
    yield wide
    yield replace(wide, dout_stages=1)


@functools.lru_cache(maxsize=256)
def tiling_for(variant: Variant) -> Tiling:
    def fits(tiling: Tiling) -> bool:
        registers = _operand_registers(variant, tiling) + _HOOK_REGISTERS * bool(variant.hooks)
        has_registers = tiling.splits_roles or registers <= _OPERAND_REGISTERS
        return has_registers and shared_bytes(variant, tiling) <= SHARED_BYTES_LIMIT

    return next(filter(fits, (replace(each, out_stages=stages) for each in _tilings(variant) for stages in (2, 1))))
