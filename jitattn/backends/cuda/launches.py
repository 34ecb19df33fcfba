"""Which kernels serve a problem, and on what grids. Only shapes and host scalars count, so graphs can replay."""

from typing import NamedTuple

import torch
from torch import Tensor

from jitattn import settings
from jitattn.backends import extras as extra
from jitattn.backends.cuda import decode, latent, pieces, prefill, shares
from jitattn.backends.cuda.maps import AXIS_SIZE, clipping_map
from jitattn.backends.cuda.parameters import Values, common_values
from jitattn.backends.cuda.templates import round_up
from jitattn.backends.protocol import Runner
from jitattn.problem import Extras, Operands, Problem
from jitattn.runtime import kernel, launcher
from jitattn.variant import Variant

# This share of the multiprocessors draws nearly all the bandwidth. In a mixed batch, the rest start on the prefills.
_MIXED_SHARE = 0.43

# With more keys than this for each thread block, an uneven deal can cost more than balancing does.
_SHORT_PIECE = 512

_MOST_TEAMS = 4


class _Work(NamedTuple):
    """Launches, in their order. They share one allocation of scratch, since they may overlap."""

    launches: bytes
    scratch_bytes: int = 0


def _multiprocessors(problem: Problem) -> int:
    return max(problem.device.multiprocessors - problem.sm_margin, 1)


def _may_start_early(problem: Problem) -> bool:
    """Hooks read through the read-only path, and ptxas may move such a load above the wait for the predecessor."""
    return not problem.captured


def _runner(problem: Problem, work: _Work) -> Runner:
    launches, scratch_bytes = work
    launch = launcher.launch
    device, size = torch.device("cuda", problem.device.index), (scratch_bytes,)
    has_no_keys = 0 in problem.layouts.k.shape

    def run(tensors: Operands[Tensor], extras: Extras) -> None:
        scratch = torch.empty_strided(size, (1,), dtype=torch.uint8, device=device) if scratch_bytes else None
        if has_no_keys:  # an empty tensor has no address to build a map on
            tensors = tensors._replace(k=tensors.q, v=tensors.q)
        launch(launches, *tensors, scratch, *extras.tensors)

    return run


def _add_key_maps(values: Values, problem: Problem, box_keys: int) -> None:
    variant = problem.variant
    mapped, count = ("batch", AXIS_SIZE) if variant.page_size else ("head", problem.kv_heads)
    for name, columns in (("k", variant.head_dim), ("v", variant.head_dim_v)):
        strides = values[f"{name}_row_stride"], values[f"{name}_{mapped}_stride"]
        values[name] = clipping_map(variant.kv_dtype, count, columns, *strides, 1, box_keys)


@settings.remembered
def _prefill_tiles(variant: Variant) -> tuple[int, prefill.Tiling]:
    return prefill.packed_heads(variant), prefill.tiling_for(variant)


@settings.remembered
def _prefill_kernel(variant: Variant, left_padded: bool, cuts: bool, device: int) -> tuple[kernel.Kernel, int]:
    """Also gives the keys in one of its boxes, or 0 if it gathers."""
    loader = prefill.loaders(variant)[-1 if left_padded else 0]
    recipe = prefill.recipe(variant, loader, prefill.forms(variant)[-1 if cuts else 0])
    return kernel.load(recipe, device, extra.operands(variant)), 0 if loader == "gather" else prefill.box_keys(variant)


def _least_prefill_tokens(problem: Problem, decode_tokens: int) -> int:
    """As far as the shapes say, and if no request is padding."""
    layouts, longest = problem.layouts, problem.max_seqlen_q
    if layouts.seqused_q:
        return longest
    tokens = layouts.q.shape[0] if layouts.cu_seqlens_q else problem.batch * longest
    return max(tokens - (problem.batch - 1) * decode_tokens, longest)


def _prefill(problem: Problem, decode_tokens: int = 0, scratch_start: int = 0) -> _Work:
    variant, layouts, heads = problem.variant, problem.layouts, problem.heads
    pack, tiling = _prefill_tiles(variant)
    group_tokens, head_sets = prefill.GROUP_ROWS // pack, heads // pack
    values = common_values(problem, decode_tokens)
    values.update(head_sets=head_sets, partials_start=scratch_start)
    values["q"] = clipping_map(
        variant.dtype, heads, variant.head_dim, values["q_row_stride"], values["q_head_stride"], pack, group_tokens
    )
    values["out_map"] = clipping_map(
        variant.out_dtype,
        heads,
        variant.head_dim_v,
        values["out_row_stride"],
        values["out_head_stride"],
        pack,
        group_tokens,
    )

    tile_tokens, blocks = group_tokens * tiling.consumers, _multiprocessors(problem)
    most_tiles = problem.batch * head_sets * -(-problem.max_seqlen_q // tile_tokens)
    tokens = _least_prefill_tokens(problem, decode_tokens)
    are_alike = tokens == problem.batch * problem.max_seqlen_q
    tiles = most_tiles if are_alike else head_sets * -(-tokens // tile_tokens)
    values["places"] = places = pieces.places(problem, tiles, are_alike, blocks, tiling.block_keys)

    loaded, box_keys = _prefill_kernel(variant, layouts.cache_leftpad is not None, places > 0, problem.device.index)
    if box_keys:
        _add_key_maps(values, problem, box_keys)
    grid = (blocks if places else min(blocks, max(most_tiles, tiles)), 1, 1)
    launch = loaded.pack(grid, values, overlap_predecessor=decode_tokens > 0 or _may_start_early(problem))
    return _Work(launch, scratch_start + places * pieces.place_bytes(variant, tile_tokens * pack))


@settings.remembered
def _decode_kernel(variant: Variant, balances: bool, device: int) -> tuple[kernel.Kernel, decode.Tiling]:
    loaded = kernel.load(decode.recipe(variant, balances), device, extra.operands(variant))
    return loaded, decode.tiling_for(variant, balances)


def _decode_deal(problem: Problem, units: int, blocks: int) -> tuple[shares.Deal, int]:
    """Also gives the number of units that a thread block serves, each with a team of its warps."""
    if problem.num_splits == 1:
        return shares.UNSPLIT, 1
    # A few short requests start and merge fastest with thread blocks of their own.
    whole = problem.batch * units
    pieces_each = min(blocks // whole, decode.MOST_PIECES)
    if pieces_each and problem.max_seqlen_k <= pieces_each * _SHORT_PIECE:
        return shares.Deal(pieces_each, balances=False), 1
    # In a large batch, teams make for fewer and longer pieces, and so for fewer pauses between them.
    teams = 1
    while teams < _MOST_TEAMS and units % (2 * teams) == 0 and 16 * whole >= 15 * 2 * teams * blocks:
        teams *= 2
    return shares.balanced(blocks, units // teams, problem.batch), teams


def _decode(problem: Problem, tokens: int, blocks: int, *, beside_prefill: bool = False) -> _Work:
    units = shares.unit_count(problem, tokens, decode.unit_rows_for(problem.variant))
    deal, teams = _decode_deal(problem, units, blocks)
    loaded, tiling = _decode_kernel(problem.variant, deal.balances, problem.device.index)
    values, scratch_bytes = shares.values_for(problem, tokens, tiling.unit_rows, deal)
    team = tiling.warps // teams
    values.update(least_quota=team, half_gap=3 * team // 2, log2_teams=teams.bit_length() - 1)
    if beside_prefill:
        values["decode_tokens"] = tokens
    grid = deal.grid(units // teams, problem.batch)
    starts_early = teams == 1 and _may_start_early(problem)  # it costs a large batch 1%
    return _Work(loaded.pack(grid, values, overlap_predecessor=starts_early), scratch_bytes)


@settings.remembered
def _latent_kernels(variant: Variant, gathers: bool, device: int) -> list[kernel.Kernel]:
    recipes = latent.recipe(variant, "gather" if gathers else "page_boxes"), latent.merge_recipe(variant)
    return [kernel.load(recipe, device, extra.operands(variant)) for recipe in recipes]


def _latent(problem: Problem) -> _Work:
    variant, layouts = problem.variant, problem.layouts
    gathers = latent.loaders(variant)[-1 if layouts.cache_leftpad or 0 in layouts.k.shape else 0] == "gather"
    attend, merge = _latent_kernels(variant, gathers, problem.device.index)
    tokens, blocks = problem.max_seqlen_q, _multiprocessors(problem)
    units = shares.unit_count(problem, tokens, latent.UNIT_ROWS)
    splits = problem.num_splits != 1 and 8 * units <= blocks  # longer queries fill the device by themselves
    deal = shares.balanced(blocks, units, problem.batch) if splits else shares.UNSPLIT
    values, partial_bytes = shares.values_for(problem, tokens, latent.UNIT_ROWS, deal)
    values.update(least_quota=2, half_gap=1)
    if not gathers:
        _add_key_maps(values, problem, latent.box_keys(variant))
    attending = attend.pack(deal.grid(units, problem.batch), values, overlap_predecessor=True)
    if not splits:
        return _Work(attending)
    blocks_a_request = max(min(tokens * problem.heads, 8 * blocks // problem.batch), 1)
    merging = merge.pack((problem.batch, blocks_a_request, 1), values, overlap_predecessor=True)
    return _Work(attending + merging, partial_bytes + latent.REQUEST_BYTES * problem.batch)


def _mixed(problem: Problem, decode_tokens: int) -> _Work:
    short = _decode(problem, decode_tokens, max(int(_multiprocessors(problem) * _MIXED_SHARE), 1), beside_prefill=True)
    long = _prefill(problem, decode_tokens, round_up(short.scratch_bytes, pieces.LINE_BYTES))
    return _Work(short.launches + long.launches, long.scratch_bytes)


def _work(problem: Problem) -> _Work:
    """With num_splits=1, a request's kernel must depend on nothing but its variant and its own length."""
    variant, layouts = problem.variant, problem.layouts
    if variant.qv:
        return _latent(problem)
    invariant = problem.num_splits == 1
    # A plain prefill should not pay for a second launch, and only the prefill kernel follows a block mask.
    if (invariant and not variant.page_size) or variant.blocks != "none":
        return _prefill(problem)
    few = max(decode.unit_rows_for(variant) // variant.group_size, 1)
    longest = layouts.q.shape[-3] if invariant else problem.max_seqlen_q  # which a request may exceed
    if longest <= few or decode.is_better_than_prefill(problem):
        return _decode(problem, longest, _multiprocessors(problem))
    packed_unevenly = layouts.cu_seqlens_q and (invariant or layouts.q.shape[0] != problem.batch * longest)
    if variant.page_size and (packed_unevenly or layouts.seqused_q):
        return _mixed(problem, few)
    return _prefill(problem)


def prepare(problem: Problem) -> Runner:
    return _runner(problem, _work(problem))
