"""`max_seqlen_q` and `max_seqlen_k` steer speed, and never the result."""

from dataclasses import replace

import pytest

from tests.support.backends import BACKENDS, EMULATED_CUDA, ON_GPU, OURS, for_cases
from tests.support.call import prepare
from tests.support.case import EACH_KIND, MLA, PAGED, SPLITS, Case
from tests.support.check import assert_same_bits, check, verify
from tests.support.graphs import capture, verify_replay

DRAFTS = ((3, 50), (2, 300), (2, 5), (9, 90))
UNEVEN = ((1, 900), (37, 2000), (0, 5), (2, 70), (11, 3))


@for_cases(
    [
        Case(lengths, max_seqlen=bound, **fields)
        for bound in ("one", "half")
        for lengths, fields in [
            (DRAFTS, {}),
            (DRAFTS, PAGED),
            (DRAFTS, {"options": SPLITS, "window": (20, 0), "sinks": "float32"}),
            (DRAFTS, MLA),
            (UNEVEN * 3, PAGED),
            (UNEVEN[1:2], PAGED | {"kv_heads": 1}),
            (UNEVEN, MLA),
            (((1, 300), (9, 300), (1, 20), (2, 600)) * 2, PAGED | {"kv_heads": 1}),
            (DRAFTS, MLA | {"options": (("num_splits", 1),)}),
        ]
    ],
    dict.fromkeys((*BACKENDS, EMULATED_CUDA)),
)
@pytest.mark.sampled(every=7)
def test_requests_beyond_the_bounds_are_served_whole(backend, case):
    check(case, backend.device)


@for_cases([replace(case, max_seqlen=bound) for case in EACH_KIND for bound in ("one", "half")], ON_GPU)
def test_each_kind_of_batch_beyond_its_bounds(backend, case):
    check(case, backend.device)


@for_cases(EACH_KIND, ON_GPU)
def test_each_kind_of_batch_under_no_bounds_or_the_greatest(backend, case):
    for bound in (None, 2**31 - 1):
        call = prepare(case, backend.device)
        verify(call, call.run(max_seqlen_q=bound, max_seqlen_k=bound))


@for_cases([Case(DRAFTS, options=(("num_splits", 1),), **PAGED)], dict.fromkeys((*OURS, EMULATED_CUDA)))
def test_with_one_split_the_bounds_change_no_bit(backend, case):
    rows = check(replace(case, max_seqlen="one"), backend.device)
    assert_same_bits(prepare(case, backend.device), rows, check(case, backend.device))


@for_cases([Case(((4, 50),) * 4, total_q=16, capacity=2000, **PAGED)], ON_GPU)
def test_a_graph_replays_a_request_beyond_its_frozen_bound(backend, case):
    call = prepare(case, backend.device)
    call.arguments["max_seqlen_k"] = 50
    call.run()
    verify_replay(*capture(call), call, replace(case, lengths=((3, 50), (2, 2000), (2, 50), (9, 700))))
