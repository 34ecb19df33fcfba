"""What the Triton backend decides on the host, for GPUs that need not be here."""

import dataclasses
import functools
import random
from unittest import mock

import numpy as np
import pytest

from jitattn.compiler.recipe import Artifact
from jitattn.core.problem import Arguments, Device, Layout, Problem
from jitattn.core.variant import Variant
from jitattn.dispatch.selection import select
from jitattn.families.registry import Backend, recipes_for, variant_refusal
from jitattn.families.triton import attention, recipes
from jitattn.families.triton.arguments import paging
from jitattn.runtime import kernel
from tests.support.families import attention_recipes

BASE = Variant("bfloat16", "bfloat16", 128, 128, group_size=4, mask="causal", page_size=16)
H100 = Device("cuda", 0, "sm_90a", 132)


def contiguous(*shape, dtype="bfloat16"):
    return Layout(shape, tuple(int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))), dtype)


def paged_problem(batch, total_q, max_seqlen_q, capacity, kv_heads=8, **fields):
    q, cache = contiguous(total_q, 4 * kv_heads, 128), contiguous(1000, 16, kv_heads, 128)
    table, starts = contiguous(batch, capacity // 16, dtype="int32"), contiguous(batch + 1, dtype="int32")
    layouts = Arguments(q=q, k=cache, v=cache, out=q, cu_seqlens_q=starts, page_table=table)
    sizes = {"batch": batch, "heads": 4 * kv_heads, "kv_heads": kv_heads, "max_seqlen_q": max_seqlen_q}
    fields = {"num_splits": 0, "softmax_scale": 1.0, "max_seqlen_k": capacity} | fields
    return Problem(variant=BASE, device=H100, layouts=layouts, **sizes, **fields)


def random_problems():
    rng = random.Random(0)
    for _ in range(300):
        batch, longest = rng.choice([1, 3, 64, 257]), rng.choice([1, 4, 17, 8192])
        yield paged_problem(
            batch,
            total_q=rng.randint(longest, batch * longest),
            max_seqlen_q=rng.choice([longest, 2**20]),
            capacity=rng.choice([16, 4096, 2**20]),
            kv_heads=rng.choice([1, 8]),
            num_splits=rng.choice([0, 1, 3, 1000]),
            sm_margin=rng.choice([0, 8, 1000]),
        )


@pytest.fixture
def launches_of(monkeypatch):
    """Those of a backend, whose arguments must pack for real kernels with no binary."""
    monkeypatch.setattr(kernel, "launcher", mock.Mock(load=lambda *_: 0))

    @functools.cache
    def loaded(recipe):
        sizes = recipe.entry, recipe.threads, 0, recipe.parameters
        return kernel.Kernel(Artifact(recipe.name, "", recipe.language, recipe.arch, "", 12, *sizes, b""), 0)

    def launches_of(backend, problem):
        launches = select(problem, Backend(backend))[1].steps(problem)
        assert all(loaded(launch.recipe).pack(launch, tuple(vars(problem.layouts))) for launch in launches)
        return launches

    return launches_of


def test_calls_use_exactly_the_listed_kernels_and_bounded_scratch(launches_of):
    launches = [launch for problem in random_problems() for launch in launches_of("triton", problem)]
    assert {launch.recipe for launch in launches} == set(attention_recipes("triton", BASE, H100.arch))
    assert max(launch.scratch_bytes for launch in launches) <= 4 * 512 * H100.sms * (BASE.head_dim_v + 4)


def test_without_splits_every_call_takes_one_tile():
    schedules = [attention.schedule(problem.replace(num_splits=1)) for problem in random_problems()]
    assert {(schedule.role, schedule.splits) for schedule in schedules} == {("prefill", 1)}


def test_an_inflated_bound_does_not_inflate_the_grid():
    schedule = attention.schedule(paged_problem(batch=256, total_q=8192, max_seqlen_q=2**20, capacity=8192))
    assert schedule.tiles <= 8192 * BASE.group_size // schedule.tile_rows + 256


def test_a_lone_long_decode_fills_the_gpu():
    schedule = attention.schedule(paged_problem(batch=1, total_q=1, max_seqlen_q=1, capacity=32768))
    assert schedule.role == "decode"
    assert schedule.tiles * 8 * schedule.splits >= 0.9 * H100.sms


@pytest.mark.parametrize(("tokens", "asked", "splits"), [(1, 0, 16), (8, 0, 4), (200, 0, 1), (1, 1, 1), (1, 5, 5)])
def test_a_few_sparse_tokens_split_their_keys(launches_of, tokens, asked, splits):
    variant = Variant("bfloat16", "bfloat16", 576, 512, group_size=128, indices=True)
    tensors = {"q": contiguous(tokens, 1, 128, 576), "out": contiguous(tokens, 1, 128, 512)}
    layouts = Arguments(k=contiguous(1, 9000, 1, 576), indices=contiguous(tokens, 2048, dtype="int32"), **tensors)
    sizes = {"batch": tokens, "heads": 128, "kv_heads": 1, "max_seqlen_q": 1, "max_seqlen_k": 2048}
    problem = Problem(variant=variant, device=H100, layouts=layouts, num_splits=asked, softmax_scale=1.0, **sizes)
    launches = launches_of("triton", problem)
    assert (launches[0].grid[1], len(launches)) == (splits, 1 + (splits > 1))
    assert {launch.recipe for launch in launches} <= set(recipes_for(variant, H100.arch, (Backend.TRITON,)))


def test_kernels_are_shared_across_masks_groups_and_page_sizes():
    other = dataclasses.replace(BASE, group_size=7, mask="local", page_size=3)
    assert recipes_for(other, "sm_100a") == recipes_for(BASE, "sm_100a")
    assert recipes.append(dataclasses.replace(other, page_size=0), "sm_80") == recipes.append(BASE, "sm_80")


@pytest.mark.parametrize("page_size", [1, 2, 3, 7, 16, 19, 255, 256, 257, 2**20 + 1, 2**31 - 1])
def test_multiplying_divides_by_the_page_size(page_size):
    arguments = paging(None, page_size)
    last_page = (2**31 - 1) // page_size * page_size
    assert arguments["page_multiplier"] < 2**32
    for slot in (0, page_size - 1, page_size, last_page - 1, last_page, 2**31 - 1):
        assert slot * arguments["page_multiplier"] >> 31 >> arguments["page_shift"] == slot // page_size


@pytest.mark.parametrize(
    ("changes", "arch", "reason"),
    [
        ({}, "sm_75", "no kernels for sm_75"),
        ({}, "", "not an NVIDIA GPU"),
        ({"dtype": "float32", "kv_dtype": "float32"}, "sm_80", "float32"),
        ({"head_dim": 520}, "sm_80", "520 and 128"),
        ({"head_dim_v": 1024}, "sm_80", "128 and 1024"),
    ],
)
def test_a_refusal_gives_its_reason(changes, arch, reason):
    assert reason in variant_refusal(Backend.TRITON, dataclasses.replace(BASE, **changes), arch)
