"""In place of FlashMLA's package `flash_mla`. The LSE of a row with no key is +inf there."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from jitattn.api import flash
from jitattn.api.sparse import sparse_attention
from jitattn.compat.unserved import refuse

__version__ = "1.0.0"  # of the interface

_FORMATS = {"V32": 656, "V4": 584}  # `kv_format`, and the bytes of a key
_OF_SPARSE = ("attn_sink", "extra_k_cache", "extra_indices_in_kvcache", "topk_length", "extra_topk_length", "kv_format")


@dataclass
class FlashMLASchedMeta:
    """Kernels schedule themselves, so nothing reads it."""

    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def get_mla_decoding_metadata(
    seqlens_k: Tensor,
    num_q_tokens_per_head_k: int,
    h_k: int,
    h_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
    use_legacy: bool = False,
) -> tuple[Tensor, Tensor]:
    """Callers copy these into buffers of their own, so they have FlashMLA's ranks."""
    return seqlens_k.new_zeros((1, 8)), seqlens_k.new_zeros(len(seqlens_k) + 1)


def _as_their_lse(lse: Tensor) -> Tensor:
    return lse.nan_to_num_(torch.nan, torch.inf, torch.inf)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = None,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    enable_batch_invariant: bool = False,
    use_legacy: bool = False,
    kv_format: str | None = None,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The first `head_dim_v` channels of each key are also its value. lse is (batch, heads, tokens)."""
    if indices is not None:
        if causal or descale_q is not None or descale_k is not None:
            name = "causal" if causal else "a descale"
            refuse("flash_mla_with_kvcache", f"{name} beside indices", "The indices and the cache say all of that.")
        if kv_format is not None and _FORMATS.get(kv_format) != k_cache.shape[-1]:
            refuse("flash_mla_with_kvcache", f"kv_format={kv_format!r}", f"Use one of {_FORMATS}, by a key's bytes.")
        result, lse = sparse_attention(
            q, k_cache, indices, head_dim_v=head_dim_v, softmax_scale=softmax_scale, sinks=attn_sink,
            topk_length=topk_length, extra_kv=extra_k_cache, extra_indices=extra_indices_in_kvcache,
            extra_topk_length=extra_topk_length, out=out, num_splits=int(enable_batch_invariant),
            return_softmax_lse=True,
        )  # fmt: skip
        return result, _as_their_lse(lse).mT
    sparse = attn_sink, extra_k_cache, extra_indices_in_kvcache, topk_length, extra_topk_length, kv_format
    for name, value in zip(_OF_SPARSE, sparse, strict=True):
        if value is not None:
            refuse("flash_mla_with_kvcache", f"{name} without indices", "Pass indices, or drop it.")
    sizes = head_dim_v, q.shape[-1] - head_dim_v
    if k_cache.shape[-1] != q.shape[-1] or sizes[1] <= 0:
        raise ValueError(
            f"q has {q.shape[-1]} channels and k_cache {k_cache.shape[-1]}, but flash_mla_with_kvcache needs the same "
            f"number in both, and more than head_dim_v, {head_dim_v}."
        )
    (qv, q_rope), (values, keys) = q.split_with_sizes(sizes, -1), k_cache.split_with_sizes(sizes, -1)
    result, lse, *_ = flash.flash_attn_with_kvcache(
        q_rope, keys, values, qv=qv, cache_seqlens=cache_seqlens, page_table=block_table, softmax_scale=softmax_scale,
        causal=causal, q_descale=descale_q, k_descale=descale_k, v_descale=descale_k,
        num_splits=int(enable_batch_invariant), return_softmax_lse=True, out=out,
    )  # fmt: skip
    return result, _as_their_lse(lse)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    use_legacy: bool = False,
    return_log2_lse: bool | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Gives the output, each row's largest logit and its LSE. `return_log2_lse=False` leaves out the last two."""
    wanted = return_log2_lse is not False
    results = sparse_attention(
        q, kv, indices, head_dim_v=d_v, softmax_scale=sm_scale, sinks=attn_sink, topk_length=topk_length, out=out,
        num_splits=1, return_softmax_lse=wanted, return_max_logits=wanted,
    )  # fmt: skip
    if not wanted:
        return results, None, None
    result, lse, max_logits = results
    if return_log2_lse:
        lse, max_logits = lse / math.log(2), max_logits / math.log(2)
    return result, max_logits, _as_their_lse(lse)
