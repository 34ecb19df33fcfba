"""FlashAttention-2's functions. With `return_attn_probs` they give `(out, lse, an empty tensor)`."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from jitattn.api import flash
from jitattn.api.sdpa import FEW_QUERIES
from jitattn.compat.unserved import refuse


def _training(dropout_p: float, deterministic: bool, return_attn_probs: bool) -> dict[str, Any]:
    """As keywords, which a call of inference does without."""
    if dropout_p and return_attn_probs:
        refuse("flash_attn", f"return_attn_probs with dropout_p={dropout_p}", "jitattn never stores dropout's mask.")
    return {"dropout_p": dropout_p, "deterministic": deterministic}


def _get_block_size_n(*_: object) -> NoReturn:
    """Callers import it to decode the dropout mask."""
    refuse("_get_block_size_n", "a question about dropout's mask", "jitattn never stores it.")


def _as_their_lse(lse: Tensor) -> Tensor:
    """That of a row with no key is +inf."""
    return lse.nan_to_num(torch.nan, torch.inf, torch.inf)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are (batch, tokens, heads, dim), and lse is (batch, heads, tokens)."""
    more = _training(dropout_p, deterministic, return_attn_probs) if dropout_p or deterministic else {}
    queries = q.shape[1]
    result = flash.flash_attn_func(
        q, k, v, softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        alibi_slopes=alibi_slopes, num_splits=1 if queries > FEW_QUERIES else 0, return_attn_probs=return_attn_probs,
        **more,
    )  # fmt: skip
    if not return_attn_probs:
        return result
    out, lse = result
    return out, lse if queries <= k.shape[1] else _as_their_lse(lse), out.new_empty(0)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """q, k and v are (tokens, heads, dim), or k and v are pages with `block_table`. lse is (heads, tokens)."""
    more = _training(dropout_p, deterministic, return_attn_probs) if dropout_p or deterministic else {}
    is_decode = type(max_seqlen_q) is int and max_seqlen_q == 1
    result = flash.flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, page_table=block_table,
        softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap, alibi_slopes=alibi_slopes,
        num_splits=0 if is_decode else 1, return_softmax_lse=return_attn_probs, **more,
    )  # fmt: skip
    if not return_attn_probs:
        return result
    out, lse, *_ = result
    return out, lse if cu_seqlens_q is cu_seqlens_k else _as_their_lse(lse), out.new_empty(0)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (batch, tokens, 3, heads, dim)."""
    q, k, v = qkv.unbind(2)
    return flash_attn_func(
        q, k, v, dropout_p,
        softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is (batch, tokens, 2, heads, dim)."""
    k, v = kv.unbind(2)
    return flash_attn_func(
        q, k, v, dropout_p,
        softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (tokens, 3, heads, dim)."""
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p,
        softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is (tokens, 2, heads, dim)."""
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
        softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends `k` and `v` to the cache, if they are given, and attends to it. Returns `out`, or `(out, lse)`."""
    result = flash.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, rotary_cos=rotary_cos, rotary_sin=rotary_sin, cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad, page_table=block_table,
        softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        rotary_interleaved=rotary_interleaved, alibi_slopes=alibi_slopes, num_splits=num_splits,
        return_softmax_lse=return_softmax_lse,
    )  # fmt: skip
    return (result[0], _as_their_lse(result[1])) if return_softmax_lse else result
