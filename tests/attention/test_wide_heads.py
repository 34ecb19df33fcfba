"""Heads beyond 256, as in Gemma 4's global layers."""

import pytest

from tests.support.backends import for_cases
from tests.support.case import FP8, LONG, PAGED, SPLITS, Case, decodes
from tests.support.check import check

WIDE = {"head_dim": 512, "group": 8}
FEW_TILES = ((20, 3000), (9, 1100))  # so their keys are split


@for_cases(
    Case(lengths, **PAGED | WIDE | fields)
    for fields in [
        {},
        {"values_are_keys": True, "page_size": 64},
        {"window": (100, 0), "softcap": 30.0, "sinks": "float32", "dtype": "float16"},
        {"kv_dtype": FP8, "descales": "per_head", "page_size": 1},
        {"dtype": FP8, "descales": "per_head", "values_are_keys": True},
        {"head_dim": 320, "head_dim_v": 384, "group": 3, "appended": (1,), "rotary_dim": 64},
    ]
    for lengths in (
        decodes(3000, 64, 0, 129),
        decodes(700, queries=2),
        decodes(*range(1, 2000, 13)),
        LONG,
        FEW_TILES,
    )
)
@pytest.mark.sampled(every=11)
def test_over_pages(backend, case):
    check(case, backend.device)


@for_cases(
    [
        Case(((9, 40), (1, 3)), head_dim=512, kv_heads=1),
        Case(LONG, **WIDE),
        Case(LONG, values_are_keys=True, window=(127, 0), sinks="float32", **WIDE),
        Case(LONG, causal=False, scale=-0.05, views="sliced", **WIDE),
        Case(LONG, kv_dtype=FP8, descales="per_head", chunk=100, **WIDE),
        Case(FEW_TILES, options=SPLITS, sinks="bfloat16", **WIDE),
        Case(LONG, "kvcache", leftpad=(5, 0), batch_idx=True, **WIDE),
        Case(LONG, causal=False, mask_mod="documents", **WIDE),
        Case(LONG, qv=True, head_dim=264, head_dim_v=512, kv_heads=1),
    ]
)
def test_unpaged(backend, case):
    check(case, backend.device)


@for_cases(
    Case(((70, 1500), (3, 65)), head_dim=dim, head_dim_v=dim_v, group=2, kv_heads=1, options=SPLITS)
    for dim, dim_v in [(264, 264), (512, 8), (72, 440), (448, 136), (384, 256)]
)
def test_each_division_of_the_output(backend, case):
    check(case, backend.device)


@for_cases([Case(LONG, leftpad=(5, 0), max_seqlen="one", **PAGED | WIDE), Case(LONG, max_seqlen="half", **WIDE)])
def test_a_bound_that_is_too_low_loses_no_row(backend, case):
    check(case, backend.device)
