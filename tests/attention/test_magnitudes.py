"""Finite inputs of any size. The answers follow from a plain case, since a reference would lose them too."""

from dataclasses import replace

import pytest
import torch

from tests.support.backends import EMULATED_AMPERE, EMULATED_CUDA, OURS, for_cases
from tests.support.call import prepare
from tests.support.case import MLA, PAGED, SPLITS, Case, decodes
from tests.support.check import verify_rows
from tests.support.requests import default_scale, draw_requests, rounded

ALL = tuple(dict.fromkeys((*OURS, EMULATED_CUDA)))
PREFILL = Case(((70, 300), (2, 5)), kv_heads=1)
KINDS = [
    PREFILL,
    Case(((20, 2500),), kv_heads=1, options=SPLITS),
    Case(decodes(700, 30), kv_heads=1, **PAGED),
    Case(decodes(300, 30), **MLA),
    Case(((20, 700),), head_dim=512, group=8, kv_heads=1, options=SPLITS),
]


def with_equal_logits(request, q_size, k_size, dtype):
    q, k = torch.zeros_like(request.q), torch.zeros_like(request.k)
    q[..., 0], k[..., 0] = q_size, k_size
    return replace(request, q=rounded(q, dtype), k=rounded(k, dtype), qv=None if request.qv is None else 0 * request.qv)


def check_equal_logits(case, device):
    requests = draw_requests(case, device)
    uniform = prepare(case, device, [with_equal_logits(each, 0, 0, case.dtype) for each in requests])
    sizes = (900, 8000, 15000, 65504) if case.dtype == "float16" else (900, 8000, 15000, 5e5, 3e9, 7e17)
    for size in (*sizes, -sizes[1], -sizes[-1]):
        call = prepare(case, device, [with_equal_logits(each, size, abs(size), case.dtype) for each in requests])
        out, lse = call.rows_of(call.run())
        verify_rows(uniform, out, None)
        torch.testing.assert_close(lse, torch.full_like(lse, size * abs(size) * default_scale(case)), rtol=0.02, atol=0)


@for_cases([*KINDS, replace(PREFILL, dtype="float16")], ALL)
@pytest.mark.sampled(every=3)
def test_equal_logits_of_any_size_weigh_alike(backend, case):
    check_equal_logits(case, backend.device)


@for_cases([KINDS[1]], (EMULATED_AMPERE,))
@pytest.mark.exhaustive
def test_tritons_fused_products_of_any_size(backend, case):
    """Its interpreter fuses nothing."""
    check_equal_logits(case, backend.device)


@pytest.mark.parametrize("power", [-110, -83, 100])
@for_cases([*KINDS, replace(PREFILL, profile="rising", peak=60), replace(PREFILL, profile="middle", peak=14)], ALL)
@pytest.mark.sampled(every=7)
def test_values_of_any_size_scale_the_output(backend, case, power):
    plain = prepare(case, backend.device)
    requests = [
        replace(each, v=each.v * 2.0**power, qv=None if each.qv is None else each.qv * 2.0**-power)
        for each in plain.requests
    ]
    call = prepare(case, backend.device, requests)
    out, lse = call.rows_of(call.run())
    verify_rows(plain, out.float() * 2.0**-power, lse)


@for_cases([replace(kind, lengths=((1, 1),), q_gain=0) for kind in (PREFILL, KINDS[2])], ALL)
def test_one_key_of_score_0_has_an_lse_of_0(backend, case):
    call = prepare(case, backend.device)
    out, lse = call.rows_of(call.run())
    assert not lse.any()
    assert torch.equal(out.float(), call.requests[0].v.expand_as(out))
