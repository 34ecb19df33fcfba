"""The benchmark's own peers pass its check, over plain kernels behind each library's interface."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import jitattn
from jitattn.bench.contenders import arch_of
from jitattn.bench.measuring import measure
from tests.bench.test_measuring import CASES, DECODE
from tools.benchmark import peers

MLA = {"mla": True, "kv_heads": 1, "dim_v": 512, "page": 64}
MLA_CASES = [
    replace(DECODE, **MLA, **changes)
    for changes in ({"name": "mla"}, {"name": "drafts", "q_lens": (2, 2)}, {"name": "fp8", "fp8": True})
]
WIDE_CASES = [
    replace(DECODE, name=f"wide-{name}", q_lens=(tokens,) * 2, kv_lens=(9, 9), dim=512, dim_v=512)
    for name, tokens in (("decode", 1), ("prefill", 9))
]


def fa2(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, window_size_left=-1, window_size_right=-1):
    keywords = {"causal": causal, "window_size": (window_size_left, window_size_right)}
    if cu_q is None:
        return jitattn.flash_attn_func(q, k, v, **keywords), None
    return jitattn.flash_attn_varlen_func(q, k, v, cu_q, cu_k, max_q, max_k, **keywords), None


def fa4(q, k, v, *, window_size=(None, None), seqused_k=None, **keywords):
    keywords["window_size"] = tuple(-1 if side is None else side for side in window_size)
    if "page_table" in keywords:
        return jitattn.flash_attn_with_kvcache(q, k, v, cache_seqlens=seqused_k, **keywords), None
    return (jitattn.flash_attn_func if q.ndim == 4 else jitattn.flash_attn_varlen_func)(q, k, v, **keywords), None


def flashmla(q, cache, table, lengths, dim_v, schedule, num_splits, *, softmax_scale, causal, use_legacy, **fp8):
    assert use_legacy and q.is_contiguous() and cache.is_contiguous() and bool(fp8) == (q.itemsize == 1)
    keywords = {"page_table": table, "cache_seqlens": lengths, "softmax_scale": softmax_scale, "causal": causal}
    k, v = cache[..., dim_v:], cache[..., :dim_v]
    return jitattn.flash_attn_with_kvcache(q[..., dim_v:], k, v, qv=q[..., :dim_v], **keywords), None


def ffpa(q, k, v, *, causal):
    assert not causal or q.shape[1] == k.shape[1]
    return jitattn.flash_attn_func(q, k, v, causal=causal), None


@pytest.mark.parametrize(
    ("name", "served"),
    [
        ("fa2", {"decode-plain", "ragged-window", "prefill-full"}),
        ("fa4", {"decode-plain", "ragged-window", "prefill-softcap"}),
        ("fa4_unpaged", {"decode-plain", "ragged-window"}),
        ("flashmla", {"mla", "drafts", "fp8"}),
        ("ffpa", {"wide-decode", "wide-prefill"}),
    ],
)
def test_a_peer_passes_the_check(name, served, monkeypatch):
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", fa2)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", SimpleNamespace(flash_attn_varlen_func=fa4))
    library = SimpleNamespace(flash_mla_with_kvcache=flashmla)
    library.get_mla_metadata = library.get_mla_decoding_metadata = lambda *_, **__: (SimpleNamespace(), None)
    monkeypatch.setitem(sys.modules, "flash_mla", library)
    monkeypatch.setitem(sys.modules, "ffpa_attn.cute", SimpleNamespace(_ffpa_attn_forward_sm90=ffpa))
    cases = CASES + MLA_CASES + WIDE_CASES
    rows = {case.name: measure(case, {name: peers.CONTENDERS[name]}, "cpu", rounds=0) for case in cases}
    results = {case: row[name].failed for case, row in rows.items() if row}
    assert served <= results.keys() and results == dict.fromkeys(results)


def test_a_package_that_cannot_be_imported_is_a_reason(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_mla", None)
    assert "flash_mla cannot be imported" in peers.absence("flashmla", "sm_90a")
    assert peers.absence("fa2", "sm_80") is None


@pytest.mark.gpu
def test_on_a_gpu_torchs_flash_attention_is_right_and_can_be_captured():
    if reason := peers.absence("fa2", arch_of("cuda")):
        pytest.skip(reason)
    for case in (case for case in CASES if case.name.endswith(("plain", "window"))):
        result = measure(case, {"fa2": peers.fa2}, rounds=1, rest=0)["fa2"]
        assert result.us, (case.name, result.failed)
