"""DeepSeek V4. Its layers keep vLLM's caches, compressors and indexer, and call jitattn in place of FlashMLA."""
# mypy: disable-error-code="import-not-found"

import sys
from typing import Any

import torch
from torch import Tensor
from vllm import envs

from jitattn.aot.layer import Layer
from jitattn.api.sparse import sparse_attention
from jitattn.core.errors import JitAttnError
from jitattn.integrations.preload import entry_for, preload

_MODULE = "vllm.models.deepseek_v4.nvidia.flashmla"


def is_its_layer(layer: Any) -> bool:
    return type(layer).__module__ == _MODULE


def serve(layers: list[Any]) -> None:
    if envs.VLLM_BATCH_INVARIANT:
        raise JitAttnError(
            "jitattn does not serve DeepSeek V4 under VLLM_BATCH_INVARIANT, since vLLM gives a token's keys to a "
            "prefill and to a decode in different forms. Turn one of the two off."
        )
    module: Any = sys.modules[_MODULE]
    module.flash_mla_with_kvcache, module.flash_mla_sparse_fwd = _decode, _prefill
    kinds = {Layer(each.padded_heads, 1, each.head_dim, each.head_dim).but(sparse=True) for each in layers}
    preload([entry_for(each, torch.bfloat16, torch.float8_e4m3fn, ()) for each in kinds], layers[0].attn_sink.device)


def _decode(*, q: Tensor, k_cache: Tensor, indices: Tensor, attn_sink: Tensor, **call: Any) -> tuple[Any, None]:
    """Over the packed caches: the window's, and that of the compressed keys."""
    options = {name: call[name] for name in ("topk_length", "extra_topk_length", "softmax_scale", "out")}
    options |= {"extra_kv": call["extra_k_cache"], "extra_indices": call["extra_indices_in_kvcache"]}
    return sparse_attention(q, k_cache, indices, sinks=attn_sink, **options), None


def _prefill(*, q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float, attn_sink: Tensor, **options: Any) -> None:
    """Over a copy of both at 16 bits. The result goes to `out`."""
    sparse_attention(q, kv, indices, softmax_scale=sm_scale, sinks=attn_sink, **options)
