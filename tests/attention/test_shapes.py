"""Batches, lengths, head counts and head sizes."""

import random

import pytest
import torch

from tests.support.backends import COMPILED, NATIVE, ON_GPU, for_cases
from tests.support.call import prepare
from tests.support.case import EACH_KIND, LONG, MLA, PAGED, Case, decodes, short_and_long
from tests.support.check import check, verify
from tests.support.memory import bits

MASKS = ({"causal": False}, {"causal": True}, {"causal": False, "window": (100, 30)})


def random_lengths(requests, most_queries, most_keys):
    draw = random.Random(requests).randint
    return tuple((draw(0, most_queries), draw(0, most_keys)) for _ in range(requests))


@for_cases(
    Case((lengths,) * 2, "dense", dtype=dtype, **mask)
    for lengths in [(1, 1), (9, 70), (128, 128), (333, 333), (130, 515), (515, 130)]
    for dtype in ("bfloat16", "float16")
    for mask in MASKS
)
def test_dense_batches(backend, case):
    check(case, backend.device)


@for_cases(
    case
    for dtype in ("bfloat16", "float16", "float32")
    for mask in MASKS
    for case in short_and_long(dtype=dtype, **mask)
)
def test_ragged_batches(backend, case):
    check(case, backend.device)


@for_cases(
    Case(tuple((queries, keys) for queries in around for keys in around), kv_heads=1, **kernel, **mask)
    for edge in (16, 32, 64, 80, 96, 128, 160, 176, 192, 256)
    for around in [(edge - 1, edge, edge + 1)]
    for kernel, masks in [({}, MASKS), ({"group": 1, "head_dim": 64}, MASKS[1:2]), ({"head_dim": 256}, MASKS[1:2])]
    for mask in masks
)
@pytest.mark.sampled(every=5)
def test_lengths_around_the_edges_of_tiles(backend, case):
    check(case, backend.device)


@for_cases(Case(((2, keys), (keys // 4, keys)), kv_heads=1) for keys in (63, 64, 65, 127, 128, 129))
def test_a_last_key_at_the_edge_of_a_tile(backend, case):
    check(case, backend.device)


@for_cases(
    [
        *(Case(((4099, 4099), (1, 5000), (1500, 3333), (2500, 700)), **mask) for mask in MASKS),
        Case(((3000, 3000),) * 2, "dense", dtype="float16"),
        Case(((2100, 2100), (900, 4000)), head_dim=64, group=1, kv_heads=12),
        Case(((2100, 2100), (900, 4000)), head_dim=256),
        Case(((1100, 2300),), kv_heads=1),
    ]
)
def test_long_requests(backend, case):
    check(case, backend.device)


@for_cases(
    [
        *(Case(random_lengths(requests, 9, 40), kv_heads=1) for requests in (31, 32, 33, 65, 300)),
        Case(random_lengths(70, 300, 600), causal=False),
        Case(random_lengths(1100, 2, 150)),
        Case(((5, 33),) * 300, "dense"),
        Case(((0, 3),) * 70 + ((3, 9),) + ((0, 0),) * 70 + ((1, 2),), kv_heads=1),
    ]
)
def test_many_requests(backend, case):
    check(case, backend.device)


@for_cases(
    Case(lengths, group=group, kv_heads=1 if group > 16 else 3 if lengths is LONG else 2)
    for group in (1, 2, 4, 5, 6, 7, 8, 16, 71, 128)
    for lengths in (((3, 40), (1, 7)), LONG)
)
def test_group_sizes(backend, case):
    check(case, backend.device)


@for_cases(
    [
        *short_and_long(head_dim=64, group=1),
        *short_and_long(head_dim=64, group=8, window=(127, 0), sinks="bfloat16"),
        *short_and_long(head_dim=64, group=7, dtype="float16", causal=False),
        *short_and_long(head_dim=256),
        *short_and_long(head_dim=256, group=2, window=(90, 0), softcap=50.0),
        *short_and_long(head_dim=256, group=1, dtype="float16", causal=False),
        *(Case(((130, 130),), head_dim=size, kv_heads=1, group=1) for size in (8, 32, 72, 80, 88, 96, 224)),
        *short_and_long(head_dim=192, head_dim_v=128, group=1),
        *short_and_long(head_dim=64, head_dim_v=512, group=1),
    ]
)
def test_head_sizes(backend, case):
    check(case, backend.device)


@for_cases(
    [
        Case(((0, 0), (0, 7), (3, 0), (4, 2), (0, 0)), **extra)
        for extra in (*MASKS, {"sinks": "float32"}, {"out": False})
    ]
    + [
        Case(((3, 0), (40, 0))),
        Case(((3, 0), (40, 0)), sinks="bfloat16", causal=False),
        Case(((3, 0),) * 2, "dense"),
        Case(((0, 5), (0, 0))),
        Case(((0, 5), (0, 0)), total_q=4),
        Case(((0, 5),) * 2, "dense", out=False),
        Case(((0, 0),)),
        Case(((700, 1),)),
    ]
)
def test_empty_requests_and_rows_with_no_key(backend, case):
    check(case, backend.device)


@for_cases(
    (
        Case(lengths, options=(("num_splits", splits),), **fields)
        for fields in ({}, PAGED, MLA)
        for lengths in [
            ((0, 0), (0, 0)),
            ((0, 9), (0, 9000)),
            decodes(0),
            decodes(0, 0),
            ((300, 0), (1, 0), (0, 0)),
            ((0, 0),) * 500 + ((300, 5),),
        ]
        for splits in (0, 1)
    ),
    ON_GPU,
)
def test_a_batch_with_next_to_nothing_in_it(backend, case):
    check(case, backend.device)


@for_cases(EACH_KIND, COMPILED)
def test_a_batch_that_is_all_padding_writes_nothing_and_spoils_no_later_one(backend, case):
    call = prepare(case, backend.device)
    before = bits(call.arguments["out"]).clone()
    call.run(cu_seqlens_q=torch.zeros_like(call.arguments["cu_seqlens_q"]))
    assert torch.equal(bits(call.arguments["out"]), before)
    verify(call, call.run())


@for_cases([Case(((5, 9),), "dense", out=False), Case(decodes(9), packed_q=False, out=False, **PAGED)], NATIVE)
def test_a_batch_of_no_requests(backend, case):
    call = prepare(case, backend.device)
    out, lse, *_ = call.run(**{name: each[:0] for name, each in call.tensors.items() if not name.endswith("_cache")})
    queries = case.lengths[0][0]
    assert (out.shape, lse.shape) == ((0, queries, case.heads, case.value_dim), (0, case.heads, queries))


def random_batch(seed):
    draw, lengths = random.Random(seed), []
    for _ in range(draw.choice((1, 2, 3, 7, 33))):
        queries = draw.choice((0, 1, 1, 2, 4, 5, 17, draw.randint(1, 500)))
        keys = draw.choice((0, 1, queries, queries + draw.randint(1, 300), draw.randint(1, 9000)))
        lengths.append((queries, keys))
    options = ("num_splits", draw.choice((0, 0, 1, 7))), ("sm_margin", draw.choice((0, 8, 66, 100, 131, 500)))
    return Case(tuple(lengths), options=options, seed=seed, **draw.choice(({}, PAGED)))


@for_cases(map(random_batch, range(48)), COMPILED)
def test_random_batches_on_any_share_of_the_sms(backend, case):
    check(case, backend.device)
