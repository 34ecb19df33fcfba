"""Strides, padding and optional results. `check` also proves that nothing outside the valid rows is written."""

from dataclasses import replace

import pytest
import torch

from tests.support.backends import COMPILED, for_cases
from tests.support.call import prepare
from tests.support.case import EACH_KIND, FP8, LONG, SHORT, Case, short_and_long
from tests.support.check import assert_same_bits, check, verify
from tests.support.neighbours import verify_isolation
from tests.support.requests import draw_requests

VIEWS = ("sliced", "heads_first", "halves", "side_by_side", "misaligned", "spaced")


@for_cases(
    case
    for views in VIEWS
    for case in (
        *short_and_long(views=views, total_q=30),
        Case(((150, 200),) * 3, "dense", views=views),
        Case(((1, 40),), "dense", views=views, kv_heads=1),  # the strides of these axes mean nothing
    )
)
def test_views(backend, case):
    check(case, backend.device)


@for_cases([Case(((20, 20), (3, 3))), Case(((300, 300), (1, 1), (77, 77)), group=1)])
def test_slices_of_one_fused_projection(backend, case):
    call = prepare(case, backend.device)
    q, k, v = (call.arguments[name] for name in "qkv")
    q, k, v = torch.cat([q, k, v], dim=1).split([case.heads, case.kv_heads, case.kv_heads], dim=1)
    verify(call, call.run(q=q, k=k, v=v))


@for_cases([Case(((5, 70),) * 3, "dense"), Case(((140, 300),) * 3, "dense")])
def test_keys_expanded_over_requests_and_heads(backend, case):
    first, *others = draw_requests(case, backend.device)
    shared = {name: getattr(first, name)[:, :1].expand(-1, case.kv_heads, -1) for name in "kv"}
    call = prepare(case, backend.device, [replace(request, **shared) for request in (first, *others)])
    verify(call, call.run(**{name: call.arguments[name][:1, :, :1].expand_as(call.arguments[name]) for name in "kv"}))


@for_cases(
    case
    for lse, out in [(False, False), (False, True), (True, False)]
    for case in (*short_and_long(lse=lse, out=out), Case(((9, 20),) * 2, "dense", lse=lse, out=out))
)
def test_optional_results(backend, case):
    check(case, backend.device)


@for_cases(
    [
        *short_and_long(spare_q=3),
        *short_and_long(spare_k=5),
        *short_and_long(spare_q=2, spare_k=150, causal=False),
        *short_and_long(spare_q=2, spare_k=1, window=(10, 0), views="misaligned"),
        *short_and_long(spare_q=2, group=5),
        Case(SHORT, total_q=40, capacity=30),
        Case(LONG, total_q=1000, capacity=400, causal=False),
        *short_and_long(packed_q=False),
        *short_and_long(packed_k=False),
        *short_and_long(packed_q=False, packed_k=False, spare_q=1, spare_k=1, sinks="float32"),
        *short_and_long(spare_q=1, spare_k=9, poison=torch.inf),
    ]
)
def test_padding_is_neither_read_nor_written(backend, case):
    check(case, backend.device)


@for_cases(case for bound in ("absent", "inflated") for case in short_and_long(max_seqlen=bound))
def test_loose_bounds_on_the_lengths(backend, case):
    check(case, backend.device)


@for_cases(
    Case(lengths, **mask)
    for lengths in [((3, 5), (7, 9), (2, 70), (4, 4), (1, 3)), ((130, 130), (50, 90), (33, 300), (200, 200), (1, 1))]
    for mask in ({"causal": False}, {"causal": True}, {"window": (20, 0)})
)
def test_a_neighbour_full_of_nan_changes_nothing(backend, case):
    def spoiled(request):
        return replace(request, **{name: getattr(request, name) * torch.nan for name in "qkv"})

    requests = draw_requests(case, backend.device)
    clean = prepare(case, backend.device, requests)
    dirty = prepare(case, backend.device, [spoiled(each) if index % 2 else each for index, each in enumerate(requests)])
    kept = torch.tensor([index % 2 == 0 for index, each in enumerate(requests) for _ in range(len(each.q))])
    results = ([part[kept] for part in call.rows_of(call.run())] for call in (dirty, clean))
    assert_same_bits(replace(clean, requests=requests[::2]), *results)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@for_cases(
    [
        *(case for case in EACH_KIND if len(case.lengths) > 1),
        *(replace(case, kv_dtype=FP8) for case in (EACH_KIND[2], EACH_KIND[6])),
    ],
    COMPILED,
)
def test_what_is_not_finite_stays_in_its_request_in_each_kind_of_batch(backend, case, value):
    for place, name in enumerate("qkv"):
        verify_isolation(case, backend.device, place % len(case.lengths), name, value)
