"""Hopper's backward kernels: their builds, what the host decides, and paths that the common suite does not reach."""

import functools
from dataclasses import replace

import pytest
import torch

import jitattn
from jitattn.compiler import compile_recipe
from jitattn.core.options import Op
from jitattn.families import registry
from jitattn.families.sm90 import backward
from jitattn.families.sm90.recipes import ARCH, SHARED_BYTES_LIMIT
from tests.families.test_sm90_builds import faults_of, variant
from tests.families.test_triton_builds import BIAS, DOCUMENTS
from tests.support.backends import CUDA, for_cases
from tests.support.call import prepare
from tests.support.case import LONG, Case
from tests.support.gradients import backward_family, check_gradients, run_backward, verify_gradients
from tests.support.memory import bits
from tests.support.requests import draw_requests

# Each tiling, with the head sizes that leave it the fewest registers and with odd ones.
SIZES = [
    (128, 128),
    (64, 64),
    (256, 256),
    (192, 128),
    (192, 192),
    (256, 64),
    (160, 128),
    (64, 192),
    (8, 8),
    (72, 72),
    (40, 200),
]
BUILDS = [variant(*sizes, dtype, softcap=dtype == "float16") for dtype in ("bfloat16", "float16") for sizes in SIZES]
BUILDS += [variant(size, hooks=hooks) for size in (64, 128, 256) for hooks in (BIAS, DOCUMENTS)]


@pytest.mark.parametrize("each", BUILDS, ids=lambda each: each.name)
@pytest.mark.sampled(every=len(BUILDS))
def test_kernels_are_healthy(each, tmp_path):
    for recipe in backward.kernels(each):
        build = compile_recipe(recipe)
        assert faults_of(build, tmp_path) == [], build.log


def test_every_head_size_has_a_tiling_that_fits():
    sizes = range(8, 257, 8)
    for each in (variant(size, size_v, softcap=cap) for size in sizes for size_v in sizes for cap in (False, True)):
        assert backward.kernels(each).main.shared_bytes <= SHARED_BYTES_LIMIT, each


def test_masks_and_groups_share_their_kernels():
    def built(each):
        return set(registry.recipes_for(each, ARCH, (registry.Backend.CUDA,), train=True))

    for each in (variant(128), variant(128, mask="causal", group_size=4), variant(128, mask="local", group_size=7)):
        inference = set(registry.recipes_for(each, ARCH, (registry.Backend.CUDA,)))
        assert built(each) - inference == set(backward.kernels(variant(128)))


@pytest.mark.parametrize(
    ("fields", "family"),
    [
        ({"score_mod": "relative", "mask_mod": "prefix"}, "sm90"),
        ({"score_mod": "linear"}, "triton"),  # its derivative is a gain
        ({"lengths": ((70, 70),), "blocks": "shared"}, "triton"),
    ],
)
def test_which_hooks_it_takes(pretend, fields, family):
    pretend()
    assert backward_family(Case(**fields), "cpu") == f"{family}/backward"


@pytest.fixture
def launches_of(pretend):
    """The main kernel's launch for a causal call on 132 SMs."""

    def launches_of(batch, tokens, heads, kv_heads):
        prepared = pretend()
        q, k, v = (
            torch.empty(batch, tokens, count, 128, dtype=torch.bfloat16, requires_grad=True)
            for count in (heads, kv_heads, kv_heads)
        )
        out = jitattn.flash_attn_func(q, k, v, causal=True)
        torch.autograd.grad(out, q, out)
        name, problem = prepared[-1]
        assert (name, problem.op) == ("sm90/backward", Op.BACKWARD)
        return backward.launches(problem)[1]

    return launches_of


@pytest.mark.parametrize(
    ("shape", "tile_heads"),
    [((2, 4096, 32, 8), 4), ((1, 8192, 8, 1), 2), ((1, 8192, 7, 1), 1), ((1, 256, 32, 8), 1), ((1, 256, 8, 8), 1)],
)
def test_a_group_of_heads_is_divided_only_to_fill_the_gpu(launches_of, shape, tile_heads):
    assert launches_of(*shape).values["tile_heads"] == tile_heads


def test_scratch_is_little_more_than_dq_in_float32(launches_of):
    assert 1 <= launches_of(2, 4096, 32, 8).scratch_bytes / (2 * 4096 * 32 * 128 * 4) < 1.02


@for_cases([Case(LONG, head_dim=size, head_dim_v=size_v, group=2, sinks="float32") for size, size_v in SIZES], (CUDA,))
@pytest.mark.parametrize("sm_margin", [0, 1000])
def test_each_tiling(backend, case, sm_margin):
    """On one SM, a CTA takes many tiles, each with a whole group of heads."""
    check_gradients(case, backend.device, sm_margin=sm_margin)


@for_cases([Case(LONG, dtype="float16", softcap=5.0, head_dim=size, group=2) for size in (64, 128, 256)], (CUDA,))
def test_each_tiling_under_a_soft_cap(backend, case):
    check_gradients(case, backend.device, deterministic=True)


@for_cases(
    [Case(LONG, head_dim=size, group=2, score_mod="relative", mask_mod="documents") for size in (64, 256)], (CUDA,)
)
def test_hooks_in_the_other_tilings(backend, case):
    check_gradients(case, backend.device)


CROWDED = [
    Case(((2100, 2100), (900, 1700), (1300, 400)), kv_heads=8, group=1, head_dim=size, **mask)
    for size, mask in ((128, {}), (128, {"window": (300, 0)}), (64, {"causal": False}), (256, {"chunk": 700}))
]


@for_cases(CROWDED, (CUDA,))
def test_the_order_of_the_sums_does_not_depend_on_the_number_of_ctas(backend, case):
    call = prepare(replace(case, out=False), backend.device)
    first, *others = (run_backward(call, deterministic=True, sm_margin=margin)[1] for margin in (0, 0, 70, 125, 1000))
    verify_gradients(call, first)
    assert all(torch.equal(bits(first[name]), bits(other[name])) for other in others for name in first)


@for_cases([Case(tuple((1 + 37 * i % 150, 53 * i % 290) for i in range(100)), kv_heads=3, group=2)], (CUDA,))
def test_many_requests_of_few_lengths(backend, case):
    """They fall into classes with several requests each, and outnumber a warp's lanes."""
    check_gradients(case, backend.device)


@for_cases([Case(((70, 130), (200, 200), (65, 10)), out=False)], (CUDA,))
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_a_request_full_of_nan_spoils_no_other(backend, case, name):
    before, middle, after = requests = draw_requests(case, backend.device)
    spoiled = replace(middle, **{name: torch.full_like(getattr(middle, name), torch.nan)})
    gradients = functools.partial(run_backward, deterministic=True)
    want, got = (gradients(prepare(case, backend.device, each))[1] for each in (requests, [before, spoiled, after]))
    for each in "qkv":
        start, end = len(getattr(before, each)), len(getattr(before, each)) + len(getattr(middle, each))
        assert torch.equal(got[each][:start], want[each][:start])
        assert torch.equal(got[each][end:], want[each][end:])
