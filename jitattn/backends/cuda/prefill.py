"""The prefill kernel's tiles and recipes."""

import math
from dataclasses import asdict, dataclass, replace

from jitattn.backends.cuda import pieces, templates
from jitattn.backends.cuda.parameters import by_address
from jitattn.backends.cuda.templates import SHARED_BYTES_LIMIT, TYPES, Loader, round_up, row_bytes
from jitattn.compiler.recipe import Parameter, Recipe
from jitattn.variant import DType, Variant

GROUP_ROWS = 64
_BARRIER_BYTES = 2048
_PARAMETERS = (*by_address("out"), *pieces.PARAMETERS, Parameter("head_sets", "i32"))


@dataclass(frozen=True, slots=True)
class Tiling:
    consumers: int  # warpgroups of 64 rows
    block_keys: int
    narrow_keys: int  # the width of a last block that needs no more
    stages: int
    query_stages: int
    early_weights: int
    supplier_registers: int = 40


def _weight_dtype(variant: Variant) -> DType:
    """The type of the second product. fp8 values become float16, which takes a quarter of bfloat16's instructions."""
    return "float16" if variant.kv_dtype == "float8_e4m3fn" else variant.dtype


def _shared_bytes(variant: Variant, tiling: Tiling) -> int:
    query = max(row_bytes(variant.head_dim, variant.dtype), row_bytes(variant.head_dim_v, variant.out_dtype))
    total = tiling.consumers * tiling.query_stages * GROUP_ROWS * query + _BARRIER_BYTES
    for columns, dtype in ((variant.head_dim, variant.dtype), (variant.head_dim_v, _weight_dtype(variant))):
        before_widening = 0 if dtype == variant.kv_dtype else 2 * row_bytes(columns, variant.kv_dtype)
        total += tiling.block_keys * (tiling.stages * row_bytes(columns, dtype) + before_widening)
    return total


# For outputs up to each width, which the registers limit: the tilings from best to worst.
_TILINGS = {
    128: (Tiling(2, 128, 64, 2, 2, 40), Tiling(2, 128, 64, 2, 1, 40)),
    192: (Tiling(2, 96, 48, 2, 1, 16),),
    256: (Tiling(2, 64, 64, 2, 1, 0), Tiling(2, 48, 48, 2, 1, 0)),
}


def _extended_tiling(variant: Variant) -> Tiling:
    """Hooks get the registers of the early weights. Both sides are powers of two, like those of a block mask."""
    widths = (128, 64, 32) if variant.head_dim_v <= 128 else (64, 32)
    tilings = (Tiling(2, keys, keys, 2, query_stages, 0) for keys in widths for query_stages in (2, 1))
    return next(tiling for tiling in tilings if _shared_bytes(variant, tiling) <= SHARED_BYTES_LIMIT)


def tiling_for(variant: Variant) -> Tiling:
    if variant.extensions:
        return _extended_tiling(variant)
    if max(variant.head_dim, variant.head_dim_v) <= 64 and variant.kv_dtype != "float8_e4m3fn":
        return Tiling(3, 128, 32 if variant.mask == "local" else 64, 3, 2, 0, supplier_registers=32)
    if variant.softcap and max(variant.head_dim, variant.head_dim_v) <= 128 and variant.kv_dtype != "float8_e4m3fn":
        return Tiling(3, 80, 32, 2, 2, 0, supplier_registers=32)
    tilings = (tiling for width, some in _TILINGS.items() if variant.head_dim_v <= width for tiling in some)
    tiling = next(tiling for tiling in tilings if _shared_bytes(variant, tiling) <= SHARED_BYTES_LIMIT)
    return replace(tiling, early_weights=min(tiling.early_weights, 16)) if variant.softcap else tiling  # or it spills


def packed_heads(variant: Variant) -> int:
    """The query heads that share a tile: as many as divide both the group and a warpgroup's rows."""
    return 1 if variant.blocks == "per_head" else math.gcd(variant.group_size, GROUP_ROWS)


def box_keys(variant: Variant) -> int:
    """The most rows that one copy can take from a page, wherever a block starts."""
    return math.gcd(variant.page_size, tiling_for(variant).block_keys)


def loaders(variant: Variant) -> tuple[Loader, ...]:
    """The first is the fastest. The last also serves left padding, which starts a request's keys inside a box."""
    if not variant.page_size:
        return ("contiguous",)
    return ("page_boxes", "gather") if box_keys(variant) % 8 == 0 else ("gather",)


def forms(variant: Variant) -> tuple[bool, ...]:
    """Whether a kernel can cut tiles. That code costs short tiles up to 2%, so plain prefills do without it."""
    if variant.blocks != "none":
        return (False,)
    return (True,) if variant.page_size else (False, True)


def recipe(variant: Variant, loader: Loader, cuts: bool) -> Recipe:
    tiling, pack = tiling_for(variant), packed_heads(variant)
    widens = variant.kv_dtype == "float8_e4m3fn"
    gatherers = 2 if loader == "gather" and not widens and tiling.consumers == 2 else 1
    suppliers = 2 if widens or gatherers > 1 else 1  # warpgroups
    if widens and loader == "gather":  # one warp then finds all of a block's rows, and spills with fewer registers
        tiling = replace(tiling, early_weights=min(tiling.early_weights, 32))
    # A helper's registers come out of the consumers', who need all that they can get for early weights or for hooks.
    if suppliers == 2 and (tiling.early_weights > 32 or (variant.extensions and not widens)):
        tiling = replace(tiling, supplier_registers=32)
    columns = round_up(variant.head_dim_v, 16)
    suffix, constants, keys_and_values = templates.loading(loader, variant.page_size, box_keys(variant))
    constants |= asdict(tiling) | pieces.constants(variant, tiling.consumers * GROUP_ROWS)
    constants |= {
        "consumer_registers": (512 - suppliers * tiling.supplier_registers) // tiling.consumers // 8 * 8,
        "gatherers": gatherers,
        "can_cut": cuts,
        "reads_keys_once": False,
        "weight": TYPES[_weight_dtype(variant)],
        "output_columns": columns,
        # One instruction must fit a thread's registers at launch, of which a fourth warpgroup leaves too few.
        "first_columns": min(columns, 128) if suppliers == 2 else columns,
        "packed_heads": pack,
    }
    return templates.recipe(
        "prefill",
        replace(variant, group_size=pack, page_size=0).name + (suffix or "-cut" * cuts),
        variant,
        constants,
        (Parameter("q", "tensor_map"), Parameter("out_map", "tensor_map"), *keys_and_values, *_PARAMETERS),
        threads=128 * (suppliers + tiling.consumers),
        shared_bytes=_shared_bytes(variant, tiling),
    )
