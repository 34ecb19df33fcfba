"""Heads beyond 256, as in Gemma 4's global layers."""

from tests.support.backends import for_cases
from tests.support.case import FP8, LONG, PAGED, Case, decodes
from tests.support.check import check

WIDE = {"head_dim": 512, "group": 8}


@for_cases(
    Case(lengths, **PAGED | WIDE | fields)
    for fields in [
        {},
        {"window": (100, 0), "softcap": 30.0, "sinks": "float32", "dtype": "float16"},
        {"kv_dtype": FP8, "descales": "per_head", "page_size": 1},
        {"head_dim": 320, "head_dim_v": 384, "group": 3, "appended": (1,), "rotary_dim": 64},
    ]
    for lengths in (decodes(3000, 64, 0, 129), decodes(700, queries=2), decodes(*range(1, 2000, 13)), LONG)
)
def test_over_pages(backend, case):
    check(case, backend.device)


@for_cases(
    [
        Case(((9, 40), (1, 3)), head_dim=512, kv_heads=1),
        Case(LONG, **WIDE),
        Case(LONG, causal=False, mask_mod="documents", **WIDE),
        Case(LONG, qv=True, head_dim=264, head_dim_v=512, kv_heads=1),
    ]
)
def test_unpaged(backend, case):
    check(case, backend.device)
