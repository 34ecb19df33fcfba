"""Prefill: tiles of query rows on mma.sync, whose warps all load and all multiply."""

import functools
from dataclasses import asdict, replace
from typing import NamedTuple

from jitattn.compiler.recipe import Parameter, Recipe
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant
from jitattn.families.cuda import recipes, split_kv, tiles
from jitattn.families.cuda.parameters import by_address, common_values
from jitattn.families.sm80.tiling import Tiling, tilings_for
from jitattn.runtime.launch import Launch

_PARAMETERS = (*by_address("q", "k", "v"), *tiles.PARAMETERS, Parameter("sms", "i32"))
_SHORT_KEYS = 512  # for each SM. With more, splits of large tiles fill the GPU at less cost.


class Form(NamedTuple):
    shape: tiles.Shape
    recipe: Recipe


def _form(variant: Variant, arch: str, tiling: Tiling) -> Form:
    """Masks and pages cost little beside these products, so they are left to run time."""
    pack = 1 if variant.blocks == "per_head" else max(tiles.packs_of(variant.group_size, tiling.rows))
    variant = replace(variant, group_size=pack, mask="local", page_size=0)
    constants = asdict(tiling) | split_kv.constants(variant, tiling.rows)
    constants |= {
        "can_split": variant.blocks == "none",
        "consumers": tiling.warps // 4,
        "p_type": recipes.TYPES[recipes.p_dtype(variant)],
        "output_columns": recipes.round_up(variant.head_dim_v, 16),
        "packed_heads": pack,
        "lent_bytes": tiling.lent_bytes(variant),
        "group_rows": tiling.rows,
        "anchor_keys": 0,
    }
    built = recipes.recipe(
        "prefill",
        f"{variant.formats}-g{pack}{variant.tags}-rows{tiling.rows}",
        variant,
        constants,
        _PARAMETERS,
        arch=arch,
        template="sm80/prefill",
        threads=32 * tiling.warps,
        shared_bytes=tiling.shared_bytes(variant),
    )
    return Form(
        tiles.Shape(pack, tiling.rows, tiling.rows // pack, tiling.block_keys, ctas_per_sm=tiling.ctas_per_sm), built
    )


@functools.lru_cache(maxsize=256)
def forms(variant: Variant, arch: str) -> tuple[Form, ...]:
    return tuple(_form(variant, arch, tiling) for tiling in tilings_for(variant, arch))


def all_recipes(variant: Variant, arch: str) -> list[Recipe]:
    return [form.recipe for form in forms(variant, arch)]


def _prefers_small_tiles(problem: Problem, large: tiles.Shape) -> bool:
    """Where half of a large tile would be padding, or where the time is that of a lone tile's way through its keys."""
    if 2 * problem.max_seqlen_q <= large.tokens:
        return True
    count, _, _ = tiles.counts(problem, large, 0)
    is_short = problem.num_splits == 1 or count * problem.max_seqlen_k <= _SHORT_KEYS * problem.usable_sms
    return count <= problem.usable_sms and is_short


def launch(problem: Problem, decode_tokens: int = 0) -> Launch:
    choices = forms(problem.variant, problem.device.arch)
    shape, recipe = choices[-_prefers_small_tiles(problem, choices[0].shape)]
    values = common_values(problem, decode_tokens)
    values["sms"] = problem.usable_sms
    grid, scratch_bytes = tiles.schedule(problem, values, shape, decode_tokens, 0)
    return Launch(recipe, grid, values, scratch_bytes)
