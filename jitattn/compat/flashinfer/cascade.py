"""In place of `flashinfer.cascade`."""

from torch import Tensor

from jitattn.api.merge import merge_state, merge_state_in_place, merge_states
from jitattn.api.wrappers.arguments import DTypeLike
from jitattn.api.wrappers.caches import PagedCache
from jitattn.api.wrappers.cascade import MultiLevelCascadeAttentionWrapper
from jitattn.api.wrappers.decode import BatchDecodeWithPagedKVCacheWrapper
from jitattn.api.wrappers.paged import BatchPrefillWithPagedKVCacheWrapper
from jitattn.api.wrappers.wrapper import Inert
from jitattn.compat.flashinfer.prefill import single_prefill_with_kv_cache_return_lse

__all__ = [
    "BatchDecodeWithSharedPrefixPagedKVCacheWrapper",
    "BatchPrefillWithSharedPrefixPagedKVCacheWrapper",
    "MultiLevelCascadeAttentionWrapper",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
]


class BatchDecodeWithSharedPrefixPagedKVCacheWrapper(Inert):
    """Two levels, of which the shared one is not paged."""

    def __init__(self, float_workspace_buffer: Tensor, kv_layout: str = "NHD") -> None:
        self._own, self._layout = BatchDecodeWithPagedKVCacheWrapper(float_workspace_buffer, kv_layout), kv_layout

    def begin_forward(
        self,
        unique_kv_indptr: Tensor,
        unique_kv_indices: Tensor,
        unique_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        data_type: DTypeLike = "float16",
    ) -> None:
        self._own.plan(
            unique_kv_indptr, unique_kv_indices, unique_kv_last_page_len, num_qo_heads, num_kv_heads, head_dim,
            page_size, q_data_type="float16" if "float8" in str(data_type) else data_type, kv_data_type=data_type,
        )  # fmt: skip

    def forward(self, q: Tensor, k_shared: Tensor, v_shared: Tensor, unique_kv_cache: PagedCache) -> Tensor:
        shared = single_prefill_with_kv_cache_return_lse(q, k_shared, v_shared, kv_layout=self._layout)
        return merge_state(*shared, *self._own.run_return_lse(q, unique_kv_cache))[0]


class BatchPrefillWithSharedPrefixPagedKVCacheWrapper(Inert):
    """The same for several queries a request, in float16."""

    def __init__(self, float_workspace_buffer: Tensor, kv_layout: str = "NHD") -> None:
        self._own, self._layout = BatchPrefillWithPagedKVCacheWrapper(float_workspace_buffer, kv_layout), kv_layout

    def begin_forward(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
    ) -> None:
        tables = qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        self._own.plan(*tables, num_qo_heads, num_kv_heads, head_dim, page_size)

    def forward(
        self,
        q: Tensor,
        k_shared: Tensor,
        v_shared: Tensor,
        unique_kv_cache: PagedCache,
        causal: bool = False,
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Tensor:
        own = self._own.forward_return_lse(q, unique_kv_cache, causal=causal, sm_scale=sm_scale)
        shared = single_prefill_with_kv_cache_return_lse(
            q, k_shared, v_shared, kv_layout=self._layout, sm_scale=sm_scale
        )
        return merge_state(*shared, *own)[0]
