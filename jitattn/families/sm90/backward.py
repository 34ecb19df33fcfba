"""The backward pass: tiles of keys on wgmma, between a kernel that prepares the rows and one that rounds the sums."""

import contextlib
import functools
from dataclasses import asdict, replace
from typing import NamedTuple

from jitattn.compiler.recipe import Constant, Parameter, Recipe
from jitattn.core.dtypes import HALVES
from jitattn.core.options import Op
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant
from jitattn.families.cuda.parameters import Values, common_values
from jitattn.families.cuda.recipes import may_start_early, round_up
from jitattn.families.family import BACKWARD, Family, Serves, up_to
from jitattn.families.sm90 import backward_scratch, recipes
from jitattn.families.sm90.backward_tiling import (
    CONSUMERS,
    GROUP_KEYS,
    Tiling,
    hooks_load_by_query,
    shared_bytes,
    tiling_for,
)
from jitattn.families.sm90.tensor_maps import clipping_map
from jitattn.families.strides import stride_names
from jitattn.runtime.launch import Launch

# Under a causal mask the longest tile takes twice the mean, so about that many tiles for each SM can end together.
_BALANCED_TILES, _FEWEST_TILES = 2, 1.75
_ROW_THREADS = 256  # of the first and the last kernel
_SIZES = ("heads", "tile_heads", "parts", "query_blocks", "sink_groups")
_ORDER = ("section_tiles", "last_section_tiles", "deterministic", "clears_sums", "looks_early")
_COMMON = (
    Parameter("dsinks", "pointer", "float"),
    *backward_scratch.PARAMETERS,
    *(Parameter(name, "i32") for name in _SIZES + _ORDER),
    *(Parameter(name, "i64") for names in stride_names("dout", "dk", "dv").values() for name in names),
)
_PREPROCESS = (
    *(Parameter(name, "pointer", "const char") for name in ("out", "dout")),
    Parameter("dlse", "pointer", "const float"),
)
_MAPPED = stride_names("q", "dout", "k", "v", "dk", "dv")
_MAIN = tuple(Parameter(name, "tensor_map") for name in _MAPPED)
_POSTPROCESS = tuple(Parameter(name, "pointer", "u16") for name in ("dq", "dk", "dv"))


class Kernels(NamedTuple):
    preprocess: Recipe
    main: Recipe
    postprocess: Recipe


@functools.lru_cache(maxsize=256)
def kernels(variant: Variant) -> Kernels:
    """The mask, the group size and the order of the sums are launch arguments, so that few kernels serve all calls."""
    tiling = tiling_for(variant)
    plain = Variant(variant.dtype, variant.dtype, variant.head_dim, variant.head_dim_v, mask="local")
    hooked = replace(plain, hooks=variant.hooks)
    whole = replace(variant, group_size=1, mask=plain.mask)
    tile: dict[str, Constant] = {name: getattr(tiling, name) for name in ("tile_keys", "block_queries", "dq_columns")}
    tile["tile_bytes"] = backward_scratch.TILE_BYTES

    def by_rows(role: str, own: Variant, parameters: tuple[Parameter, ...], shared: int = 0) -> Recipe:
        name = f"{own.formats}{own.tags}-{tiling.tile_keys}x{tiling.block_queries}"
        constants, parameters = tile | {"threads": _ROW_THREADS}, parameters + _COMMON
        return recipes.recipe(role, name, own, constants, parameters, threads=_ROW_THREADS, shared_bytes=shared)

    columns = {"dk_columns": round_up(variant.head_dim, 16), "dv_columns": round_up(variant.head_dim_v, 16)}
    return Kernels(
        by_rows("backward_preprocess", hooked, _PREPROCESS),
        recipes.recipe(
            "backward",
            whole.formats + whole.tags,
            whole,
            tile | asdict(tiling) | columns | {"hooks_load_by_query": hooks_load_by_query(variant)},
            _MAIN + _COMMON,
            threads=128 * (1 + CONSUMERS),
            shared_bytes=shared_bytes(variant, tiling),
        ),
        by_rows("backward_postprocess", plain, _POSTPROCESS, 4 * _ROW_THREADS // 32),
    )


def tile_heads(problem: Problem, tiling: Tiling) -> int:
    """The query heads of a tile: a whole group, whose dK and dV then never leave registers, unless SMs would idle."""
    group, keys = problem.variant.group_size, problem.layouts.k
    tiles = problem.heads * backward_scratch.count_blocks(keys, problem.batch, tiling.tile_keys)
    most = max(int(tiles / (_FEWEST_TILES * problem.usable_sms)), 1)
    return next(heads for heads in range(min(group, most), 0, -1) if group % heads == 0)


def _tensor_values(problem: Problem, tiling: Tiling) -> Values:
    values: Values = {}
    for name, names in _MAPPED.items():
        layout = getattr(problem.layouts, name)
        _, row, head = strides = layout.byte_strides()
        rows = tiling.block_queries if name in ("q", "dout") else GROUP_KEYS
        values[name] = clipping_map(layout.dtype, *layout.shape[-2:], row, head, 1, rows)
        values.update(zip(names, strides, strict=True))
    return values


def _order_values(problem: Problem, tiling: Tiling, heads: int) -> Values:
    """The order of the tiles, each of which has so many `heads`, and that of their sums of dQ."""
    sms = problem.usable_sms
    # With these, a deterministic tile starts about two steps after the one that it waits for.
    section = 4 * sms * tiling.block_queries // tiling.tile_keys if problem.deterministic else sms // 2
    return {
        "section_tiles": max(section // heads, 1),
        "last_section_tiles": _BALANCED_TILES * sms,
        "deterministic": problem.deterministic,
        # A writer with two chunks a step has no time for a semaphore, and the first tile's would hold up the others.
        "clears_sums": tiling.splits_roles and not problem.deterministic,
        # Under a mask, tiles follow each other too closely for that.
        "looks_early": tiling.splits_roles or problem.variant.mask == "full",
    }


def launches(problem: Problem) -> tuple[Launch, ...]:
    tiling = tiling_for(problem.variant)
    heads = tile_heads(problem, tiling)
    parts = problem.heads // heads
    scratch = backward_scratch.place(problem, tiling, parts)
    values = common_values(problem, 0) | _tensor_values(problem, tiling) | _order_values(problem, tiling, heads)
    values |= scratch.offsets
    values.update(zip(_SIZES, (problem.heads, heads, parts, scratch.query_blocks, scratch.sink_groups), strict=True))
    blocks = scratch.query_blocks * problem.heads
    grids = blocks, min(problem.usable_sms, scratch.tiles), blocks + scratch.key_groups * problem.kv_heads
    return tuple(
        Launch(recipe, (ctas, 1, 1), values, scratch.size, may_start_early(problem))
        for recipe, ctas in zip(kernels(problem.variant), grids, strict=True)
    )


def _score_mod_limit(variant: Variant, _: str) -> str | None:
    if not variant.hooks:
        return None
    from jitattn.hooks.ir.derivative import derivative

    with contextlib.suppress(ValueError):  # the derivative is too large, and so not 1
        if derivative(variant.hooks) is None:
            return None
    return "the derivative of its score_mod is not 1, as that of a bias is"


FAMILY = Family(
    name="sm90/backward",
    op=Op.BACKWARD,
    archs={recipes.ARCH},
    serves=Serves(options=BACKWARD | {"score_mod", "mask_mod"}, dtypes=HALVES, head_dims=[(up_to(256),) * 2]),
    variant_limit=_score_mod_limit,
    recipes=lambda variant, _: kernels(variant),
    steps=launches,
)
