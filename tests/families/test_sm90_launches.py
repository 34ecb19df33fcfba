"""What the CUDA backend decides on the host, for a GPU that need not be here."""

import dataclasses
import random

import pytest

import jitattn
from jitattn.aot.layer import Entry
from jitattn.core.dtypes import FP8
from jitattn.families.cuda.parameters import divisor
from jitattn.families.registry import Backend, variant_refusal
from jitattn.families.sm90.recipes import ARCH
from tests.aot.test_completeness import kinds_of
from tests.aot.test_model_config import EXPECTED
from tests.families.test_cuda_paths import LAST_WAVES
from tests.families.test_triton_launches import BASE, H100, contiguous, launches_of, paged_problem, random_problems
from tests.support.call import prepare
from tests.support.case import MIXED
from tests.support.families import attention_recipes

__all__ = ["launches_of"]

COUNTER_WORDS = 512


def as_mla(problem, heads=128):
    variant = dataclasses.replace(BASE, head_dim=64, head_dim_v=512, group_size=heads, qv=True)
    rows = problem.layouts.q.shape[0]
    wide = contiguous(rows, heads, 512)
    layouts = problem.layouts.replace(
        q=contiguous(rows, heads, 64), qv=wide, out=wide, k=contiguous(9, 16, 1, 64), v=contiguous(9, 16, 1, 512)
    )
    return problem.replace(variant=variant, layouts=layouts, heads=heads, kv_heads=1)


def as_wide(problem):
    def widened(layout):
        return contiguous(*layout.shape[:-1], 512)

    layouts = problem.layouts.replace(
        **{name: widened(getattr(problem.layouts, name)) for name in ("q", "k", "v", "out")}
    )
    return problem.replace(variant=dataclasses.replace(problem.variant, head_dim=512, head_dim_v=512), layouts=layouts)


def test_a_divisor_is_exact_for_every_dividend_below_2_to_the_31():
    rng = random.Random(0)
    for by in [*range(1, 300), 2**30 - 1, *(rng.randrange(1, 2**30) for _ in range(300))]:
        code, last = divisor(by), (2**31 - 1) // by * by
        for dividend in (0, by - 1, by, last - 1, last, 2**31 - 1, rng.randrange(2**31)):
            assert dividend * (code & 0xFFFFFFFF) >> (code >> 32) == dividend // by
    assert divisor(0) == 0


@pytest.mark.parametrize(
    ("batch", "total_q", "longest", "num_splits", "kernels"),
    [
        (64, 64, 1, 0, ["decode"]),
        (4, 4, 1, 1, ["prefill"]),
        (65, 2112, 2048, 1, ["prefill"]),
        (8, 32, 4, 0, ["decode"]),
        (8, 128, 16, 0, ["drafts", "merge"]),
        (8, 128, 16, 1, ["prefill"]),
        (8, 4096, 512, 0, ["prefill"]),
        (65, 2112, 2048, 0, ["decode", "prefill"]),
        (9, 2056, 2048, 0, ["prefill"]),
    ],
)
def test_each_kind_of_batch_gets_its_kernels(launches_of, batch, total_q, longest, num_splits, kernels):
    bound = launches_of("cuda", paged_problem(batch, total_q, longest, 4096, num_splits=num_splits))
    assert [each.recipe.entry for each in bound] == kernels
    if kernels == ["decode", "prefill"]:  # or a request would be served twice, or never
        assert [each.values["decode_tokens"] for each in bound] == [4, 4]


@pytest.mark.parametrize(("tokens_each", "kernels"), [(1, ["decode", "prefill"]), (30, ["prefill"])])
def test_many_decodes_of_one_kv_head_get_their_own_kernel(launches_of, tokens_each, kernels):
    problem = paged_problem(81, 500 + 80 * tokens_each, 500, 4096, kv_heads=1)
    assert [each.recipe.entry for each in launches_of("cuda", problem)] == kernels


@pytest.mark.parametrize(
    ("batch", "tokens", "keys", "kernels"),
    [
        (2, 4, 32768, ["drafts", "merge"]),
        (2, 2, 32768, ["decode"]),
        (2, 4, 1024, ["decode"]),
        (64, 4, 32768, ["decode"]),
    ],
)
def test_many_splits_of_wide_rows_are_merged_in_a_second_launch(launches_of, batch, tokens, keys, kernels):
    bound = launches_of("cuda", paged_problem(batch, batch * tokens, tokens, keys, kv_heads=2))
    assert [each.recipe.entry for each in bound] == kernels


@pytest.mark.parametrize(
    ("group", "head_dim", "tokens", "kernels"),
    [
        (16, 128, 4, ["drafts", "merge"]),
        (16, 128, 5, ["prefill"]),
        (12, 128, 8, ["prefill"]),
        (16, 64, 8, ["prefill"]),
        (16, 256, 8, ["prefill"]),
        (96, 128, 1, ["drafts", "merge"]),  # too large a group for prefill to pack
    ],
)
def test_drafts_of_over_64_rows_take_the_prefill_kernel(launches_of, group, head_dim, tokens, kernels):
    problem = paged_problem(48, 48 * tokens, tokens, 32768, kv_heads=1)
    q, cache = contiguous(48 * tokens, group, head_dim), contiguous(1000, 16, 1, head_dim)
    problem = problem.replace(
        variant=dataclasses.replace(BASE, head_dim=head_dim, head_dim_v=head_dim, group_size=group),
        layouts=problem.layouts.replace(q=q, out=q, k=cache, v=cache),
        heads=group,
    )
    assert [each.recipe.entry for each in launches_of("cuda", problem)] == kernels


@pytest.mark.parametrize("tokens", [1, 4])
@pytest.mark.parametrize("kv_dtype", ["bfloat16", FP8])
@pytest.mark.parametrize(("keys", "form", "warps"), [(1024, "-per-request", 4), (32768, "-lone", 8)])
def test_a_lone_request_has_more_warps_if_it_may_be_long(launches_of, tokens, kv_dtype, keys, form, warps):
    problem = paged_problem(1, tokens, tokens, keys)
    (launch,) = launches_of("cuda", problem.replace(variant=dataclasses.replace(problem.variant, kv_dtype=kv_dtype)))
    assert launch.recipe.name.endswith(form)
    assert (launch.recipe.threads, launch.values["stream_k"]) == (32 * warps, False)


def test_a_whole_warp_merges_a_lone_request_s_splits_unless_it_is_mla(launches_of):
    problem = paged_problem(1, 4, 4, 32768, kv_heads=1)
    lanes = [launches_of("cuda", each)[1].values["log2_merge_lanes"] for each in (problem, as_mla(problem))]
    assert lanes[0] == 5
    assert lanes[1] <= 3


def test_a_few_decodes_over_fp8_still_get_their_own_kernel(launches_of):
    problem = paged_problem(9, 2056, 2048, 4096)
    problem = problem.replace(variant=dataclasses.replace(problem.variant, kv_dtype=FP8))
    assert [each.recipe.entry for each in launches_of("cuda", problem)] == ["decode", "prefill"]


def test_the_tests_mixed_batch_takes_both_kernels(pretend):
    pretend()
    assert jitattn.explain(prepare(MIXED, "cpu").run).family == "sm90/mixed"


@pytest.mark.parametrize(
    ("heads", "tokens", "num_splits", "templates"),
    [(16, 1, 0, ["narrow"]), (8, 2, 0, ["narrow"]), (16, 2, 0, ["wide", "merge"]), (16, 1, 1, ["wide"])],
)
def test_mla_of_up_to_16_rows_takes_the_narrow_kernel(launches_of, heads, tokens, num_splits, templates):
    problem = as_mla(paged_problem(2, 2 * tokens, tokens, 4096), heads).replace(num_splits=num_splits)
    found = [each.recipe.template for each in launches_of("cuda", problem)]
    assert found == [f"sm90/{name}.cu.jinja" for name in templates]


@pytest.mark.parametrize(("keys", "kernels"), [(128, ["mla"]), (400, ["mla", "merge"])])
def test_the_shortest_mla_needs_no_merge(launches_of, keys, kernels):
    assert [each.recipe.entry for each in launches_of("cuda", as_mla(paged_problem(2, 2, 1, keys)))] == kernels


@pytest.mark.parametrize(
    ("batch", "keys", "kv_heads", "stream_k"),
    [(8, 1024, 8, False), (64, 1024, 8, True), (2, 32768, 8, True), (1, 32768, 8, False), (1, 32768, 2, True)],
)
def test_only_short_or_even_requests_get_ctas_of_their_own(launches_of, batch, keys, kv_heads, stream_k):
    [(recipe, grid, *_)] = launches_of("cuda", paged_problem(batch, batch, 1, keys, kv_heads=kv_heads))
    assert (dict(recipe.constants)["stream_k"], grid[2]) == (stream_k, 1 if stream_k else batch)


@pytest.mark.parametrize(("batch", "keys"), LAST_WAVES)
def test_scratch_is_given_where_splitting_pays(launches_of, batch, keys):
    [(_, grid, values, *_)] = launches_of("cuda", paged_problem(batch, batch * 128, 128, keys, kv_heads=4))
    assert values["max_splits"] == LAST_WAVES[batch, keys] * H100.sms
    assert grid[0] == (H100.sms if values["max_splits"] else 16 * batch)


def test_every_launch_is_listed_and_within_the_limits(launches_of):
    for problem in (each for drawn in random_problems() for each in (drawn, as_mla(drawn), as_wide(drawn))):
        launches = launches_of("cuda", problem)
        if len(launches) == 2 and launches[0].recipe.entry == "decode" and launches[0].grid[1] > 1:
            (tiles, splits, requests), tickets = launches[0].grid, 1 if launches[0].values["stream_k"] else 4
            used = tiles * (splits if launches[0].values["stream_k"] else requests) * tickets
            assert used <= launches[1].grid[0] or not launches[1].values["max_splits"]  # the merge's counter is next
        for recipe, grid, values, *_ in launches:
            assert recipe in attention_recipes("cuda", problem.variant, ARCH)
            assert min(grid) >= 1 and max(grid[1:]) <= 65535
            if recipe.entry == "decode" and values["partial_bytes"]:
                assert 1 + grid[0] * max(grid[1], 4) * grid[2] <= COUNTER_WORDS
                assert values["partial_bytes"] <= 512 * (problem.variant.head_dim_v + 4) * H100.sms
            if recipe.entry in ("prefill", "wide"):
                assert values["max_splits"] <= 3 * grid[0] and values["partials_at"] % 128 == 0
                assert 1 + grid[0] < COUNTER_WORDS and grid[0] % dict(recipe.constants)["cluster_ctas"] == 0
            if recipe.entry == "mla":
                assert values["partial_bytes"] <= 2 * 64 * (2048 + 128) * H100.sms


@pytest.mark.parametrize("tokens", [1, 8, 40])
def test_no_grid_is_too_deep_for_a_huge_batch_of_short_requests(launches_of, tokens):
    for _, grid, *_ in launches_of("cuda", paged_problem(65536, 65536 * tokens, tokens, 64)):
        assert max(grid[1:]) <= 65535


def test_num_splits_of_one_splits_no_request(launches_of):
    for drawn in random_problems():
        for problem in (drawn, as_mla(drawn), as_wide(drawn)):
            for recipe, grid, values, *_ in launches_of("cuda", problem.replace(num_splits=1)):
                if recipe.entry in ("prefill", "wide"):
                    assert values["max_splits"] == 0
                else:
                    assert (recipe.entry, values["stream_k"], grid[1]) == ("mla", False, 1)


@pytest.mark.parametrize("name", EXPECTED)
def test_it_serves_every_layer_of_the_sample_models(name):
    for layer in kinds_of(name):
        kv_dtype = "bfloat16" if layer.qv or layer.head_dim % 16 else FP8
        for variant in Entry(layer, (ARCH,), "bfloat16", kv_dtype, (1, 16)).variants():
            assert variant_refusal(Backend.CUDA, variant, ARCH) is None
