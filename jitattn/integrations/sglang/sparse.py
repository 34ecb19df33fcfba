"""The sparse MLA layers of DeepSeek V3.2 and GLM-5. SGLang runs the indexer, and turns its choices into slots."""
# mypy: disable-error-code="import-not-found, misc"

from typing import Any

import torch
from sglang.srt.layers.attention import dsa_backend
from sglang.srt.layers.radix_attention import RadixAttention
from torch import Tensor

from jitattn.aot.layer import Entry, Layer, looks_absorbed
from jitattn.api.flash import flash_attn_varlen_func
from jitattn.api.sparse import sparse_attention
from jitattn.integrations.preload import entry_for, preload


class SparseBackend(dsa_backend.DeepseekSparseAttnBackend):
    def __init__(self, runner: Any, *arguments: Any, **keywords: Any) -> None:
        super().__init__(runner, *arguments, **keywords)
        self.dsa_prefill_impl = self.dsa_decode_impl = "flashmla_sparse"  # the branch that needs no schedule
        layers = (module for module in runner.model.modules() if isinstance(module, RadixAttention))
        preload((_entry(each, runner) for each in layers), torch.device(runner.device))

    def get_topk_transform_method(self, forward_mode: Any = None) -> Any:
        """The kernel reads an fp8 cache in place. For FlashMLA, SGLang would index a copy at 16 bits."""
        return dsa_backend.TopkTransformMethod.PAGED

    def _forward_flashmla_sparse(
        self,
        q_all: Tensor,
        kv_cache: Tensor,
        v_head_dim: int,
        page_table_1: Tensor,
        sm_scale: float,
        topk_length: Tensor,
        attn_sink: Tensor | None,
        allow_small_heads: bool = False,
    ) -> Any:
        # SGLang may pad the queries and not their lengths. Unused indices are -1, so the lengths only save time.
        lengths = topk_length if len(topk_length) == len(q_all) else None
        options: dict[str, Any] = {"head_dim_v": v_head_dim, "softmax_scale": sm_scale, "sinks": attn_sink}
        return sparse_attention(q_all, kv_cache, page_table_1, topk_length=lengths, **options)

    def _forward_standard_mha(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Any, forward_batch: Any, metadata: Any
    ) -> Any:
        """For prefills whose keys are all chosen."""
        heads, size = layer.tp_q_head_num, layer.head_dim
        q, k, v = q.view(-1, heads, size), k.view(-1, heads, size), v.view(-1, heads, layer.v_head_dim)
        lengths = metadata.cu_seqlens_q, metadata.cu_seqlens_k, metadata.max_seq_len_q, metadata.max_seq_len_k
        return flash_attn_varlen_func(q, k, v, *lengths, softmax_scale=layer.scaling, causal=True, num_splits=0)


def serve() -> None:
    """The target's backend, a draft's and those of its steps are all made by this name."""
    dsa_backend.DeepseekSparseAttnBackend = SparseBackend


def _entry(module: Any, runner: Any) -> Entry:
    layer = Layer(module.tp_q_head_num, module.tp_k_head_num, module.head_dim, module.v_head_dim)
    if looks_absorbed(layer.head_dim, layer.head_dim_v):
        return entry_for(layer.but(qv=True, sparse=True), runner.dtype, runner.kv_cache_dtype, ())
    return entry_for(layer, runner.dtype, runner.dtype, ())
