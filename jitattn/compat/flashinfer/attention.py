"""In place of `flashinfer.attention`: the wrappers with sinks, and the one for mixed batches."""

from typing import Any

import torch
from torch import Tensor

from jitattn.api.wrappers import arguments, lengths
from jitattn.api.wrappers.caches import PAGED_NAMES, PagedCache, paged_views
from jitattn.api.wrappers.decode import BatchDecodeWithPagedKVCacheWrapper
from jitattn.api.wrappers.graph_mode import Bounds
from jitattn.api.wrappers.paged import BatchPrefillWithPagedKVCacheWrapper
from jitattn.api.wrappers.results import Scale
from jitattn.api.wrappers.wrapper import Inert, KVWrapper, Wrapper
from jitattn.compat.unserved import refuse


def _with_sinks(wrapper: KVWrapper, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """A run's extra arguments are the sinks, and then the scale in place of the plan's."""
    if len(args) > 2:
        refuse(f"{type(wrapper).__name__}.run", f"{len(args)} extra arguments", "Pass the sinks and sm_scale alone.")
    wrapper._rescale(args[1] if len(args) == 2 else None)
    return {"sinks": args[0]} | keywords if args else keywords


class BatchAttentionWithAttentionSinkWrapper(BatchPrefillWithPagedKVCacheWrapper):
    """FlashInfer compiles for the arguments from `backend` on. Here only the plan's count."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        q_data_type: torch.dtype = torch.bfloat16,
        kv_data_type: torch.dtype = torch.bfloat16,
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
        window_left: int = -1,
    ) -> None:
        if pos_encoding_mode != "NONE":
            refuse(type(self).__name__, f"pos_encoding_mode={pos_encoding_mode!r}", "Pass it to plan instead.")
        super().__init__(
            float_workspace_buffer, kv_layout, use_cuda_graph, qo_indptr_buf=qo_indptr_buf,
            paged_kv_indptr_buf=paged_kv_indptr_buf, paged_kv_indices_buf=paged_kv_indices_buf,
            paged_kv_last_page_len_buf=paged_kv_last_page_len_buf, custom_mask_buf=custom_mask_buf,
        )  # fmt: skip

    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        *args: Any,
        q_scale: Scale = None,
        k_scale: Scale = None,
        **kwargs: Any,
    ) -> Any:
        return super().run(q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, **_with_sinks(self, args, kwargs))


class BatchDecodeWithAttentionSinkWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """As `BatchAttentionWithAttentionSinkWrapper`, with the plan of a decode."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        backend: str = "auto",
        q_data_type: torch.dtype = torch.bfloat16,
        kv_data_type: torch.dtype = torch.bfloat16,
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
        window_left: int = -1,
        **kwargs: Any,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout, use_tensor_cores=True, **kwargs)

    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        *args: Any,
        q_scale: Scale = None,
        k_scale: Scale = None,
        **kwargs: Any,
    ) -> Any:
        return super().run(q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, **_with_sinks(self, args, kwargs))


class BatchAttention(Wrapper, Inert):
    """Paged attention whose plan states the numbers of keys, and whose run always gives the LSE too."""

    _names = PAGED_NAMES

    def __init__(self, kv_layout: str = "NHD", device: str | torch.device = "cuda") -> None:
        super().__init__(torch.empty(0, device=device), kv_layout, None)

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int,
        page_size: int,
        causal: bool = False,
        sm_scale: float | None = None,
        logits_soft_cap: float | None = None,
        q_data_type: torch.dtype = torch.bfloat16,
        kv_data_type: torch.dtype = torch.bfloat16,
        use_profiler: bool = False,
    ) -> None:
        arguments.refuse(use_profiler=use_profiler)
        sizes = arguments.sizes_of(
            num_qo_heads=num_qo_heads, num_kv_heads=num_kv_heads, head_dim_qk=head_dim_qk, head_dim_vo=head_dim_vo,
            page_size=arguments.positive("page_size", page_size), q_data_type=q_data_type, kv_data_type=kv_data_type,
        )  # fmt: skip
        scoring = arguments.scoring_of(causal=causal, sm_scale=sm_scale, logits_soft_cap=logits_soft_cap)
        queries = lengths.spans("qo_indptr", qo_indptr)
        pages = lengths.spans("kv_indptr", kv_indptr, queries.size)
        batch = lengths.with_stated_keys(queries, pages, sizes.page_size, "kv_len_arr", kv_len_arr)
        self._plan(sizes, scoring, {}, True, batch, ("kv_indices", kv_indices), None, Bounds())

    def run(
        self,
        q: Tensor,
        kv_cache: PagedCache,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        logits_soft_cap: float = 0.0,
        profiler_buffer: Tensor | None = None,
        kv_cache_sf: object = None,
    ) -> Any:
        arguments.refuse(profiler_buffer=profiler_buffer, kv_cache_sf=kv_cache_sf)
        attention, (k, v) = self._in_force(), paged_views(kv_cache, self._heads_first)
        if logits_soft_cap != (planned := attention.scoring.logits_soft_cap):
            refuse("BatchAttention.run", f"logits_soft_cap={logits_soft_cap}", f"Pass the plan's, {planned}.")
        return self._attend(attention, q, k, v, None, None, (None, k_scale, v_scale), out, lse, True, "log2", "NH")
