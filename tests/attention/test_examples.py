"""Calls whose results are known without the reference, and calls that must be refused."""

import math
from dataclasses import replace

import pytest
import torch

import jitattn
from tests.support.backends import NATIVE, for_cases
from tests.support.call import prepare
from tests.support.case import FP8, Case
from tests.support.check import check
from tests.support.requests import draw_requests


def mean_positions(case, device, **changes):
    """With q = 0 and value row j full of j, each result is the mean of the positions that its query sees."""
    (request,) = draw_requests(case, device)
    positions = torch.arange(len(request.v), device=device)[:, None, None] + torch.zeros_like(request.v)
    call = prepare(case, device, [replace(request, q=torch.zeros_like(request.q), v=positions)])
    out, lse = call.rows_of(call.run(**changes))
    assert (out == out[:, :1, :1]).all()
    return out[:, 0, 0].tolist(), lse[:, 0].tolist()


@for_cases(Case(((8, 8),), function, window=(3, 0)) for function in ("dense", "varlen", "kvcache"))
def test_a_window_includes_both_ends(backend, case):
    assert mean_positions(case, backend.device)[0] == [0, 0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5]


@for_cases([Case(((2, 5),))])
def test_the_diagonal_ends_at_the_last_key_and_lse_is_a_natural_logarithm(backend, case):
    out, lse = mean_positions(case, backend.device)
    assert out == [1.5, 2]
    assert lse == pytest.approx([math.log(4), math.log(5)], abs=1e-3)


@for_cases([Case(((1, 2),))])
def test_a_sink_has_weight_and_no_value(backend, case):
    out, lse = mean_positions(case, backend.device, sinks=torch.full((case.heads,), math.log(2), device=backend.device))
    assert out == [0.25]
    assert lse == pytest.approx([math.log(4)], abs=1e-3)


@for_cases(Case(((queries, 64),), "kvcache", kv_dtype=FP8, page_size=16) for queries in (1, 40))
def test_descales_of_an_fp8_cache(backend, case):
    (request,) = draw_requests(case, backend.device)
    call = prepare(case, backend.device, [replace(request, v=torch.ones_like(request.v))])
    half, two = (torch.full((1, case.kv_heads), value, device=backend.device) for value in (0.5, 2.0))
    out, _ = call.rows_of(call.run(k_descale=half, v_descale=two))
    torch.testing.assert_close(out, torch.full_like(out, 2))


@for_cases(Case(((3, 5),), function) for function in ("dense", "varlen", "kvcache"))
def test_no_requests(backend, case):
    call = prepare(case, backend.device)
    emptied = {name: tensor[: int(name.startswith("cu_seqlens"))] for name, tensor in call.tensors.items()}
    out, lse, *_ = call.run(**emptied)
    assert out is emptied["out"]
    assert lse.shape == ((0, case.heads, 3) if case.function == "dense" else (case.heads, 0))


@for_cases([Case(((1, 9),))])
def test_heads_that_do_not_divide_are_refused(backend, case):
    call = prepare(replace(case, kv_heads=4, group=8, out=False), backend.device)
    with pytest.raises(ValueError, match=r"30.*4"):
        call.run(q=call.arguments["q"][:, :30])


@for_cases([Case(((13, 130),), kv_heads=1)])
def test_an_odd_head_size_is_served_or_refused_before_compiling(backend, case):
    compiled = jitattn.stats()["compiled"]
    try:
        check(replace(case, head_dim=100), backend.device)
    except (ValueError, NotImplementedError, jitattn.JitAttnError) as error:
        assert "100" in str(error)
        assert jitattn.stats()["compiled"] == compiled


@for_cases([Case(sinks="float32", spare_q=1, spare_k=1), Case(function="kvcache", page_size=16, appended=(1,))], NATIVE)
def test_a_tensor_on_another_device_is_refused(backend, case):
    call = prepare(case, backend.device)
    elsewhere = "cpu" if backend.device == "cuda" else "meta"
    for name in call.tensors.keys() - {"q"}:
        with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
            call.run(**{name: call.arguments[name].to(elsewhere)})
