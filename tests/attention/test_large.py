"""Very long requests, very many, and offsets past 2^31 elements. The largest test holds 9 GB."""

from dataclasses import replace

import pytest
import torch

import jitattn
from tests.support.backends import COMPILED, CUDA, for_cases
from tests.support.call import prepare
from tests.support.case import MLA, PAGED, Case, decodes
from tests.support.check import assert_same_bits, check, verify, verify_rows
from tests.support.graphs import capture, verify_replay
from tests.support.memory import take
from tests.support.reference import attend
from tests.support.requests import draw_requests, rounded

MILLION = 2**20 + 5
ONE_SPLIT = (("num_splits", 1),)


@pytest.fixture(autouse=True)
def memory_goes_back_to_the_other_workers():
    yield
    torch.cuda.empty_cache()


@for_cases([Case(((1, 48), (40, 48)), "kvcache", page_size=16, kv_heads=8, appended=(20,))], COMPILED)
def test_pages_past_2_to_the_31(backend, case):
    """Page 131,072 starts at element 2^31, and page 262,144 at 2^32."""
    for lengths in case.lengths:
        one = replace(case, lengths=(lengths,))
        call = prepare(one, backend.device)
        pool = torch.full((262_200, 16, 8, 128), torch.nan, dtype=torch.bfloat16, device=backend.device)
        far = {"k_cache": pool[:-2], "v_cache": pool[2:]}  # one pool holds both, to halve the memory
        near_pages = call.arguments["page_table"][0]
        far_pages = near_pages.new_tensor([131_071, 131_072, 262_144])
        for name, cache in far.items():
            cache[far_pages] = call.arguments[name][near_pages]
        rows = call.rows_of(call.run(**far, page_table=far_pages[None]))
        assert_same_bits(call, rows, check(one, backend.device))
        del pool, far, cache


def far_apart(tensors, axis):
    """Copies of tensors of one shape, whose last index along `axis` lies past element 2^31 of one buffer."""
    stacked = torch.stack([tensor.movedim(axis, 0) for tensor in tensors], dim=1).contiguous()
    count = len(stacked)
    stride = (2**31 // ((count - 1) * 0.99 * 1024) + 1) * 1024
    spread = stacked.new_empty_strided(stacked.shape, (int(stride), *stacked.stride()[1:])).copy_(stacked)
    return [tensor.movedim(0, axis) for tensor in spread.unbind(1)]


@for_cases(
    [
        Case(((300, 300),) * 2, "dense", group=1, kv_heads=3),
        Case(((300, 300), (200, 200), (1, 1)), group=1, kv_heads=3),
        Case(((300, 300),) * 3, "kvcache", group=1, kv_heads=3, packed_q=False),
    ],
    COMPILED,
)
def test_requests_tokens_and_heads_past_2_to_the_31(backend, case):
    names = ("q", "out", *(("k_cache", "v_cache") if case.cached else "kv"))
    for axis in range(prepare(case, backend.device).arguments["q"].ndim - 1):
        call = prepare(case, backend.device)
        call.arguments.update(zip(names, far_apart([call.arguments[name] for name in names], axis), strict=True))
        verify(call, call.run())
        del call
        torch.cuda.empty_cache()


@for_cases([Case(decodes(287_000), "kvcache", page_size=16, kv_heads=1, capacity=287_000)], COMPILED)
def test_a_very_long_decode_after_a_short_one(backend, case):
    short = replace(case, lengths=decodes(128))
    check(replace(short, capacity=0), backend.device)
    check(case, backend.device)
    call = prepare(short, backend.device)
    verify_replay(*capture(call), call, case)


def repeating(case, device):
    """Keys repeat after a prime number of them, since drawing a million takes seconds."""
    drawn = draw_requests(
        replace(case, lengths=tuple((each, min(keys, 65_521)) for each, keys in case.lengths)), device
    )
    places = [torch.arange(keys, device=device) % 65_521 for _, keys in case.lengths]
    return [replace(each, k=each.k[rows], v=each.v[rows]) for each, rows in zip(drawn, places, strict=True)]


A_MILLION_KEYS = [
    Case(decodes(MILLION, 3), kv_heads=1, **PAGED),
    Case(decodes(MILLION), kv_heads=1, options=ONE_SPLIT, **PAGED),
    Case(((100, MILLION),), kv_heads=1),
    Case(((100, MILLION),), kv_heads=1, dtype="float16", options=ONE_SPLIT),
    Case(((100, MILLION), (1, MILLION)), kv_heads=1, **PAGED),
    Case(decodes(MILLION), **MLA | {"head_dim_v": 256}),
]


@for_cases(A_MILLION_KEYS, COMPILED)
def test_a_million_keys(backend, case):
    call = prepare(case, backend.device, repeating(case, backend.device))
    verify(call, call.run())


@for_cases(A_MILLION_KEYS, COMPILED)
def test_a_million_values_of_one_sign(backend, case):
    """Tensor cores truncate their sums. Plain PyTorch rounds this mean to exactly 3, so its error sets no bound."""
    requests = [replace(each, v=rounded(each.v + 3, case.dtype)) for each in repeating(case, backend.device)]
    call = prepare(case, backend.device, requests)
    want = torch.cat([attend(case, each)[0] for each in requests])
    torch.testing.assert_close(call.rows_of(call.run())[0].float(), want, rtol=0, atol=0.06)


@for_cases([Case(((MILLION, MILLION),), kv_heads=1, group=1)], COMPILED)
def test_a_million_queries(backend, case):
    """Some rows are checked, as the last queries of the request that ends with them."""
    call = prepare(case, backend.device)
    (request,), (out, lse) = call.requests, call.rows_of(call.run())
    assert out.isfinite().all()
    for end in (16, MILLION // 16 + 8, MILLION // 2 + 8, MILLION):
        rows = slice(end - 16, end)
        prefix = replace(request, q=request.q[rows], k=request.k[:end], v=request.v[:end])
        verify_rows(replace(call, requests=[prefix]), out[rows], lse[rows])


@for_cases(
    (
        Case(((16384, 16384),), "dense", dtype="float16", causal=window is None, window=window or (-1, -1))
        for window in (None, (-1, 0), (16384, 0), (16383, 0))
    ),
    COMPILED,
)
def test_windows_as_wide_as_a_long_request(backend, case):
    check(case, backend.device)


@for_cases([Case(((1, 3),) * 70_000, "dense", kv_heads=1)], COMPILED)
def test_more_requests_than_a_grid_has_rows(backend, case):
    """A grid's second and third axes end at 65,535. Seven distinct requests repeat, so the reference stays cheap."""
    call = prepare(replace(case, lengths=case.lengths[:7]), backend.device)
    copies = len(case.lengths) // 7
    out, lse = call.run(**{name: tensor.repeat(copies, 1, 1, 1) for name, tensor in call.tensors.items()})
    verify_rows(call, *call.rows_of((out[-7:], lse[-7:])))
    assert torch.equal(out, out[-7:].repeat(copies, 1, 1, 1))


def wide(case, device, batch):
    """The case's requests over and over, each in memory of its own. Also gives the call of one copy."""
    few = prepare(case, device)
    return prepare(case, device, few.requests * (batch // len(few.requests))), few


def verify_each_copy(call, few, result):
    """Copies may differ by rounding. All are within the bounds if the least and the greatest are."""
    copies = [part.unflatten(0, (len(call.requests) // len(few.requests), -1)) for part in call.rows_of(result)]
    for extreme in (torch.amin, torch.amax):
        verify_rows(few, *(extreme(part, 0) for part in copies))


FIVE = decodes(3, 1, 5, 2, 4)
WIDE_MLA = MLA | {"group": 4, "page_size": 8}


@for_cases(
    [
        Case(FIVE, kv_heads=1),
        Case(FIVE, kv_heads=1, options=ONE_SPLIT),
        Case(tuple((17, 17 + keys) for _, keys in FIVE), kv_heads=1, group=1),
    ],
    COMPILED,
)
def test_a_wide_packed_batch(backend, case):
    call, few = wide(case, backend.device, 70_000)
    verify_each_copy(call, few, call.run())


@for_cases(
    [Case(FIVE, kv_heads=1, **PAGED), Case(FIVE, kv_heads=1, options=ONE_SPLIT, **PAGED), Case(FIVE, **WIDE_MLA)],
    COMPILED,
)
def test_the_widest_paged_batch_that_a_grid_holds(backend, case):
    call, few = wide(case, backend.device, 65_535)
    verify_each_copy(call, few, call.run())


@for_cases(
    [
        Case(FIVE, kv_heads=1, **PAGED),
        Case(tuple((6, 6 + keys) for _, keys in FIVE), kv_heads=1, **PAGED),
        Case(FIVE, **WIDE_MLA),
    ],
    (CUDA,),
)
def test_a_wider_paged_batch_passes_to_triton_only_with_qv(backend, case, monkeypatch):
    monkeypatch.delenv("JITATTN_BACKEND")
    jitattn.configure()
    call, few = wide(case, backend.device, 70_000)
    assert jitattn.explain(call.function, **call.arguments).backend == ("triton" if case.qv else "cuda")
    verify_each_copy(call, few, call.run())


@for_cases([Case(FIVE, "kvcache", kv_heads=1, appended=(1,), packed_q=False)], COMPILED)
def test_a_wide_append(backend, case):
    call, few = wide(case, backend.device, 70_000)
    verify_each_copy(call, few, call.run())
    for name in "kv":
        assert torch.equal(take(call.arguments[f"{name}_cache"], call.appended_slots), call.arguments[name][:, 0])


@for_cases([Case()], COMPILED)
def test_a_wide_merge_of_states(backend, case):
    generator = torch.Generator().manual_seed(0)
    v = torch.randn(2, 70_000, 2, case.head_dim, generator=generator).to(backend.device, torch.bfloat16)
    s = torch.randn(2, 70_000, 2, generator=generator).to(backend.device)
    weights = s.double().exp2()
    out = ((weights / weights.sum(0))[..., None] * v.double()).sum(0)
    merged = jitattn.merge_state(v[0], s[0], v[1], s[1])
    torch.testing.assert_close(merged, (out.to(v.dtype), weights.sum(0).log2().float()))
