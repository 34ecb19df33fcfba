"""Equal bits: from run to run in every mode, and whatever else is in the batch with `num_splits=1`."""

import random
from dataclasses import replace

import pytest
import torch

from tests.support.backends import COMPILED, INTERPRETER, TORCH, for_cases
from tests.support.call import prepare
from tests.support.case import FP8, LONG, MLA, PAGED, Case, decodes
from tests.support.check import assert_same_bits, check
from tests.support.memory import bits
from tests.support.requests import draw_requests

MLA_HEADS = {name: value for name, value in MLA.items() if name != "kv_heads"}


@for_cases(
    Case(lengths, options=(("num_splits", splits),), **fields)
    for fields in ({}, PAGED)
    for lengths in (((2, 130), (1, 9)), LONG, decodes(20_000, 5, 3000), ((70, 9000),))
    for splits in (0, 5)
)
def test_every_run_gives_the_same_bits(backend, case):
    call = prepare(replace(case, out=False), backend.device)
    first = call.rows_of(call.run())
    for _ in range(10 if backend.device == "cuda" else 1):
        assert_same_bits(call, call.rows_of(call.run()), first)


@for_cases(
    Case((lengths,), kv_heads=1, options=(("num_splits", 1),), **fields)
    for lengths, kinds in [
        ((1, 150), [{}, PAGED]),
        ((1, 8192), [{}, PAGED, PAGED | {"kv_dtype": FP8}, PAGED | {"window": (700, 0)}]),
        ((4, 1000), [{"group": 5}, PAGED]),
        ((1, 1000), [PAGED | {"head_dim": 512, "group": 8}, {"kv_dtype": FP8, **MLA_HEADS}]),
        ((30, 1000), [PAGED | {"head_dim": 512, "group": 8}]),
        ((333, 1000), [{}, {"causal": False}, {"window": (200, 0)}, PAGED]),
    ]
    for fields in kinds
)
@pytest.mark.sampled(every=11)
def test_a_request_does_not_depend_on_its_batch(backend, case):
    count, longest, prefill = {INTERPRETER: (2, 70, 40), TORCH: (9, 2000, 300)}.get(backend, (63, 32768, 3000))
    others = decodes(*(round(longest ** (index / (count - 1))) for index in range(count)))
    *others, prefill = draw_requests(replace(case, lengths=(*others, (prefill, prefill)), seed=1), backend.device)
    (request,) = draw_requests(case, backend.device)

    alone = check(case, backend.device)
    for before, after, changes in [
        ([], others, {}),
        (others, [], {"seed": 2}),  # on other pages
        ([prefill], others[:1], {}),
        ([], [], {"max_seqlen": "inflated", "spare_k": longest}),
        ([], [], {"packed_q": False, "packed_k": False}),
    ]:
        call = prepare(replace(case, **changes), backend.device, [*before, request, *after])
        start = sum(len(each.q) for each in before)
        rows = [part[start : start + len(request.q)] for part in call.rows_of(call.run())]
        assert_same_bits(replace(call, requests=[request]), rows, alone)


@for_cases(
    [
        Case(((300, 700),) * 12),
        Case(((300, 700),) * 40, head_dim=64, group=8, kv_heads=1, window=(127, 0)),
        Case(((300, 700),) * 6, head_dim=256),
        Case(decodes(*[4000] * 12), packed_q=False, **PAGED),
        Case(decodes(*[900] * 5), packed_q=False, **PAGED),
        Case(decodes(100_000), packed_q=False, kv_heads=1, **PAGED),
        Case(
            decodes(*[900] * 200), packed_q=False, qv=True, head_dim=64, head_dim_v=512, kv_heads=1, group=16, **PAGED
        ),
        Case(((200, 2000),) * 12, **PAGED),
        Case(((200, 20_000),) * 4, **PAGED),
        Case(((200, 20_000),) * 7, **PAGED),
    ],
    COMPILED,
)
def test_soak(backend, case, batches=1000, rounds=10):
    """Ten thousand launches with random lengths neither hang nor vary. The case gives the greatest lengths."""
    call = prepare(case, backend.device)
    generator, order = torch.Generator().manual_seed(0), random.Random(0)
    tables = {}
    for name, most in zip(
        ("cu_seqlens_q", "cache_seqlens" if case.cached else "cu_seqlens_k"), case.lengths[0], strict=True
    ):
        lengths = ((most + 1) * torch.rand(batches, len(case.lengths), generator=generator) ** 3).int()
        if name != "cache_seqlens":
            lengths = torch.nn.functional.pad(lengths.cumsum(1), (1, 0)).int()
        if name in call.tensors:
            tables[name] = lengths.to(backend.device)

    out = call.arguments["out"]
    checksums = torch.zeros(rounds, batches, dtype=torch.int64, device=backend.device)
    for sums in checksums:
        for batch in order.sample(range(batches), batches):
            out.zero_()
            call.run(**{name: table[batch] for name, table in tables.items()})
            sums[batch] = bits(out).sum()
    assert len(checksums[0].unique()) > 0.9 * batches, "the checksums do not tell results apart"
    varied = (checksums != checksums[0]).any(0).nonzero().flatten().tolist()
    assert not varied, (
        f"{len(varied)} batches varied; the first: { {n: t[varied[0]].tolist() for n, t in tables.items()} }"
    )
