"""Very long requests, and offsets past 2^31 elements. The largest test holds 9 GB."""

from dataclasses import replace

import pytest
import torch

from tests.support.backends import COMPILED, for_cases
from tests.support.call import prepare
from tests.support.case import Case, decodes
from tests.support.check import assert_same_bits, check, verify, verify_rows
from tests.support.graphs import capture, verify_replay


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
