"""The reference agrees with examples worked by hand, and `check` notices each kind of fault."""

import math
from dataclasses import replace

import pytest
import torch

import jitattn
from tests.support.call import prepare
from tests.support.case import FP8, Case
from tests.support.check import check
from tests.support.reference import attend, rotated, visible
from tests.support.requests import Request, draw_requests

SCALAR = Case(kv_heads=1, group=1, head_dim=1, causal=False, scale=1.0)


def column(*values):
    return torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)


@pytest.mark.parametrize(
    ("queries", "keys", "mask", "seen"),
    [
        (2, 5, {"causal": True}, ["0123", "01234"]),
        (2, 5, {"causal": True, "window": (2, -1)}, ["123", "234"]),
        (2, 5, {"causal": True, "window": (2, 7)}, ["123", "234"]),
        (2, 5, {"window": (1, 1)}, ["234", "34"]),
        (2, 5, {"window": (1, -1)}, ["234", "34"]),
        (2, 5, {"chunk": 3}, ["34", "34"]),
        (2, 5, {"chunk": 3, "causal": True}, ["3", "34"]),
        (4, 2, {"causal": True}, ["", "", "0", "01"]),
        (4, 2, {"chunk": 3}, ["", "", "01", "01"]),
    ],
)
def test_visible_keys(queries, keys, mask, seen):
    rows = visible(replace(SCALAR, **mask), torch.arange(queries) + keys - queries, keys)
    assert ["".join(str(key) for key in range(keys) if row[key]) for row in rows] == seen


LN2, LN3 = math.log(2), math.log(3)


@pytest.mark.parametrize(
    ("fields", "tensors", "out", "total"),
    [
        ({}, {}, 2, 2),
        ({}, {"sinks": torch.tensor([LN2])}, 1, 4),
        ({}, {"k": column(), "v": column()}, 0, 0),
        ({}, {"k": column(), "v": column(), "sinks": torch.tensor([LN3])}, 0, 3),
        ({"scale": LN3}, {"q": column(1)}, 2.5, 4),
        ({"softcap": LN3}, {"q": column(1000)}, 2.5, 4),
        ({"softcap": LN3}, {"q": column(1000), "slopes": torch.tensor([LN2])}, 9.5 / 3.5, 3.5),
        ({"qv": True, "scale": None}, {"qv": column(LN2 * 2**0.5)}, 2.6, 10),
        ({"qv": True, "only_qv": True, "scale": None}, {"q": column(5), "qv": column(LN2)}, 2.6, 10),
        ({"dtype": FP8}, {"q": column(1), "descales": torch.tensor([[2], [LN3 / 2], [4]])}, 10, 4),
        ({"kv_dtype": FP8}, {"q": column(1), "descales": torch.tensor([[2], [LN3], [4]])}, 10, 4),
    ],
)
def test_one_query_and_two_keys(fields, tensors, out, total):
    request = Request(**{"q": column(0), "k": column(0, 1), "v": column(1, 3)} | tensors)
    got, lse = attend(replace(SCALAR, **fields), request)
    assert (got.item(), lse.exp().item()) == pytest.approx((out, total), rel=1e-5)


def test_the_reference_agrees_with_sdpa():
    case = Case(((40, 40),), dtype="float32", head_dim_v=24)
    (request,) = draw_requests(case, "cpu")
    q, k, v = (tensor.transpose(0, 1) for tensor in (request.q, request.k, request.v))
    want = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(attend(case, request)[0], want.transpose(0, 1))


@pytest.mark.parametrize(("causal", "query_positions"), [(True, [6, 7]), (False, [6, 6])])
@pytest.mark.parametrize(("interleaved", "partner"), [(True, 1), (False, 8)])
def test_an_append_with_left_padding_and_rotary(causal, query_positions, interleaved, partner):
    case = Case(((2, 6),), "kvcache", causal=causal, page_size=4, appended=(2,), leftpad=(2,), rotary_dim=16)
    call = prepare(case, "cpu")
    assert call.arguments["cache_seqlens"].tolist() == [6]
    assert [axis.tolist() for axis in call.appended_slots] == [[call.arguments["page_table"][0, 1]] * 2, [2, 3]]

    # With ones for rows, cosines of 0 and sines of the position, a pair becomes (-position, position).
    (request,) = call.requests
    tables = torch.stack([torch.zeros(8, 8), torch.arange(8.0)[:, None].expand(8, 8)])
    ones = replace(request, q=torch.ones_like(request.q), k=torch.ones_like(request.k), rotary=tables)
    result = rotated(replace(case, rotary_interleaved=interleaved), ones)
    assert result.q[:, 0, [0, partner, 16]].tolist() == [[-position, position, 1] for position in query_positions]
    assert result.k[:, 0, partner].tolist() == [1, 1, 1, 1, 6, 7]


FAULTS = {
    r"worst: request 1, row 0, head and channel \(5, 7\)": lambda out, lse, cache: out[19, 5, 7].add_(0.1),
    r"1 are NaN(.|\n)*request 3 .*rows 4, heads 0, channels 1": lambda out, lse, cache: out[24, 0, 1].fill_(math.nan),
    "out: mean error": lambda out, lse, cache: out.mul_(1.006),
    "out of a row with no key": lambda out, lse, cache: out[25].fill_(1e-6),
    "lse: 1 of": lambda out, lse, cache: lse[0, 0].add_(0.01),
    "lse: 8 of": lambda out, lse, cache: lse[:, 25].fill_(-1e30),
    "out .* must leave alone": lambda out, lse, cache: out[-1].fill_(math.nan),
    "k_cache .* must leave alone": lambda out, lse, cache: cache[0, 0, 0].fill_(0),
    "appended k": lambda out, lse, cache: cache.mul_(1.01),
}


@pytest.mark.parametrize("message", FAULTS)
def test_check_notices_a_fault(message, monkeypatch):
    sound = jitattn.flash_attn_with_kvcache

    def faulty(**arguments):
        result = sound(**arguments)
        FAULTS[message](*result[:2], arguments["k_cache"])
        return result

    monkeypatch.setattr(jitattn, "flash_attn_with_kvcache", faulty)
    with pytest.raises(AssertionError, match=message):
        check(Case(function="kvcache", page_size=16, appended=(1,), total_q=30), "cpu")
