"""In place of FlashMLA's package `flash_mla`, for dense decoding."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from jitattn.api import flash
from jitattn.compat.unserved import refuse

__version__ = "1.0.0"  # of the interface

_SPARSE = (
    "indices",
    "attn_sink",
    "extra_k_cache",
    "extra_indices_in_kvcache",
    "topk_length",
    "extra_topk_length",
    "kv_format",
)
_USE_FLASH_MLA = "jitattn has no sparse attention: keep FlashMLA for these layers."


@dataclass
class FlashMLASchedMeta:
    """Kernels schedule themselves, so nothing reads it."""

    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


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
) -> tuple[Tensor, Tensor]:
    """The first `head_dim_v` channels of each key are also its value. lse is (batch, heads, tokens)."""
    sparse = indices, attn_sink, extra_k_cache, extra_indices_in_kvcache, topk_length, extra_topk_length, kv_format
    for name, value in zip(_SPARSE, sparse, strict=True):
        if value is not None:
            refuse("flash_mla_with_kvcache", name, _USE_FLASH_MLA)
    sizes = head_dim_v, q.shape[-1] - head_dim_v
    if k_cache.shape[-1] != q.shape[-1] or sizes[1] <= 0:
        raise ValueError(
            f"q has {q.shape[-1]} channels and k_cache {k_cache.shape[-1]}, but flash_mla_with_kvcache needs the same "
            f"number in both, and more than head_dim_v, {head_dim_v}."
        )
    (qv, q_rope), (values, keys) = q.split_with_sizes(sizes, -1), k_cache.split_with_sizes(sizes, -1)
    out, lse, *_ = flash.flash_attn_with_kvcache(
        q_rope, keys, values, qv=qv, cache_seqlens=cache_seqlens, page_table=block_table, softmax_scale=softmax_scale,
        causal=causal, q_descale=descale_q, k_descale=descale_k, v_descale=descale_k,
        num_splits=int(enable_batch_invariant), return_softmax_lse=True,
    )  # fmt: skip
    return out, lse.nan_to_num_(torch.nan, torch.inf, torch.inf)  # that of a row with no key is +inf there


def flash_mla_sparse_fwd(*args: Any, **kwargs: Any) -> Any:
    """Model code imports it beside the dense function."""
    refuse("flash_mla_sparse_fwd", "indices", _USE_FLASH_MLA)
