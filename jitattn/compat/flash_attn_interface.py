"""In place of FlashAttention-3's module `flash_attn_interface`.

Two of jitattn's own functions have its order of arguments already, and only add to them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jitattn.api import flash
from jitattn.api.flash import flash_attn_with_kvcache, get_scheduler_metadata
from jitattn.api.merge import merge_states

__version__ = "3.0.0"  # of the interface

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_LN_2 = math.log(2)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are (batch, tokens, heads, dim). Returns `out`, or `(out, lse)` with `return_attn_probs`."""
    return flash.flash_attn_func(
        q, k, v, softmax_scale=softmax_scale, causal=causal, qv=qv, q_descale=q_descale, k_descale=k_descale,
        v_descale=v_descale, window_size=window_size, attention_chunk=attention_chunk, softcap=softcap,
        num_splits=num_splits, sm_margin=sm_margin, deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (batch, tokens, 3, heads, dim), or (batch, tokens, num_heads_q + 2 * kv_heads, dim)."""
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        q, k, v = qkv.unbind(2)
    elif qkv.ndim == 4 and num_heads_q and (others := qkv.shape[2] - num_heads_q) > 0 and others % 2 == 0:
        q, k, v = qkv.split_with_sizes((num_heads_q, others // 2, others // 2), 2)
    else:
        raise ValueError(
            f"qkv has shape {tuple(qkv.shape)} and num_heads_q is {num_heads_q}, but flash_attn_qkvpacked_func takes "
            "(batch, tokens, 3, heads, dim), or (batch, tokens, num_heads_q + 2 * kv_heads, dim)."
        )
    return flash.flash_attn_func(
        q, k, v, softmax_scale=softmax_scale, causal=causal, q_descale=q_descale, k_descale=k_descale,
        v_descale=v_descale, window_size=window_size, attention_chunk=attention_chunk, softcap=softcap,
        sm_margin=sm_margin, deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are (tokens, heads, dim). Returns `out`, or `(out, lse)` with `return_attn_probs`."""
    more: dict[str, Any] = {"deterministic": deterministic} if deterministic else {}
    result = flash.flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k,
        softmax_scale=softmax_scale, causal=causal, qv=qv, q_descale=q_descale, k_descale=k_descale,
        v_descale=v_descale, window_size=window_size, attention_chunk=attention_chunk, softcap=softcap,
        num_splits=num_splits, sm_margin=sm_margin, return_softmax_lse=return_attn_probs, **more,
    )  # fmt: skip
    return result[:2] if return_attn_probs else result


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges (splits, batch, tokens, heads, dim) by the natural LSEs (splits, batch, tokens, heads)."""
    states = (each.movedim(0, 2).flatten(0, 1) for each in (out_partial, lse_partial / _LN_2))
    merged, lse = (torch.unflatten(each, 0, out_partial.shape[1:3]) for each in merge_states(*states))
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse * _LN_2
