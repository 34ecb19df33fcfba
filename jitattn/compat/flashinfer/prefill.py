"""In place of `flashinfer.prefill`."""

import functools
from typing import Any

import torch
from torch import Tensor

from jitattn.api.wrappers import single
from jitattn.api.wrappers.arguments import scoring_of
from jitattn.api.wrappers.paged import BatchPrefillWithPagedKVCacheWrapper
from jitattn.api.wrappers.ragged import BatchPrefillWithRaggedKVCacheWrapper
from jitattn.compat.unserved import refuse

__all__ = [
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
]


def single_prefill_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Tensor | None = None,
    scale_k: Tensor | None = None,
    scale_v: Tensor | None = None,
    o_dtype: torch.dtype | None = None,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
    causal: bool = False,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    kv_cache_sf: object = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> Any:
    """q is (tokens, heads, dim). The LSE is (tokens, heads), in base 2."""
    if kv_cache_sf is not None:
        refuse("single_prefill_with_kv_cache", "kv_cache_sf", "Scale an fp8 cache with k_scale and v_scale.")
    is_unscaled = scale_q is scale_k is scale_v is None and k_scale is v_scale is None and o_dtype is None
    if is_unscaled and custom_mask is packed_custom_mask is None and pos_encoding_mode == "NONE":
        return single.attend_plainly(
            q, k, v, rank=3, kv_layout=kv_layout, causal=causal, window_left=window_left,
            logits_soft_cap=logits_soft_cap, sm_scale=sm_scale, return_lse=return_lse,
        )  # fmt: skip
    if o_dtype is not None and o_dtype not in ((torch.float16, torch.bfloat16) if q.itemsize == 1 else (q.dtype,)):
        refuse("single_prefill_with_kv_cache", f"o_dtype={o_dtype} for q of {q.dtype}", "Convert the result.")
    scoring = scoring_of(
        causal=causal, pos_encoding_mode=pos_encoding_mode, window_left=window_left, logits_soft_cap=logits_soft_cap,
        sm_scale=sm_scale, rope_scale=rope_scale, rope_theta=rope_theta,
    )  # fmt: skip
    return single.attend(
        q, k, v, rank=3, kv_layout=kv_layout, scoring=scoring, return_lse=return_lse, scales=(None, k_scale, v_scale),
        head_scales=(scale_q, scale_k, scale_v), out_dtype=o_dtype, custom_mask=custom_mask,
        packed_custom_mask=packed_custom_mask,
    )  # fmt: skip


single_prefill_with_kv_cache_return_lse = functools.partial(single_prefill_with_kv_cache, return_lse=True)
