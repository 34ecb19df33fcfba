"""Prefill over a paged cache."""

from typing import Any, Unpack

from torch import Tensor

from jitattn.api.wrappers import arguments, custom_masks, lengths
from jitattn.api.wrappers.arguments import DTypeLike, Hooks, RunKeywords, refuse
from jitattn.api.wrappers.caches import PAGED_NAMES, PagedCache, paged_views
from jitattn.api.wrappers.graph_mode import Buffer, GraphBuffers, bounds_of
from jitattn.api.wrappers.results import Scale, by_position
from jitattn.api.wrappers.wrapper import KVWrapper, returning_lse
from jitattn.core.scalars import count


class BatchPrefillWithPagedKVCacheWrapper(KVWrapper):
    """FlashInfer's class of this name. The cache is (pages, 2, page_size, heads, dim), or a pair of K and V.

    In the HND layout, the heads come before the page's tokens.
    """

    _names = PAGED_NAMES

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
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        variant_owns_mask: bool = False,
        max_total_num_rows: int | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        refuse(jit_args=jit_args, variant_owns_mask=variant_owns_mask)
        buffers = GraphBuffers(
            qo_indptr=Buffer("qo_indptr_buf", qo_indptr_buf),
            kv_indptr=Buffer("paged_kv_indptr_buf", paged_kv_indptr_buf),
            last_page_len=Buffer("paged_kv_last_page_len_buf", paged_kv_last_page_len_buf),
            pages=Buffer("paged_kv_indices_buf", paged_kv_indices_buf),
            mask=Buffer("custom_mask_buf", custom_mask_buf),
        )
        rows = None if max_total_num_rows is None else count("max_total_num_rows", max_total_num_rows)
        super().__init__(float_workspace_buffer, kv_layout, buffers if use_cuda_graph else None, batch_invariant, rows)
        self._reads_block_tables = backend not in arguments.CSR_BACKENDS

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DTypeLike = "float16",
        kv_data_type: DTypeLike | None = None,
        o_data_type: DTypeLike | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
        **hooks: Unpack[Hooks],
    ) -> None:
        """Checks the batch and uploads its lengths. It waits for the GPU only if they are there."""
        refuse(
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            max_item_len_ptr=max_item_len_ptr,
            block_tables=block_tables if self._reads_block_tables else None,
            use_token_head_sf=use_token_head_sf,
            v_sf_swizzled=v_sf_swizzled,
        )
        page_size = arguments.positive("page_size", page_size)
        sizes = arguments.sizes_of(
            num_qo_heads=num_qo_heads, num_kv_heads=num_kv_heads, head_dim_qk=head_dim_qk, head_dim_vo=head_dim_vo,
            page_size=page_size, q_data_type=q_data_type, kv_data_type=kv_data_type, o_data_type=o_data_type,
        )  # fmt: skip
        scoring = arguments.scoring_of(
            causal=causal, pos_encoding_mode=pos_encoding_mode, window_left=window_left,
            logits_soft_cap=logits_soft_cap, sm_scale=sm_scale, rope_scale=rope_scale, rope_theta=rope_theta,
        )  # fmt: skip
        queries = lengths.spans("qo_indptr", qo_indptr)
        pages = lengths.spans("paged_kv_indptr", paged_kv_indptr, queries.size)
        batch = lengths.of_pages(queries, pages, page_size, "paged_kv_last_page_len", paged_kv_last_page_len, seq_lens)
        if seq_lens_q is not None:
            lengths.check_repeats("seq_lens_q", seq_lens_q, queries.name, batch.queries)
        mask = custom_masks.source_of(custom_mask, packed_custom_mask, batch, self.is_cuda_graph_enabled)
        bounds = bounds_of(max_token_per_sequence, max_sequence_kv, uniform_q_len, batch)
        splits_keys = arguments.splits_keys(fixed_split_size, disable_split_kv)
        self._plan(sizes, scoring, hooks, splits_keys, batch, ("paged_kv_indices", paged_kv_indices), mask, bounds)

    begin_forward = plan

    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        *args: Any,
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        kv_cache_sf: Any = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        use_fp16_softmax: bool | None = None,
        uses_spcompress: bool | None = None,
        **keywords: Unpack[RunKeywords],
    ) -> Any:
        """Returns `out`, or `(out, lse)` with `return_lse`. By default lse is (tokens, heads), in base 2."""
        if kv_cache_sf is not None or skip_softmax_threshold_scale_factor is not None or uses_spcompress:
            refuse(
                kv_cache_sf=kv_cache_sf,
                skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
                uses_spcompress=uses_spcompress,
            )
        attention = self._attention
        if attention is None or keywords or window_left is not None:
            attention = self._for_one_run(window_left, keywords)
        k, v = paged_views(paged_kv_cache, self._heads_first)
        if args:
            q_scale, k_scale, v_scale = by_position(attention, args, (q_scale, k_scale, v_scale))
        is_plain = q_scale is k_scale is v_scale is sinks is lse is None and not return_lse
        if is_plain and (result := attention.run_plainly(q, k, v, None, out)) is not None:
            return result
        scales = q_scale, k_scale, v_scale
        return self._attend(attention, q, k, v, None, sinks, scales, out, lse, return_lse, lse_base, lse_layout)

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        k_scale: Scale = None,
        v_scale: Scale = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Any:
        """The older form of `run`. These settings, the defaults too, replace the plan's."""
        self._rescore(
            causal=causal, pos_encoding_mode=pos_encoding_mode, window_left=window_left,
            logits_soft_cap=logits_soft_cap, sm_scale=sm_scale, rope_scale=rope_scale, rope_theta=rope_theta,
        )  # fmt: skip
        return self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse)

    forward_return_lse = returning_lse(forward)
