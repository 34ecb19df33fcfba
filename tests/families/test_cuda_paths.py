"""Shapes that are chosen to reach each way in which the CUDA kernels divide their work."""

import random
from dataclasses import replace

import pytest
import torch

import jitattn
from tests.families.test_triton_targets import run_as
from tests.support.backends import CUDA, EMULATED, for_cases
from tests.support.call import prepare
from tests.support.case import FP8, LONG, PAGED, Case, decodes
from tests.support.check import assert_same_bits, check
from tests.support.requests import draw_requests

SKEWED = [int(random.Random(seed).lognormvariate(5, 1.5)) % 6000 for seed in range(300)]
FOLLOWS_LENGTHS = {"capacity": 16_384, **PAGED}  # too long for a request to get CTAs of its own
MLA = {"qv": True, "head_dim": 64, "head_dim_v": 512, "kv_heads": 1, **PAGED}
DRAFTS = {"group": 8, "head_dim": 64, **PAGED}  # in the kernel for drafts, from three tokens to eight
SPLITS = (("num_splits", 0),)

# (batch, keys) with 16 tiles a request, and the waves of splits that 132 SMs make of the last wave.
LAST_WAVES = {(1, 2048): 1, (5, 6144): 2, (6, 12288): 3, (9, 2048): 1, (13, 6144): 2, (8, 8192): 0, (5, 4096): 0}


@for_cases(
    [
        *(Case(decodes(*[900, 3, 0, 400, 77, 129, 16, 1][:batch]), kv_heads=8, **PAGED) for batch in (1, 2, 4, 8)),
        *(Case(decodes(*SKEWED[:batch]), kv_heads=8, **PAGED) for batch in (33, 70, 300)),
        *(
            Case(decodes(keys), kv_heads=kv_heads, **FOLLOWS_LENGTHS)
            for keys in (0, 17, 300, 9000)
            for kv_heads in (1, 8)
        ),
        Case(decodes(9000, queries=2), window=(3000, 0), leftpad=(5,), sinks="float32", **FOLLOWS_LENGTHS),
        *(Case(decodes(keys), kv_heads=8, kv_dtype=FP8, **FOLLOWS_LENGTHS) for keys in (17, 9000)),
        *(Case(decodes(keys, queries=4), kv_heads=8, group=4, **FOLLOWS_LENGTHS) for keys in (17, 9000)),
        Case(decodes(*SKEWED * 3), kv_heads=1, **PAGED),
        Case(decodes(900, 400, queries=4), kv_heads=11, **PAGED),
        Case(decodes(*SKEWED[:70], queries=3), kv_heads=4, group=7, **PAGED),
        Case(decodes(9000, 2, 700), kv_heads=1, group=71, **FOLLOWS_LENGTHS),
        Case(decodes(9000, 2, 700, queries=2), window=(333, 0), sinks="float32", **FOLLOWS_LENGTHS),
        Case(decodes(9000, 2, 700), alibi="per_request", options=(("sm_margin", 1000),), **FOLLOWS_LENGTHS),
        Case((*decodes(*SKEWED[:70]), (700, 2000), (5, 5)), kv_heads=8, **PAGED),
    ],
    (CUDA,),
)
def test_stream_k_and_split_kv_in_decode(backend, case):
    check(case, backend.device)


@for_cases(
    (
        Case(decodes(*SKEWED[: batch - 1], 9000, queries=queries), kv_heads=8, **PAGED | fields)
        for batch in (33, 70)  # two Q tiles to a CTA on 132 SMs, and four
        for queries, fields in [
            (4, {"group": 4, "head_dim": 72, "sinks": "float32"}),  # a row's 18 slices do not divide by four
            (3, {"group": 3, "head_dim": 64, "head_dim_v": 8}),
            (4, {"group": 4, "kv_dtype": FP8}),
            (1, {"group": 5, "head_dim": 192}),
        ]
    ),
    (CUDA,),
)
def test_a_thread_merges_a_slice_for_each_q_tile_of_its_cta(backend, case):
    check(case, backend.device)


@for_cases(
    (
        Case(decodes(keys, queries=queries), **FOLLOWS_LENGTHS | {"kv_heads": kv_heads} | fields)
        # Up to the first, four warps of each split have a block at most: on 132 SMs, and on the emulator's 20.
        for kv_heads, lengths in ((8, (1024, 1025, 2500)), (5, (256, 257)))
        for keys in lengths
        for queries, fields in [
            (1, {"head_dim": 64, "sinks": "float32"}),
            (4, {"group": 4, "kv_dtype": FP8}),
            (4, {"group": 2, "max_seqlen": "half"}),
            (1, {"group": 1, "window": (1000, 0)}),
        ]
    ),
    (CUDA, *EMULATED[:2]),
)
def test_a_lone_decode_that_turns_out_short_or_long(backend, case):
    check(case, backend.device)


@for_cases(
    (
        Case(lengths, **FOLLOWS_LENGTHS | fields)
        for fields in [
            {"group": 7},
            {"group": 12, "page_size": 1},  # on the prefill kernel from six tokens on
            {"group": 6, "head_dim": 96, "page_size": 1, "sinks": "float32", "profile": "rising", "peak": 200.0},
            {"group": 8, "head_dim": 64, "window": (127, 0), "sinks": "bfloat16"},
            {"group": 8, "head_dim": 256, "page_size": 64, "softcap": 30.0, "dtype": "float16", "kv_heads": 1},
            {"group": 16, "head_dim": 64},
            {"group": 5, "head_dim": 72, "head_dim_v": 40, "leftpad": (5, 0), "causal": False},
            {"group": 9, "head_dim": 64, "max_seqlen": "half", "options": (("sm_margin", 1000),)},
        ]
        for lengths in (
            decodes(2500, queries=8),
            ((8, 900), (0, 50), (3, 0), (1, 64), (8, 5)),
            decodes(*SKEWED[:70], queries=4),
        )
    ),
    (CUDA, *EMULATED[:1]),
)
def test_drafts(backend, case):
    check(case, backend.device)


@for_cases(
    (
        Case(lengths, kv_heads=1, **FOLLOWS_LENGTHS | fields)
        for fields in [
            {"group": 16, "sinks": "float32"},
            {"group": 8, "head_dim": 256, "page_size": 1},
            {"group": 71, "head_dim": 64},
            {"group": 136},
        ]
        for lengths in (decodes(9000), decodes(9000, 0, 2, 700), decodes(3))
    ),
    (CUDA, *EMULATED[:1]),
)
def test_a_few_decodes_of_wide_rows_take_the_kernel_for_drafts(backend, case):
    check(case, backend.device)


@for_cases(
    (
        Case(((tokens, keys), (0, 50), (tokens, 0), (1, 64))[:batch], **fields)
        for tokens, fields in [(6, {"kv_heads": 4, **DRAFTS}), (2, {"group": 16, **MLA})]
        for keys in (100, 250, 400)
        for batch in (1, 4)
    ),
    (CUDA, *EMULATED[:1]),
)
def test_short_drafts_and_mla_have_one_block_to_a_split_or_no_split(backend, case):
    check(case, backend.device)


@for_cases(
    [
        *(Case(decodes(*[700] * batch, queries=2), **MLA | {"group": 128}) for batch in (8, 16, 64, 65)),
        *(Case(decodes(*[1500] * 32), **MLA | {"group": group}) for group in (16, 20)),
        Case(decodes(*[900] * 128, queries=8), kv_heads=2, **DRAFTS),
        Case(decodes(640, 1280, 1920, 1280, queries=2), **MLA | {"group": 128}),  # their mean is a whole number too
    ],
    (CUDA,),
)
def test_requests_of_one_length_are_divided_evenly(backend, case):
    check(case, backend.device)


@for_cases(
    [
        Case(LONG + decodes(*range(more)), head_dim=size, head_dim_v=size_v, **dtypes, **PAGED)
        for more in (0, 60)
        for size, size_v, dtypes in [
            (88, 88, {}),
            (104, 128, {}),
            (128, 72, {}),
            (160, 176, {"dtype": FP8}),
            (192, 192, {}),
            (64, 256, {}),
            (80, 80, {"dtype": FP8}),
            (192, 128, {"dtype": FP8}),
            (64, 64, {"kv_dtype": FP8, "dtype": "float16"}),
            (256, 256, {"kv_dtype": FP8}),
        ]
    ],
    (CUDA,),
)
def test_each_tiling_in_a_mixed_batch(backend, case):
    check(case, backend.device)


@for_cases(
    (
        Case((*LONG, (chunk, chunk), *decodes(*SKEWED[:70])), **PAGED | fields)
        for chunk in (40, 3000)
        for fields in [
            {"window": (100, 0), "sinks": "float32"},
            {"leftpad": (5, 0), "alibi": "per_head", "dtype": "float16"},
            {"page_size": 1, "softcap": 30.0, "max_seqlen": "half"},
        ]
    ),
    (CUDA,),
)
def test_many_decodes_beside_a_light_and_a_heavy_chunk(backend, case):
    assert jitattn.explain(prepare(case, backend.device).run).family.endswith("/mixed")
    check(case, backend.device)


@for_cases(
    [
        *(Case(((128, keys),) * batch, kv_heads=4, **PAGED) for batch, keys in LAST_WAVES),
        Case(((128, 6144),) * 4 + ((128, 130),), kv_heads=4, sinks="float32", **PAGED),  # some splits are empty
        Case(((120, 4096),) * 9, "dense", kv_heads=4, options=SPLITS, causal=False),
        Case(((2048, 2048),), kv_heads=4, group=1, options=SPLITS),
        Case(((190, 8192),) * 9, kv_heads=4, head_dim=64, **PAGED),
        Case(((128, 6144),) * 5, kv_heads=4, head_dim=192, head_dim_v=128, views="sliced", **PAGED),
        Case(((20, 9000),), kv_heads=1, group=7, **PAGED),
    ],
    (CUDA,),
)
def test_splitting_the_last_wave(backend, case):
    check(case, backend.device)


@for_cases(
    (
        Case(lengths, **PAGED | {"kv_heads": 1} | fields)
        for lengths in (
            ((40, 200),) * 3 + ((100, 9000), (1, 50), (0, 700), (33, 2500), (20, 0)),
            (*((9, keys) for keys in SKEWED[:70]), (50, 20_000)),  # the long one lies beyond a warp's first look
            ((700, 4000), (30, 30)),  # only some tiles of the first are long
        )
        for fields in [
            {"group": 7},
            {"group": 5, "page_size": 1, "sinks": "float32", "kv_heads": 2},
            {"group": 12, "head_dim": 64, "window": (3000, 0), "alibi": "per_head"},
            {"group": 3, "head_dim": 256, "dtype": "float16", "profile": "rising", "peak": 200.0},
            {"group": 6, "dtype": FP8, "descales": "per_head"},
            {"group": 8, "head_dim": 512},
        ]
    ),
    (CUDA, *EMULATED[:3]),
)
def test_splitting_long_tiles_and_packing_with_spare_rows(backend, case):
    check(case, backend.device)


def on_20_sms(case, num_splits):
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    return replace(case, options=(("num_splits", num_splits), ("sm_margin", sms - 20)))


@for_cases(
    (
        Case(((40, 100), (64, keys * 4 // 9), (32 * tiles, keys), (40, 90)), kv_heads=1, **PAGED | fields)
        for tiles, keys in ((21, 2900), (41, 6400))
        for fields in ({}, {"page_size": 1, "sinks": "float32"}, {"head_dim": 256}, {"kv_dtype": FP8})
    ),
    (CUDA,),
)
def test_only_the_tiles_that_would_start_late_are_split(backend, case):
    """The third request has a tile more than its waves hold. A tile that is split has other bits."""
    if backend.arch != "sm_90a":
        pytest.skip("only Hopper's kernels split such tiles")
    _, split = check(on_20_sms(case, 0), backend.device)
    _, whole = check(on_20_sms(case, 1), backend.device)
    short, medium, long, last = (split != whole).flatten(1).any(1).split([queries for queries, _ in case.lengths])
    assert (short.any(), medium.any(), long[-32:].any(), last.any()) == (False, True, False, False)
    assert long.any()


@for_cases(
    (
        Case(lengths, **PAGED | {"kv_heads": 4} | fields)
        for lengths in (
            ((1090, 6000), (70, 2500), (0, 700), (20, 0), (33, 300)),
            (*((20, keys % 300) for keys in SKEWED[:40]), (1100, 9000), (40, 5000)),  # beyond a warp's first look
        )
        for fields in [{"group": 4}, {"group": 6, "head_dim": 64}, {"group": 4, "head_dim": 512, "kv_heads": 2}]
    ),
    (CUDA,),
)
def test_a_little_over_a_wave_of_long_tiles(backend, case):
    check(case, backend.device)


@for_cases(
    [
        Case(decodes(*SKEWED[:70]), group=128, **MLA),
        Case(decodes(9000, 0, 70, queries=2), group=40, sinks="bfloat16", window=(2000, 0), **MLA),
        Case(decodes(5000, 700), group=20, profile="rising", peak=200.0, **MLA),
        Case(decodes(*[length % 130 for length in SKEWED * 2]), group=20, **MLA),
        Case(decodes(5000, 700), group=20, dtype="float16", profile="rising", peak=200.0, **MLA),
        Case(((150, 400), (1, 300)), group=16, **MLA),
    ],
    (CUDA,),
)
def test_mla(backend, case):
    check(case, backend.device)


@for_cases(
    (
        Case(lengths, **MLA | fields)
        for fields in [
            {"group": 16, "page_size": 64, "views": "side_by_side"},
            {"group": 8, "page_size": 1, "sinks": "float32", "dtype": "float16", "profile": "rising", "peak": 200.0},
            {"group": 5, "page_size": 3, "window": (700, 0), "softcap": 20.0, "head_dim": 32, "kv_heads": 2},
            {"group": 7, "leftpad": (5, 0), "causal": False, "max_seqlen": "half"},
            {"group": 4, "page_size": 0, "function": "varlen", "options": (("sm_margin", 120),)},
        ]
        for lengths in (
            *(decodes(keys) for keys in (0, 100, 300, 1000, 9000)),  # for each way of merging
            ((2, 9000), (0, 50), (2, 0), (1, 33), (2, 1)),
            decodes(*SKEWED[:70], queries=2),
            decodes(*[length % 200 for length in SKEWED * 2]),
            (*decodes(3000, 40), (4, 2000)),
        )
    ),
    (CUDA, *EMULATED[:1]),
)
def test_mla_of_few_rows(backend, case):
    """Two tokens of 16 heads, and four of five, are beyond the narrow kernel's tile."""
    check(case, backend.device)


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_120a"])
@for_cases(
    [
        Case(LONG, appended=(3, 1), rotary_dim=64, sinks="bfloat16", **PAGED),
        Case(LONG, dtype=FP8, head_dim=64, descales="per_head", window=(100, 0), **PAGED),
    ],
    (CUDA,),
)
def test_the_kernels_of_each_target_on_mma_sync(backend, case, arch):
    run_as(arch)
    call = prepare(case, backend.device)
    assert jitattn.explain(call.function, **call.arguments).family == "sm80/mixed"
    check(case, backend.device)


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_120a"])
@for_cases(
    [
        Case(((700, 900),) * 4, kv_dtype=FP8, descales="per_head"),
        Case(((700, 900),) * 4, softcap=30.0, dtype="float16"),
        Case(((700, 900),) * 4, softcap=30.0, head_dim=96, kv_dtype=FP8, descales="per_head"),
        Case(decodes(*SKEWED[:70]), softcap=30.0, head_dim=256, kv_dtype=FP8, descales="per_head", **PAGED),
    ],
    (CUDA,),
)
def test_the_tilings_that_keep_fp8_and_a_soft_cap_from_spilling(backend, case, arch):
    run_as(arch)
    check(case, backend.device)


@for_cases(
    (
        Case(((150, 700),), kv_heads=1, options=(("num_splits", 1),), **fields)
        for fields in [{"group": 5}, {"group": 7, "profile": "rising", "peak": 200.0}, {"alibi": "per_head"}]
    ),
    (CUDA, *EMULATED[2:3]),
)
def test_both_tiles_on_mma_sync_give_a_row_the_same_bits(backend, case):
    """Alone, the request has too few tiles for the large ones."""
    if backend is CUDA:
        run_as("sm_86")
    count = 140 if backend is CUDA else 20
    others = draw_requests(replace(case, lengths=((130, 130),) * count, seed=1), backend.device)
    (request,) = draw_requests(case, backend.device)
    call = prepare(case, backend.device, [request, *others])
    rows = [part[: len(request.q)] for part in call.rows_of(call.run())]
    assert_same_bits(replace(call, requests=[request]), rows, check(case, backend.device))
