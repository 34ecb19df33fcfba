"""What happens between the dot products and the softmax: masks, scales, caps, sinks, slopes and extreme logits."""

from dataclasses import replace

from tests.support.backends import COMPILED, for_cases
from tests.support.case import EACH_KIND, FP8, LONG, SHORT, Case, short_and_long
from tests.support.check import check

INT_MAX = 2**31 - 1


@for_cases(
    [
        *(Case(SHORT, causal=False, window=window) for window in [(0, 0), (3, 2), (5, -1), (-1, 2), (-1, 0)]),
        *(Case(SHORT, window=window) for window in [(2, -1), (2, 7), (-5, -5), (INT_MAX, INT_MAX)]),
        Case(SHORT, causal=False, window=(INT_MAX, INT_MAX)),
        *(Case(LONG, window=(left, 0)) for left in (0, 1, 63, 64, 127, 128, 129, 255, 300, 776)),
        *(Case(LONG, causal=False, window=(-1, right)) for right in (1, 127, 128, 200)),
        *(Case(LONG, causal=False, window=window) for window in [(0, -1), (128, -1), (0, 200), (64, 64), (2**40, 5)]),
        Case(((3000, 3000), (100, 5000)), window=(1023, 0)),
    ]
)
def test_windows(backend, case):
    check(case, backend.device)


@for_cases(
    [
        *(Case(SHORT, chunk=chunk, causal=causal) for chunk in (1, 8) for causal in (False, True)),
        *(Case(LONG, chunk=chunk, causal=causal) for chunk in (3, 64, 100, 256, INT_MAX) for causal in (False, True)),
        Case(SHORT, chunk=7, causal=False, window=(4, 2)),
        Case(LONG, chunk=200, causal=False, window=(150, 20)),
    ]
)
def test_chunks(backend, case):
    check(case, backend.device)


@for_cases(
    [
        *(case for scale in (0.0, 0.01, 1.0, -0.2) for case in short_and_long(scale=scale)),
        *(case for scale in (0.0, -0.2) for case in short_and_long(scale=scale, window=(9, 0), sinks="float32")),
        *(case for scale in (0.0, -0.2) for case in short_and_long(scale=scale, softcap=5.0)),
    ]
)
def test_scales(backend, case):
    check(case, backend.device)


@for_cases(
    [
        *(case for softcap in (1.5, 30.0) for case in short_and_long(softcap=softcap)),
        *short_and_long(softcap=50.0, dtype="float16", causal=False),
        *short_and_long(softcap=15.0, sinks="float32", q_gain=64),
        Case(LONG, softcap=50.0, q_gain=0.01),  # where tanh is nearly the identity, and an approximate one shows
        Case(((200, 200),) * 2, "dense", softcap=30.0),
    ]
)
def test_soft_caps(backend, case):
    check(case, backend.device)


@for_cases(
    [
        *(case for sinks in ("bfloat16", "float16", "float32") for case in short_and_long(sinks=sinks)),
        *short_and_long(sinks="bfloat16", dtype="float16", causal=False),
        *short_and_long(sinks="float32", group=5),
        *short_and_long(sinks="float32", profile="level", peak=-200),  # exp(sink - largest logit) overflows
        *short_and_long(sinks="float32", profile="level", peak=200),
    ]
)
def test_sinks(backend, case):
    check(case, backend.device)


@for_cases(
    [
        *short_and_long(alibi="per_head"),
        *short_and_long(alibi="per_request", causal=False),
        *short_and_long(alibi="per_request", softcap=5.0, sinks="float32"),
        *short_and_long(alibi="per_head", scale=0.0),
    ]
)
def test_alibi(backend, case):
    check(case, backend.device)


EXTREMES = [
    {"q_gain": 16},
    {"q_gain": 64},
    *({"profile": profile, "peak": peak} for profile in ("first", "middle", "last") for peak in (8, 14, 200)),
    *({"profile": "rising", "peak": peak} for peak in (12, 40, 400)),
    {"profile": "falling", "peak": 40},
    {"profile": "level", "peak": -20_000},
]


@for_cases(
    [
        *(Case(((3, 200),), kv_heads=1, dtype="float16", causal=False, **extreme) for extreme in EXTREMES),
        *(
            Case(((260, 260), (40, 1300)), kv_heads=1, dtype=dtype, causal=causal, **extreme)
            for extreme in EXTREMES
            for dtype, causal in [("bfloat16", True), ("float16", True), ("float16", False)]
        ),
    ]
)
def test_extreme_logits(backend, case):
    check(case, backend.device)


@for_cases(
    (
        replace(kind, **dtypes, **extreme)
        for kind, dtypes in [
            *((EACH_KIND[index], {}) for index in (1, 2, 3, 7, 8, 9, 10, 11)),
            *((EACH_KIND[index], {"dtype": "float16"}) for index in (1, 2)),
            *((EACH_KIND[index], {"kv_dtype": FP8}) for index in (2, 6)),
            *((EACH_KIND[index], {"dtype": FP8}) for index in (2, 8)),
        ]
        for extreme in [
            {"q_gain": 36},
            {"profile": "first", "peak": 14},
            *({"profile": "step", "peak": peak} for peak in (9, 62, 300)),
            *({"profile": profile, "peak": 500} for profile in ("rising", "falling")),  # as far as fp8 keys reach
            {"profile": "level", "peak": -500},
        ]
    ),
    COMPILED,
)
def test_extreme_logits_over_split_keys(backend, case):
    check(case, backend.device)
