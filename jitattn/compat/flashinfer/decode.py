"""In place of `flashinfer.decode`."""

from typing import Any

import torch
from torch import Tensor

from jitattn.api.wrappers import single
from jitattn.api.wrappers.arguments import DTypeLike, scoring_of
from jitattn.api.wrappers.decode import BatchDecodeWithPagedKVCacheWrapper

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "fast_decode_plan",
    "single_decode_with_kv_cache",
]


def single_decode_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    return_lse: bool = False,
) -> Any:
    """q is (heads, dim). The LSE is (heads,), in base 2."""
    if q_scale is k_scale is v_scale is None and pos_encoding_mode == "NONE":
        return single.attend_plainly(
            q, k, v, rank=2, kv_layout=kv_layout, causal=True, window_left=window_left,
            logits_soft_cap=logits_soft_cap, sm_scale=sm_scale, return_lse=return_lse,
        )  # fmt: skip
    scoring = scoring_of(
        causal=True, pos_encoding_mode=pos_encoding_mode, window_left=window_left, logits_soft_cap=logits_soft_cap,
        sm_scale=sm_scale, rope_scale=rope_scale, rope_theta=rope_theta,
    )  # fmt: skip
    scales = q_scale, k_scale, v_scale
    return single.attend(q, k, v, rank=2, kv_layout=kv_layout, scoring=scoring, return_lse=return_lse, scales=scales)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        super().__init__(
            workspace_buffer, kv_layout, use_cuda_graph=True, use_tensor_cores=use_tensor_cores,
            paged_kv_indptr_buffer=indptr_buffer, paged_kv_indices_buffer=indices_buffer,
            paged_kv_last_page_len_buffer=last_page_len_buffer,
        )  # fmt: skip


def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper,
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    pos_encoding_mode: str = "NONE",
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    q_data_type: DTypeLike | None = None,
    kv_data_type: DTypeLike | None = None,
    data_type: DTypeLike | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    non_blocking: bool = True,
    fixed_split_size: int | None = None,
    disable_split_kv: bool = False,
    q_len_per_req: int = 1,
    global_override_indptr_cpu: Tensor | None = None,
) -> None:
    """`plan`, with the offsets from the host. Pages of one token are full, so their lengths are not fetched either."""
    types: dict[str, Any] = {"q_data_type": q_data_type or data_type or "float16", "kv_data_type": kv_data_type}
    if earlier := self._planned:  # FlashInfer keeps the kernel of the last whole plan, and so its dtypes
        q_dtype = types["q_data_type"] = q_data_type or data_type or earlier.sizes.q_dtype
        if q_dtype == earlier.sizes.q_dtype:
            types.update(kv_data_type=kv_data_type or data_type or earlier.sizes.kv_dtype)
            types.update(o_data_type=earlier.sizes.out_dtype)
    BatchDecodeWithPagedKVCacheWrapper.plan(  # callers put this function in the place of `self.plan`
        self, indptr if global_override_indptr_cpu is None else global_override_indptr_cpu, indices,
        torch.ones_like(last_page_len, device="cpu") if page_size == 1 else last_page_len,
        num_qo_heads=num_qo_heads, num_kv_heads=num_kv_heads, head_dim=head_dim, page_size=page_size,
        pos_encoding_mode=pos_encoding_mode, window_left=window_left, logits_soft_cap=logits_soft_cap,
        data_type=data_type, sm_scale=sm_scale, rope_scale=rope_scale, rope_theta=rope_theta,
        fixed_split_size=fixed_split_size, disable_split_kv=disable_split_kv, q_len_per_req=q_len_per_req, **types,
    )  # fmt: skip
