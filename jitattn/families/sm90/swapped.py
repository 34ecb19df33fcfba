"""The kernel for MLA and sparse attention over an fp8 cache. Queries are its columns, so a tile may have few."""

from collections.abc import Mapping

from jitattn.compiler.recipe import Constant, Parameter, Recipe
from jitattn.core.dtypes import FP8
from jitattn.core.variant import Variant
from jitattn.families.cuda.recipes import row_bytes
from jitattn.families.sm90 import recipes
from jitattn.families.sm90.wide import BLOCK_KEYS, TILE_ROWS, operand_type

_TILE_ROWS = (16, 32, TILE_ROWS)
_PROBS_AND_BARRIER_BYTES = 22 * 1024


def serves(variant: Variant) -> bool:
    """DeepSeek's sizes. The wide kernel upcasts any others in shared memory."""
    return variant.kv_dtype == FP8 and (variant.head_dim, variant.head_dim_v) == (576 if variant.indices else 64, 512)


def tile_rows(variant: Variant, tokens: int = 1) -> tuple[int, ...]:
    """The sizes of a Q tile that calls with so many tokens a request, or more, can get. The first fits those best."""
    if not serves(variant):
        return (TILE_ROWS,)
    return tuple(rows for rows in _TILE_ROWS if rows >= min(tokens * variant.group_size, TILE_ROWS))


def kernel_recipe(
    role: str, name: str, variant: Variant, constants: Mapping[str, Constant], parameters: tuple[Parameter, ...]
) -> Recipe:
    fixed_bytes = int(constants["tile_rows"]) * row_bytes(576, variant.dtype) + _PROBS_AND_BARRIER_BYTES
    stage_bytes = BLOCK_KEYS * (656 if variant.indices else row_bytes(576, FP8))
    stages = (recipes.SHARED_BYTES_LIMIT - fixed_bytes) // stage_bytes
    own: dict[str, Constant] = {
        **constants,
        "stages": stages,
        "operand": operand_type(variant),
        "producer_registers": 40,
        "qk_registers": 120,
        "pv_registers": 176,
    }
    shared_bytes = fixed_bytes + stages * stage_bytes
    return recipes.recipe(
        role, name, variant, own, parameters, threads=512, shared_bytes=shared_bytes, template="swapped"
    )
