"""From a problem to its launches."""

from __future__ import annotations

import torch
from torch import Tensor

from jitattn import settings
from jitattn.backends.cuda import decode, latent, prefill, shares
from jitattn.backends.cuda.maps import clipping_map
from jitattn.backends.cuda.parameters import common_values
from jitattn.backends.protocol import Runner
from jitattn.problem import Operands, Problem
from jitattn.runtime import kernel
from jitattn.variant import Variant

_OPERANDS = (*Operands._fields, "partials")
_MOST_DECODE_ROWS = 64
_MIXED_SHARE = 0.6
_HALF_GAP = 1.5
_MOST_TEAMS = 4
_ALIGN_SHARES = True


@settings.remembered
def _prefill_kernel(variant: Variant, left_padded: bool, device: int) -> tuple[kernel.Kernel, dict[str, int], bool]:
    loader = prefill.loaders(variant)[-1 if left_padded else 0]
    recipe = prefill.recipe(variant, loader)
    sizes = {name: value for name, value in recipe.constants if isinstance(value, int)}
    return kernel.load(recipe, device, _OPERANDS), sizes, loader == "gather"


def _bind_prefill(problem: Problem, decode_tokens: int) -> kernel.Launch:
    layouts, batch = problem.layouts, problem.batch
    loaded, sizes, gathers = _prefill_kernel(problem.variant, layouts.cache_leftpad is not None, problem.device.index)
    pack = sizes["packed_heads"]
    group_tokens, head_sets = prefill.GROUP_ROWS // pack, problem.heads // pack

    values = common_values(problem, decode_tokens)
    values["head_sets"] = head_sets
    values["q"] = clipping_map(layouts.q, pack, group_tokens)
    values["out"] = clipping_map(layouts.out, pack, group_tokens)
    if not gathers:
        values["k"] = clipping_map(layouts.k, 1, sizes["box_keys"])
        values["v"] = clipping_map(layouts.v, 1, sizes["box_keys"])

    most_tiles = batch * head_sets * -(-max(problem.max_seqlen_q, 1) // (group_tokens * sizes["consumers"]))
    thread_blocks = max(min(problem.device.multiprocessors - problem.sm_margin, most_tiles), 1)
    return loaded.bind((thread_blocks, 1, 1), values, overlap_predecessor=True)


@settings.remembered
def _decode_kernel(variant: Variant, device: int) -> tuple[kernel.Kernel, decode.Tiling]:
    return kernel.load(decode.recipe(variant), device, _OPERANDS), decode.tiling_for(variant)


def _with_scratch(problem: Problem, scratch_bytes: int, *launches: kernel.Launch) -> Runner:
    device, size = torch.device("cuda", problem.device.index), (scratch_bytes,)

    def run(tensors: Operands[Tensor]) -> None:
        scratch = torch.empty_strided(size, (1,), dtype=torch.uint8, device=device) if scratch_bytes else None
        for launch in launches:
            launch(*tensors, scratch)

    return run


def _share_count(problem: Problem, blocks: int, blocks_a_share: int) -> int:
    count = max(blocks // blocks_a_share, 1)
    # Requests of like lengths are then cut in few places, or in none.
    spare = count % problem.batch
    return count - spare if _ALIGN_SHARES and 16 * spare <= count else count


def _decode_runner(problem: Problem, tokens: int, share_of_device: float) -> Runner:
    loaded, tiling = _decode_kernel(problem.variant, problem.device.index)
    units = problem.kv_heads * shares.units_a_head(problem, tokens, tiling.unit_rows)
    blocks = max(int((problem.device.multiprocessors - problem.sm_margin) * share_of_device), 1)
    teams, count = 1, 0
    if problem.num_splits != 1:
        while (
            teams < _MOST_TEAMS
            and units % (2 * teams) == 0
            and problem.batch * units >= 2 * teams * (blocks - blocks % 8)
        ):
            teams *= 2
        count = _share_count(problem, blocks, units // teams)

    values = common_values(problem, tokens)
    scratch_bytes = shares.add_values(values, problem, tokens, tiling.unit_rows, count)
    team = tiling.warps // teams
    values.update(least_quota=team, half_gap=int(_HALF_GAP * team), teams=teams, log2_teams=teams.bit_length() - 1)
    launch = loaded.bind(shares.grid(problem, units // teams, count), values, overlap_predecessor=True)
    return _with_scratch(problem, scratch_bytes, launch)


@settings.remembered
def _latent_kernels(variant: Variant, device: int) -> list[kernel.Kernel]:
    return [kernel.load(recipe, device, _OPERANDS) for recipe in latent.recipes(variant)]


def _latent_runner(problem: Problem, tokens: int) -> Runner:
    attend, merge = _latent_kernels(problem.variant, problem.device.index)
    units = problem.kv_heads * shares.units_a_head(problem, tokens, latent.UNIT_ROWS)
    blocks = problem.device.multiprocessors - problem.sm_margin
    count = _share_count(problem, blocks, units) if problem.num_splits != 1 and 8 * units <= blocks else 0
    count = count if count > 1 else 0

    values = common_values(problem, tokens)
    partial_bytes = shares.add_values(values, problem, tokens, latent.UNIT_ROWS, count)
    values.update(least_quota=2, half_gap=1)
    launch = attend.bind(shares.grid(problem, units, count), values, overlap_predecessor=True)
    if not count:
        return _with_scratch(problem, 0, launch)
    merging_blocks = max(min(tokens * problem.heads, 8 * blocks // problem.batch), 1)
    merging = merge.bind((problem.batch, merging_blocks, 1), values, overlap_predecessor=True)
    return _with_scratch(problem, partial_bytes + 8 * problem.batch, launch, merging)


def _prefill_runner(problem: Problem, decode_tokens: int) -> Runner:
    launch = _bind_prefill(problem, decode_tokens)
    if 0 in problem.layouts.k.shape:
        # An empty tensor has no address to build a map on. Nothing is read through this one.
        return lambda tensors: launch(*tensors._replace(k=tensors.q, v=tensors.q))
    return lambda tensors: launch(*tensors)


def prepare(problem: Problem) -> Runner:
    variant, layouts, longest = problem.variant, problem.layouts, max(problem.max_seqlen_q, 1)
    if variant.qv:
        return _latent_runner(problem, longest)
    invariant = problem.num_splits == 1
    few = max(decode.tiling_for(variant).unit_rows // variant.group_size, 1)
    if invariant and not variant.page_size:
        return _prefill_runner(problem, 0)
    if longest <= few or (not invariant and longest * variant.group_size <= _MOST_DECODE_ROWS):
        return _decode_runner(problem, longest, 1)
    lengths_vary = layouts.seqused_q is not None or (
        layouts.cu_seqlens_q is not None and (invariant or layouts.q.shape[0] != problem.batch * longest)
    )
    if not (variant.page_size and lengths_vary):
        return _prefill_runner(problem, 0)
    short, long = _decode_runner(problem, few, _MIXED_SHARE), _prefill_runner(problem, few)

    def run(tensors: Operands[Tensor]) -> None:
        short(tensors)
        long(tensors)

    return run
