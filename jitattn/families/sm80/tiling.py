"""The prefill kernel's tile, from a target's registers and shared memory. docs/design/sm80.md derives the order."""

import functools
from dataclasses import dataclass, replace

from jitattn.core.targets import RESERVED_BYTES, SHARED_BYTES
from jitattn.core.variant import Variant
from jitattn.families.cuda.recipes import SWIZZLE_BYTES, row_bytes

_SCHEDULER_BYTES = 1024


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
        """Of Q's subtiles, which have four steps each, those that the second stage holds until they are in registers."""
        subtile = self.rows * SWIZZLE_BYTES
        held = -(-self.held_steps // 4) if self.held_steps == _steps(variant) else self.held_steps // 4
        return subtile * min(held, self.block_keys * sum(_row_bytes(variant)) // subtile)

    def shared_bytes(self, variant: Variant) -> int:
        key, value = _row_bytes(variant)
        while_attending = 2 * self.block_keys * (key + value) + self.rows * key - self.lent_bytes(variant)
        return max(while_attending, self.rows * value) + _SCHEDULER_BYTES

    def fits(self, variant: Variant, arch: str) -> bool:
        return self.ctas_per_sm * (self.shared_bytes(variant) + RESERVED_BYTES) <= SHARED_BYTES[arch] + RESERVED_BYTES


@functools.lru_cache(maxsize=256)
def tiling_for(variant: Variant, arch: str) -> Tiling:
    size = max(variant.head_dim, variant.head_dim_v)
    options = [Tiling(4, 32, 96, 4, 2)] * (size <= 64) + [Tiling(4, 32, 48, 0, 2), Tiling(4, 32, 32, 4, 2)] * (variant.head_dim_v <= 128)
    options = [*options * (not variant.hooks), Tiling(4, 16, 32, 14, 2), Tiling(8, 16, 32, 14, 1)]
    options = [replace(each, held_steps=min(each.held_steps, _steps(variant))) for each in options]
    return next(each for each in options if each.fits(variant, arch))
