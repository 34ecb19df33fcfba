"""The calls of FlashMLA that the plugins take over, with the keywords of each server."""

from dataclasses import replace

import pytest
import torch

from jitattn import sparse_attention
from jitattn.integrations.deepseek_v4 import decode, prefill
from tests.attention.test_sparse import V4
from tests.support.sparse import SparseCase, draw

UNREAD = dict.fromkeys(("block_table", "cache_seqlens", "tile_scheduler_metadata"))
UNREAD |= {"head_dim_v": 512, "is_fp8_kvcache": True}
SCALE = 0.07


def drawn(case):
    given = draw(case, "cpu")[0]
    return given, sparse_attention(**given | {"softmax_scale": SCALE})[0]


def own_keywords(server, given, **of_sglang):
    return of_sglang if server == "sglang" else {"out": torch.empty_like(given["q"])}


@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_decode(server):
    given, wanted = drawn(replace(V4, lengths="request"))
    call = {name: given[name] for name in ("q", "indices", "topk_length", "extra_topk_length")}
    call |= {"k_cache": given["kv"], "extra_k_cache": given["extra_kv"], "attn_sink": given["sinks"]}
    call |= {"extra_indices_in_kvcache": given["extra_indices"], "softmax_scale": SCALE}
    call |= own_keywords(server, given, use_legacy=True)
    out, _ = decode(**call, **UNREAD)
    assert torch.equal(call.get("out", out), wanted)


@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_prefill(server):
    given, wanted = drawn(SparseCase(dim=512, sinks=True, lengths="token"))
    call = {name: given[name] for name in ("q", "kv", "indices", "topk_length")} | own_keywords(server, given, d_v=512)
    out, _, _ = prefill(**call, sm_scale=SCALE, attn_sink=given["sinks"])
    assert torch.equal(call.get("out", out), wanted)
