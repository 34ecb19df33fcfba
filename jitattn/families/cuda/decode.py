"""The decode kernel of every target: a few queries a request, where reading the cache is all that takes time."""

import functools
from dataclasses import asdict, dataclass
from typing import Literal, TypeAlias, get_args

from jitattn.compiler.recipe import Parameter, Recipe
from jitattn.core.dtypes import FP8
from jitattn.core.problem import Problem
from jitattn.core.targets import FIRST_WITH_FP8, SHARED_BYTES, capability_of
from jitattn.core.variant import Variant
from jitattn.families.cuda import recipes, stream_k
from jitattn.families.cuda.parameters import by_address
from jitattn.families.cuda.recipes import round_up, row_bytes
from jitattn.runtime.launch import Launch

BLOCK_KEYS = 16
MAX_SPLITS = 16  # of a request that has CTAs of its own
_SHORT_SPLIT = 512  # with more keys than this for each CTA, uneven work can cost more than stream-K does
_MIN_SPLIT = 64  # a block for each of its warps
_MAX_UNSPLIT = 128  # a merge takes longer than a warp's second block
_MAX_TILES_PER_CTA = 4
_PARTITION_BYTES = 1024
_STAGES = 2  # a third only lengthens memory's queues
_CONSTANTS = {"block_keys": BLOCK_KEYS, "max_splits": MAX_SPLITS, "max_tiles_per_cta": _MAX_TILES_PER_CTA}
_PARAMETERS = Parameter("log2_tiles_per_cta", "i32"), Parameter("starts_dependents", "i32")

# Stream-K evens out a whole batch's keys. The others give each request CTAs of its own.
Form: TypeAlias = Literal["stream-k", "per-request", "lone"]


@dataclass(frozen=True, slots=True)
class Tiling:
    warps: int
    stages: int
    tile_rows: int


def _block_bytes(variant: Variant) -> int:
    return BLOCK_KEYS * sum(row_bytes(size, variant.kv_dtype) for size in (variant.head_dim, variant.head_dim_v))


def tile_rows_for(variant: Variant) -> int:
    return 16 if variant.head_dim + 2 * variant.head_dim_v <= 448 else 8


@functools.lru_cache(maxsize=256)
def tiling_for(variant: Variant, arch: str, form: Form) -> Tiling:
    """A warp to each warp scheduler ends a short request soonest, and leaves room for a second CTA."""
    tile_rows, block_bytes = tile_rows_for(variant), _block_bytes(variant)
    blocks = (SHARED_BYTES[arch] - _PARTITION_BYTES) // block_bytes
    # Without instructions for fp8, eight warps spill under a cap at the widest heads.
    spills = tile_rows == 8 and variant.softcap and variant.kv_dtype == FP8 and capability_of(arch) < FIRST_WITH_FP8
    # With one stage, the other warps' loads cover a warp's arithmetic.
    if spills or block_bytes > 12288 or blocks < 8 * _STAGES:
        return Tiling(4, min(blocks // 4, 3), tile_rows)
    return Tiling(4 if form == "per-request" else 8, _STAGES, tile_rows)


def columns_merged_at_once(variant: Variant, arch: str) -> int:
    """Under stream-K, each thread of the CTA that merges takes four."""
    return 4 * 32 * tiling_for(variant, arch, "stream-k").warps


def few_tokens(variant: Variant) -> int:
    """The queries of a request that one Q tile holds."""
    return max(tile_rows_for(variant) // variant.group_size, 1)


def _may_serve(problem: Problem) -> bool:
    """With num_splits=1 a token gets the bits that it has in a prefill, which only the prefill kernel gives."""
    return problem.num_splits != 1 and problem.batch <= recipes.MAX_REQUESTS


def suits(problem: Problem, max_rows: int) -> bool:
    """Up to `max_rows` query rows a KV head, splitting the keys gains more than a prefill's large tiles do."""
    variant, tokens = problem.variant, problem.max_seqlen_q
    is_few = tokens * variant.group_size <= max_rows or (tokens == 1 and variant.blocks == "none")
    return is_few and _may_serve(problem)


def is_mixed(problem: Problem) -> bool:
    """Whether some of the requests may be this kernel's, and some a prefill kernel's."""
    layouts = problem.layouts
    if problem.variant.blocks != "none" or not _may_serve(problem):
        return False
    is_uneven = layouts.q.shape[0] != problem.batch * problem.max_seqlen_q
    return bool(layouts.seqused_q or (layouts.cu_seqlens_q and is_uneven))


@functools.lru_cache(maxsize=256)
def recipe(variant: Variant, arch: str, form: Form) -> Recipe:
    variant, name = stream_k.generic(variant)
    tiling, is_stream_k = tiling_for(variant, arch, form), form == "stream-k"
    if form == "lone" and tiling == tiling_for(variant, arch, "per-request"):
        return recipe(variant, arch, "per-request")
    warp_bytes = max(tiling.stages * _block_bytes(variant), tiling.tile_rows * stream_k.partial_row_bytes(variant))
    return recipes.recipe(
        "decode",
        name if is_stream_k else f"{name}-{form}",
        variant,
        asdict(tiling) | _CONSTANTS | {"stream_k": is_stream_k},
        (*by_address("k", "v"), *stream_k.PARAMETERS, *_PARAMETERS),
        arch=arch,
        template="sm80/decode",
        threads=32 * tiling.warps,
        shared_bytes=tiling.warps * round_up(warp_bytes, 1024) + _PARTITION_BYTES,
    )


def _own_splits(problem: Problem, q_tiles: int, ctas: int) -> int:
    """Of each request, were it to have CTAs of its own."""
    keys = problem.max_seqlen_k
    return min(ctas // (problem.batch * q_tiles), MAX_SPLITS, 1 if keys <= _MAX_UNSPLIT else keys // _MIN_SPLIT)


def _form(problem: Problem, q_tiles: int, ctas: int) -> Form:
    """A few short requests start and merge fastest with CTAs of their own. So does a lone one that fills the GPU."""
    splits = _own_splits(problem, q_tiles, ctas)
    if splits > 0 and problem.max_seqlen_k <= splits * _SHORT_SPLIT:
        return "per-request"
    return "lone" if problem.batch == 1 and 16 * q_tiles * splits >= 15 * ctas else "stream-k"


def _stream_k_division(problem: Problem, q_tiles: int, ctas: int) -> tuple[int, int]:
    """The work ranges, and the Q tiles among which a CTA divides its warps."""
    # In a large batch, several Q tiles to a CTA make for fewer and longer splits, and so for fewer pauses.
    tiles, whole = 1, problem.batch * q_tiles
    while tiles < _MAX_TILES_PER_CTA and q_tiles % (2 * tiles) == 0 and 16 * whole >= 15 * 2 * tiles * ctas:
        tiles *= 2
    # A few idle SMs cost no bandwidth, and then requests of like lengths are split in fewer places.
    ranges = stream_k.balanced(ctas, q_tiles // tiles).ranges
    if 16 * (spare := ranges % problem.batch) <= ranges:
        ranges -= spare
    return ranges, tiles


def is_short(problem: Problem) -> bool:
    """Whether it takes the call in one short launch, which beats any kernel that needs a second to merge."""
    q_tiles = stream_k.q_tile_count(problem, problem.max_seqlen_q, tile_rows_for(problem.variant))
    return _form(problem, q_tiles, problem.usable_sms) == "per-request"


def has_mailboxes(problem: Problem) -> bool:
    """For a call with one Q tile for each KV head."""
    return _form(problem, problem.kv_heads, problem.usable_sms) != "stream-k"


def launch(problem: Problem, tokens: int, ctas: int, *, beside_prefill: bool = False) -> Launch:
    variant, arch, tile_rows = problem.variant, problem.device.arch, tile_rows_for(problem.variant)
    q_tiles = stream_k.q_tile_count(problem, tokens, tile_rows)
    if (form := _form(problem, q_tiles, ctas)) == "stream-k":
        ranges, per_cta = _stream_k_division(problem, q_tiles, ctas)
    else:
        ranges, per_cta = _own_splits(problem, q_tiles, ctas), 1
    partition = stream_k.Partition(ranges, is_stream_k=form == "stream-k")
    values, scratch_bytes = stream_k.values_for(problem, tokens, tile_rows, partition)
    warps = tiling_for(variant, arch, form).warps // per_cta  # of each Q tile
    values.update(min_range_blocks=warps, overhead_blocks=3 * warps // 2, log2_tiles_per_cta=per_cta.bit_length() - 1)
    if beside_prefill:
        values["decode_tokens"] = tokens
    grid = partition.grid(q_tiles // per_cta, problem.batch)
    # A large batch loses 1 to 4% if its CTAs take the SMs one by one from the attention kernels of the call before.
    values["starts_dependents"] = beside_prefill or per_cta == 1
    early = recipes.may_start_early(problem) and not (beside_prefill and per_cta > 1)
    return Launch(recipe(variant, arch, form), grid, values, scratch_bytes, overlaps_predecessor=early)


def all_recipes(variant: Variant, arch: str) -> list[Recipe]:
    return [*dict.fromkeys(recipe(stream_k.generic(variant)[0], arch, form) for form in get_args(Form))]


def launches(problem: Problem) -> tuple[Launch]:
    return (launch(problem, problem.max_seqlen_q, problem.usable_sms),)
