"""Prefill: tiles of query rows on mma.sync, whose warps all load and all multiply."""

import functools
from dataclasses import asdict, replace

from jitattn.compiler.recipe import Recipe
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant
from jitattn.families.cuda import recipes, split_kv, tiles
from jitattn.families.cuda.parameters import by_address, common_values
from jitattn.families.sm80.tiling import tiling_for
from jitattn.runtime.launch import Launch

_PARAMETERS = (*by_address("q", "k", "v"), *tiles.PARAMETERS)


def _packed_heads(variant: Variant, tile_rows: int) -> int:
    """The query heads that share a tile: as many as divide the group, and leave at most one row in 32 unused."""
    group = 1 if variant.blocks == "per_head" else variant.group_size
    fitting = (heads for heads in range(min(group, tile_rows), 0, -1) if 32 * (tile_rows % heads) <= tile_rows)
    return next(heads for heads in fitting if group % heads == 0)


@functools.lru_cache(maxsize=256)
def _choices(variant: Variant, arch: str) -> tuple[tiles.Shape, Recipe]:
    """Masks and pages cost little beside these products, so they are left to run time."""
    tiling = tiling_for(variant, arch)
    pack = _packed_heads(variant, tiling.rows)
    variant = replace(variant, group_size=pack, mask="local", page_size=0)
    constants = asdict(tiling) | split_kv.constants(variant, tiling.rows)
    constants |= {
        "can_split": variant.blocks == "none",
        "consumers": tiling.warps // 4,
        "p_type": recipes.TYPES[recipes.p_dtype(variant)],
        "output_columns": recipes.round_up(variant.head_dim_v, 16),
        "packed_heads": pack,
        "lent_bytes": tiling.lent_bytes(variant),
        "group_tokens": 1,
        "loader": "Loader::gather",
        "box_keys": 1,
    }
    built = recipes.recipe(
        "prefill",
        f"{variant.formats}-g{pack}{variant.tags}",
        variant,
        constants,
        _PARAMETERS,
        arch=arch,
        template="sm80/prefill",
        threads=32 * tiling.warps,
        shared_bytes=tiling.shared_bytes(variant),
    )
    return tiles.Shape(pack, tiling.rows, tiling.block_keys, ctas_per_sm=tiling.ctas_per_sm), built


def recipe(variant: Variant, arch: str) -> Recipe:
    return _choices(variant, arch)[1]


def launch(problem: Problem, decode_tokens: int = 0) -> Launch:
    shape, built = _choices(problem.variant, problem.device.arch)
    values = common_values(problem, decode_tokens)
    grid, scratch_bytes = tiles.schedule(problem, values, shape, decode_tokens, 0)
    return Launch(built, grid, values, scratch_bytes)
