"""Appending keys, with and without rotary embedding. `check` verifies the new slots, and that no other one changes."""

from contextlib import contextmanager

import torch

from tests.support.backends import for_cases
from tests.support.call import prepare
from tests.support.case import FP8, LONG, SHORT, Case, decodes
from tests.support.check import check, verify

FEW = ((3, 20), (1, 1), (0, 9), (2, 70))


@for_cases(
    Case(lengths, "kvcache", page_size=page_size, **fields)
    for page_size in (0, 1, 16)
    for lengths, fields in [
        (decodes(1, 16, 17, 70), {"appended": (1,), "packed_q": False}),
        (decodes(5, 40, queries=2), {"appended": (5,), "packed_q": False}),
        (SHORT, {"appended": (19, 1, 4, 0, 0), "total_q": 40}),  # the request with no query still appends
        (LONG, {"appended": (300, 1, 50, 150, 9, 0, 200)}),
        (FEW, {"appended": (3, 1), "batch_idx": True, "leftpad": (2, 0, 19)}),
        (((0, 7), (0, 20)), {"appended": (2, 18)}),
        (FEW, {"appended": (0,)}),
    ]
)
def test_appending(backend, case):
    check(case, backend.device)


@for_cases(
    Case(FEW, "kvcache", **{"page_size": 16, "appended": (3, 1, 4, 1), "rotary_dim": 128} | fields)
    for fields in [
        *({"rotary_dim": size, "rotary_interleaved": each} for size in (16, 48, 128) for each in (True, False)),
        {"rotary_dtype": "float32"},
        {"rotary_seqlens": True},
        {"leftpad": (2, 30), "batch_idx": True, "page_size": 0},
        {"appended": (0,)},
        {"dtype": "float16", "causal": False},  # every query is rotated at the same position
        {"causal": False, "window": (1000, -1)},  # unless there is a window, however wide
        {"causal": False, "window": (-1, 1000)},
        {"causal": False, "chunk": 1000},
        {"views": "misaligned"},
        {"dtype": "float32"},
        {"kv_dtype": FP8, "descales": "per_head"},
        {"dtype": FP8, "descales": "per_head", "rotary_dtype": FP8},
    ]
)
def test_rotary(backend, case):
    check(case, backend.device)


@for_cases(
    [
        Case(LONG, "kvcache", page_size=16, appended=(300, 1, 50, 150, 9, 0, 3), rotary_dim=64),
        Case(((2, 6),), "kvcache", page_size=4, appended=(2,), leftpad=(2,), rotary_dim=32, packed_q=False),
    ]
)
def test_rotary_in_a_prefill(backend, case):
    check(case, backend.device)


@contextmanager
def new_tensors_full_of_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)  # under which torch.empty fills what it returns
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@for_cases(
    Case(
        tuple((steps, steps + start) for start in starts),
        "kvcache",
        page_size=256,
        appended=(steps,),
        rotary_dim=64,
        packed_q=False,
        lse=False,
        options=(("num_splits", splits),),
    )
    for steps, starts in [(3, (0, 254)), (1000, (0, 1, 255, 2000))]
    for splits in (0, 1)
)
def test_token_by_token_equals_all_at_once(backend, case):
    call = prepare(case, backend.device)
    with new_tensors_full_of_nan():
        for step in range(case.appended[0]):
            token = {name: call.arguments[name][:, step : step + 1] for name in ("q", "k", "v", "out")}
            call.run(**token, cache_seqlens=call.arguments["cache_seqlens"] + step, max_seqlen_q=1)
    verify(call, call.arguments["out"])
