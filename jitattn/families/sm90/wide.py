"""The kernel for outputs of up to 512 columns, and its family for heads beyond the prefill kernel's."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace

from jitattn.compiler.recipe import Constant, Parameter, Recipe
from jitattn.core.dtypes import FP8
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant
from jitattn.families.cuda import split_kv, tiles
from jitattn.families.cuda.parameters import by_address, common_values
from jitattn.families.cuda.recipes import MAX_PREFILL_HEAD_DIM, SWIZZLE_BYTES, TYPES, round_up
from jitattn.families.family import FLASH_ATTENTION, Family, Serves, up_to
from jitattn.families.sm90 import recipes
from jitattn.families.sm90.recipes import Loader
from jitattn.families.sm90.tensor_maps import add_key_maps
from jitattn.runtime.launch import Launch

TILE_ROWS = BLOCK_KEYS = 64
MAX_HEAD_DIM = 512
_SUBTILE_COLUMNS = 64
_Q_ROPE_AND_BARRIER_BYTES = 11 * 1024
_PARAMETERS = (*by_address("q", "k_address", "v_address"), *tiles.PARAMETERS)


def operand_type(variant: Variant) -> str:
    """fp8 queries become float16, which takes a quarter of bfloat16's instructions."""
    return TYPES["float16" if variant.dtype == FP8 else variant.dtype]


def kernel_recipe(
    role: str, name: str, variant: Variant, constants: Mapping[str, Constant], parameters: tuple[Parameter, ...]
) -> Recipe:
    """MLA and sparse attention use it too."""
    is_latent = variant.qv or variant.indices
    stage_columns = variant.head_dim_v if is_latent else MAX_HEAD_DIM
    subtiles = max(-(-variant.head_dim_v // _SUBTILE_COLUMNS), 2)
    # The QK warpgroup's registers leave room for two subtiles of the output. The rest is one wgmma, or two alike.
    of_qk = 2 if subtiles in (6, 8) else 1
    of_pv = subtiles - of_qk
    own: dict[str, Constant] = {
        **constants,
        "stage_columns": stage_columns,
        "qk_group_columns": of_qk * _SUBTILE_COLUMNS,
        "pv_group_columns": of_pv * _SUBTILE_COLUMNS,
        "wgmma_columns": of_pv * _SUBTILE_COLUMNS // (2 if of_pv > 4 else 1),
        "operand": operand_type(variant),
    }
    shared_bytes = 3 * BLOCK_KEYS * (SWIZZLE_BYTES + 2 * stage_columns) + _Q_ROPE_AND_BARRIER_BYTES
    return recipes.recipe(role, name, variant, own, parameters, threads=256, shared_bytes=shared_bytes, template="wide")


def is_wide(variant: Variant) -> bool:
    return variant.head_dim > MAX_PREFILL_HEAD_DIM or variant.head_dim_v > MAX_PREFILL_HEAD_DIM


def box_keys(variant: Variant) -> int:
    return math.gcd(variant.page_size, BLOCK_KEYS)


def loaders(variant: Variant) -> tuple[Loader, ...]:
    """The first is the fastest. The last also serves left padding, which starts a request's keys inside a box."""
    if box_keys(variant) % 8:
        return ("gather",)
    return ("paged_tma", "gather") if variant.page_size else ("tma",)


def _shape(variant: Variant, loader: Loader) -> tiles.Shape:
    """TMA can feed two CTAs with one read of L2. An fp8 cache needs no more of L2 than it has."""
    ctas = 1 if loader == "gather" or variant.kv_dtype == FP8 else 2
    pack = recipes.packed_heads(variant)
    return tiles.Shape(pack, ctas * TILE_ROWS, ctas * TILE_ROWS // pack, BLOCK_KEYS, ctas)


@functools.lru_cache(maxsize=256)
def recipe(variant: Variant, loader: Loader) -> Recipe:
    """A mask costs little beside such products, so it is left to run time."""
    suffix, constants, keys_and_values = recipes.loading(loader, variant.page_size, box_keys(variant))
    shape = _shape(variant, loader)
    variant = replace(variant, group_size=shape.packed_heads, mask="local", page_size=0)
    constants |= split_kv.constants(variant, shape.rows) | {
        "block_keys": BLOCK_KEYS,
        "cluster_ctas": shape.ctas,
        "packed_heads": variant.group_size,
        "group_rows": TILE_ROWS,
        "output_columns": round_up(variant.head_dim_v, 16),
        "consumers": 2,
        "can_split": True,
        "anchor_keys": 0,
        "rope_dim": 0,
        "gather_warps": 4,
        "reads_keys_once": False,
    }
    name = f"{variant.formats}-g{variant.group_size}{variant.tags}{suffix}"
    return kernel_recipe("wide", name, variant, constants, (*keys_and_values, *_PARAMETERS))


def launch(problem: Problem, decode_tokens: int = 0, scratch_start: int = 0) -> Launch:
    variant, values = problem.variant, common_values(problem, decode_tokens)
    loader = loaders(variant)[-1 if problem.layouts.cache_leftpad else 0]
    grid, scratch_bytes = tiles.schedule(problem, values, _shape(variant, loader), decode_tokens, scratch_start)
    if loader != "gather":
        add_key_maps(values, problem, box_keys(variant))
    return Launch(recipe(variant, loader), grid, values, scratch_start + scratch_bytes, overlaps_predecessor=True)


FAMILY = Family(
    name="sm90/wide",
    archs={recipes.ARCH},
    serves=Serves(options=FLASH_ATTENTION, head_dims=[(up_to(MAX_HEAD_DIM),) * 2]),
    is_for=is_wide,
    recipes=lambda variant, _: [recipe(variant, loader) for loader in loaders(variant)],
    steps=lambda problem: (launch(problem),),
)
