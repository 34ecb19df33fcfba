"""`--mm-encoder-attn-backend JITATTN`. Models know towers' backends by name, so they are told FlashAttention's."""
# mypy: disable-error-code="import-not-found"

import functools
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention
from vllm.model_executor.models.vision import get_multimodal_config

from jitattn.api.flash import flash_attn_func, flash_attn_varlen_func
from jitattn.integrations import towers


@functools.cache
def serve() -> None:
    """The first layer is half built by now, so this wraps the last step of building one."""
    finish = MMEncoderAttention._init_fp8_state

    def finish_as_ours(layer: Any) -> None:
        finish(layer)
        if getattr(getattr(get_multimodal_config(), "mm_encoder_attn_backend", None), "name", None) == "JITATTN":
            towers.prepare(layer.num_heads, layer.num_kv_heads, layer.head_size)
            layer._forward_method = _forward.__get__(layer)

    MMEncoderAttention._init_fp8_state = finish_as_ours


def _forward(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor | None = None,
    max_seqlen: Tensor | None = None,
    sequence_lengths: Tensor | None = None,
) -> Any:
    """The three are (batch, tokens, heads, dim), or have the last two as one."""
    q, k, v = layer.view_qkv_to_4d(query, key, value, *query.shape[:2], key.shape[1])
    if cu_seqlens is None:
        return flash_attn_func(q, k, v, softmax_scale=layer.scale).reshape(query.shape)
    q, k, v = (each.flatten(0, 1) for each in (q, k, v))
    out = q.new_zeros(q.shape)  # in a graph, tokens past the last offset are padding
    flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, softmax_scale=layer.scale, out=out)
    return out.view(query.shape)
