"""The prefill kernel's tile, from a target's registers and shared memory. docs/design/sm80.md derives the order."""

import functools
from dataclasses import dataclass

from jitattn.core.dtypes import FP8
from jitattn.core.targets import RESERVED_BYTES, SHARED_BYTES, capability_of
from jitattn.core.variant import Variant
from jitattn.families.cuda.recipes import SWIZZLE_BYTES, round_up, row_bytes

_SCHEDULER_BYTES = 1024

# Of a thread's 255, for O, S and Q. The others hold operands on their way, the softmax's state and addresses.
_TILE_REGISTERS, _HOOKED_TILE_REGISTERS = 192, 144

# Warps, the rows of each, and CTAs to an SM. Its 65,536 registers are those of eight such warps.
_CTAS = ((4, 32, 2), (4, 16, 2), (8, 16, 1), (4, 16, 1))


def _steps(variant: Variant) -> int:
    return -(-variant.head_dim // 16)


def _row_bytes(variant: Variant) -> tuple[int, int]:
    """Of a key and of a value in shared memory, where fp8 has been upcast."""
    return row_bytes(variant.head_dim, variant.out_dtype), row_bytes(variant.head_dim_v, variant.out_dtype)


@dataclass(frozen=True, slots=True)
class Tiling:
    warps: int
    warp_rows: int
    block_keys: int
    held_steps: int  # of Q, 16 columns each, that stay in registers
    ctas_per_sm: int

    @property
    def rows(self) -> int:
        return self.warps * self.warp_rows

    def lent_bytes(self, variant: Variant) -> int:
        """Of the subtiles of Q, four steps each, those that lie in the second stage until they are in registers."""
        subtile = self.rows * SWIZZLE_BYTES
        held = -(-self.held_steps // 4) if self.held_steps == _steps(variant) else self.held_steps // 4
        return subtile * min(held, self.block_keys * sum(_row_bytes(variant)) // subtile)

    def shared_bytes(self, variant: Variant) -> int:
        key, value = _row_bytes(variant)
        while_attending = 2 * self.block_keys * (key + value) + self.rows * key - self.lent_bytes(variant)
        return max(while_attending, self.rows * value) + _SCHEDULER_BYTES

    def fits(self, variant: Variant, arch: str) -> bool:
        if self.held_steps < 0 or self.block_keys % (4 * self.warps):  # a warp loads four rows at a time
            return False
        return self.ctas_per_sm * (self.shared_bytes(variant) + RESERVED_BYTES) <= SHARED_BYTES[arch] + RESERVED_BYTES


def _tiling(variant: Variant, warps: int, rows: int, ctas: int, keys: int) -> Tiling:
    """Q gets the registers that are left. Those may be fewer than none."""
    fragments, budget = rows // 16, _HOOKED_TILE_REGISTERS if variant.hooks else _TILE_REGISTERS
    spare = budget - fragments * (round_up(variant.head_dim_v, 16) + keys) // 2
    return Tiling(warps, rows, keys, min(spare // (4 * fragments), _steps(variant)), ctas)


def _has_room_for_32_rows(variant: Variant, arch: str) -> bool:
    """Blackwell's code for fp8 heads beyond 96 spills. Its tensor cores are slow enough to be fed with 16 rows."""
    spills = variant.kv_dtype == FP8 and variant.head_dim_v > 96 and capability_of(arch) >= 120
    return not (variant.hooks or spills)


def _block_widths(variant: Variant) -> tuple[int, ...]:
    if variant.hooks:
        return 64, 32  # a block mask's sides are powers of two
    return (32,) if variant.softcap and variant.head_dim_v > 64 else (64, 48, 32)  # a cap would spill with more


@functools.lru_cache(maxsize=256)
def tilings_for(variant: Variant, arch: str) -> tuple[Tiling, ...]:
    """The fastest, and one of half its rows if there is any. Both have the same blocks, so a row has the same bits."""
    ctas = _CTAS if _has_room_for_32_rows(variant, arch) else _CTAS[1:]
    tilings = (_tiling(variant, *cta, keys) for cta in ctas for keys in _block_widths(variant))
    best = next(each for each in tilings if each.fits(variant, arch))
    halves = (_tiling(variant, *cta, best.block_keys) for cta in _CTAS if 2 * cta[0] * cta[1] == best.rows)
    return best, *[each for each in halves if each.fits(variant, arch)][:1]
