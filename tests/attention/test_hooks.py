"""score_mod, mask_mod, block masks and attention without a softmax, on every backend of ours."""

from dataclasses import replace

import pytest
import torch

import jitattn
from tests.support.backends import COMPILED, OURS, for_cases
from tests.support.call import prepare
from tests.support.case import FP8, LONG, PAGED, SHORT, Case, decodes, short_and_long
from tests.support.check import assert_same_bits, check, verify
from tests.support.graphs import capture, verify_replay

# A position below 0 is outside a block mask.
SQUARE = {SHORT: ((19, 19), (1, 70), (0, 5), (3, 5)), LONG: ((300, 300), (1, 777), (0, 50), (150, 530), (3, 260))}
DECODES = decodes(70, 1, 0, 333, queries=3)


@for_cases(
    [
        *short_and_long(score_mod="relative"),
        *short_and_long(score_mod="relative", alibi="per_request", scale=-0.1, sinks="float32", views="sliced"),
        *short_and_long(score_mod="linear", causal=False, dtype="float16", head_dim=64, group=3),
        *short_and_long(score_mod="linear", softcap=5.0, window=(40, 0), **PAGED),
        *short_and_long(score_mod="full_bias", causal=False, group=1),
        *short_and_long(score_mod="sunk"),
        *short_and_long(score_mod="relative", kv_dtype=FP8, descales="per_head", **PAGED),
        Case(DECODES, score_mod="relative", appended=(3,), leftpad=(0, 5), **PAGED),
        Case(DECODES, score_mod="relative", alibi="per_head", options=(("num_splits", 3),), **PAGED),
        Case(DECODES, score_mod="sunk", **PAGED),
        Case(SHORT, score_mod="relative", qv=True, head_dim=64, head_dim_v=256, kv_heads=1, **PAGED),
        Case(((70, 70),) * 2, "dense", score_mod="relative", head_dim=256, group=1),
    ],
    OURS,
)
def test_score_mod(backend, case):
    check(case, backend.device)


@for_cases(
    [
        *short_and_long(mask_mod="documents"),
        *short_and_long(mask_mod="documents", alibi="per_head", scale=-0.1, sinks="bfloat16"),
        *short_and_long(mask_mod="prefix", causal=False, group=1),
        *short_and_long(mask_mod="stripes", score_mod="relative", chunk=100, **PAGED),
        Case(DECODES, mask_mod="stripes", score_mod="relative", chunk=100, **PAGED),
        Case(DECODES, mask_mod="documents", options=(("num_splits", 3),), function="kvcache", page_size=1),
    ],
    OURS,
)
def test_mask_mod(backend, case):
    check(case, backend.device)


@for_cases(
    [
        *short_and_long(score_mod="sigmoid", softmax=False, lse=False),
        *short_and_long(softmax=False, lse=False, mask_mod="stripes", softcap=2.0),
        Case(DECODES, score_mod="sigmoid", softmax=False, lse=False, options=(("num_splits", 3),), **PAGED),
        Case(decodes(3000, 20), score_mod="sigmoid", softmax=False, lse=False, **PAGED),
        Case(DECODES, score_mod="sigmoid", softmax=False, lse=False, kv_dtype=FP8, descales="per_head", **PAGED),
    ],
    OURS,
)
def test_no_softmax(backend, case):
    check(case, backend.device)


BLOCK_CASES = [
    *(
        Case(lengths, **fields)
        for lengths in SQUARE.values()
        for fields in (
            {"blocks": "shared", "block_size": (16, 16)},
            {"blocks": "shared", "block_size": (128, 128), "causal": False, "group": 1},
            {"blocks": "per_request", "block_size": (64, 32), "window": (200, 0), **PAGED},
            {"blocks": "per_head", "block_size": (32, 256), "kv_heads": 1, "group": 3},
            {"blocks": "shared", "block_size": (64, 64), "mask_mod": "stripes", "score_mod": "relative"},
            {"blocks": "of_mask_mod", "block_size": (32, 32), "mask_mod": "documents"},
            {"blocks": "of_mask_mod", "block_size": (16, 16), "mask_mod": "stripes", "kv_heads": 1},
        )
    ),
    # More keys than one read of the table covers.
    Case(((40, 9000),), blocks="shared", block_size=(128, 256), kv_heads=1, group=1),
    Case(((130, 9000),), blocks="shared", block_size=(128, 4096), function="kvcache", page_size=1, leftpad=(3,)),
    Case(decodes(500, 90), blocks="per_head", block_size=(64, 64), kv_heads=1, **PAGED),
    Case(decodes(500, 90), blocks="shared", block_size=(64, 64), options=(("num_splits", 2),), **PAGED),
]


@for_cases(BLOCK_CASES, OURS)
def test_block_mask(backend, case):
    check(case, backend.device)


@for_cases([Case(((128, 512),), "dense", blocks="shared", causal=False, kv_heads=1, group=1, head_dim=64)], OURS)
def test_an_empty_block_is_not_read(backend, case):
    """Its values are NaN, which a weight of 0 would not cancel."""
    call = prepare(case, backend.device)
    block_mask = jitattn.create_block_mask(lambda b, h, q, k: k >= 384, None, None, 128, 512, backend.device)
    q, k, v = (call.arguments[name] for name in "qkv")
    want = jitattn.flash_attn_func(q, k[:, 384:], v[:, 384:])
    if backend.name != "torch":  # whose steps are longer than these keys
        v[:, :384] = torch.nan
    torch.testing.assert_close(jitattn.flash_attn_func(q, k, v, block_mask=block_mask), want, rtol=0, atol=2**-8)


@for_cases([Case(((70, 200),), "dense", mask_mod="stripes", kv_heads=1, group=2)], OURS)
def test_beyond_its_table_a_block_mask_asks_its_mask_mod(backend, case):
    call = prepare(case, backend.device)
    mask_mod = call.arguments["mask_mod"]
    for queries, keys in ((150, 150), (20, 200)):
        block_mask = jitattn.create_block_mask(mask_mod, None, case.heads, queries, keys, backend.device, 16)
        verify(call, call.run(mask_mod=None, block_mask=block_mask))


@for_cases([Case(lengths, score_mod="linear", **PAGED) for lengths in (SHORT, DECODES)], OURS)
def test_captured_values_are_read_at_each_call(backend, case):
    call, shift = prepare(case, backend.device), torch.zeros(case.heads, device=backend.device)

    def lse(factor):
        result = call.run(score_mod=lambda score, b, h, q_idx, kv_idx: score + shift[h] * factor)
        return call.rows_of(result)[1]

    before, compiled = lse(2.0), jitattn.stats()["compiled"]
    shift += torch.arange(case.heads, device=backend.device)
    for factor in (2.0, -0.5):
        torch.testing.assert_close(lse(factor), before + shift * factor, rtol=1e-3, atol=1e-3)
    assert jitattn.stats()["compiled"] == compiled


@for_cases(
    [
        Case(((1, 1),) * 3, total_q=400, capacity=900, max_seqlen="inflated", **PAGED, **fields)
        for fields in ({"score_mod": "relative", "mask_mod": "documents"}, {"blocks": "per_request"})
    ],
    COMPILED,
)
def test_a_graph_with_hooks_replays_with_new_lengths(backend, case):
    call = prepare(case, backend.device)
    graph, result = capture(call)
    for lengths in (((300, 900), (1, 500), (0, 0)), ((2, 129), (130, 130), (1, 17))):
        verify_replay(graph, result, call, replace(case, lengths=lengths))


@pytest.mark.parametrize("hook", ["score_mod", "mask_mod"])
@for_cases([Case(((20, 20),), "dense", kv_heads=1), Case(decodes(20, queries=4), kv_heads=1, **PAGED)], OURS)
def test_a_read_past_the_end_spoils_only_the_rows_that_need_it(backend, case, hook):
    call, zeros = prepare(case, backend.device), torch.zeros(18, device=backend.device)
    hooks = {
        "score_mod": lambda score, b, h, q_idx, kv_idx: score + zeros[kv_idx],
        "mask_mod": lambda b, h, q_idx, kv_idx: zeros[kv_idx] == 0,
    }
    if (backend.name, backend.device) == ("torch", "cpu"):
        with pytest.raises(IndexError, match=f"{hook} reads outside a tensor at b=0, h=0, q_idx=18, kv_idx=18"):
            call.run(**{hook: hooks[hook]})
        return
    (out, _), (plain, _) = call.rows_of(call.run(**{hook: hooks[hook]})), call.rows_of(call.run())
    assert out[-2:].isnan().all()
    torch.testing.assert_close(out[:-2], plain[:-2], rtol=2**-6, atol=2**-6)


@for_cases([Case(SQUARE[LONG], mask_mod="stripes", score_mod="relative", options=(("num_splits", 1),), **PAGED)], OURS)
def test_with_hooks_a_request_does_not_depend_on_its_batch(backend, case):
    whole = prepare(case, backend.device)
    rows, first = whole.rows_of(whole.run()), 0
    for request in whole.requests[:2]:
        alone = prepare(replace(case, lengths=((len(request.q), len(request.k)),)), backend.device, [request])
        mine = [part[first : first + len(request.q)] for part in rows]
        assert_same_bits(alone, alone.rows_of(alone.run()), mine)
        first += len(request.q)
