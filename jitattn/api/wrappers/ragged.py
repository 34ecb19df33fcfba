"""Prefill over keys and values that are packed like the queries."""

from typing import Any, Unpack

from torch import Tensor

from jitattn.api.wrappers import arguments, custom_masks, lengths
from jitattn.api.wrappers.arguments import DTypeLike, Hooks, RunKeywords, refuse
from jitattn.api.wrappers.caches import ragged_views
from jitattn.api.wrappers.graph_mode import Buffer, GraphBuffers, bounds_of
from jitattn.api.wrappers.results import Scale, by_position
from jitattn.api.wrappers.wrapper import KVWrapper, returning_lse


class BatchPrefillWithRaggedKVCacheWrapper(KVWrapper):
    """FlashInfer's class of this name. k and v are (tokens, heads, dim), or (heads, tokens, dim) in the HND layout."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        variant_owns_mask: bool = False,
        *,
        batch_invariant: bool = False,
    ) -> None:
        refuse(jit_args=jit_args, variant_owns_mask=variant_owns_mask)
        buffers = GraphBuffers(
            qo_indptr=Buffer("qo_indptr_buf", qo_indptr_buf),
            kv_indptr=Buffer("kv_indptr_buf", kv_indptr_buf),
            mask=Buffer("custom_mask_buf", custom_mask_buf),
        )
        super().__init__(float_workspace_buffer, kv_layout, buffers if use_cuda_graph else None, batch_invariant)

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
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
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        v_indptr: Tensor | None = None,
        o_indptr: Tensor | None = None,
        qo_indptr_cpu: Tensor | None = None,
        kv_indptr_cpu: Tensor | None = None,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        has_sinks: bool | None = None,
        **hooks: Unpack[Hooks],
    ) -> None:
        """Checks the batch and uploads its lengths. It waits for the GPU only if they are there."""
        refuse(
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            max_item_len_ptr=max_item_len_ptr,
            v_indptr=v_indptr,
            o_indptr=o_indptr,
            use_token_head_sf=use_token_head_sf,
        )
        sizes = arguments.sizes_of(
            num_qo_heads=num_qo_heads, num_kv_heads=num_kv_heads, head_dim_qk=head_dim_qk, head_dim_vo=head_dim_vo,
            page_size=0, q_data_type=q_data_type, kv_data_type=kv_data_type, o_data_type=o_data_type,
        )  # fmt: skip
        scoring = arguments.scoring_of(
            causal=causal, pos_encoding_mode=pos_encoding_mode, window_left=window_left,
            logits_soft_cap=logits_soft_cap, sm_scale=sm_scale, rope_scale=rope_scale, rope_theta=rope_theta,
        )  # fmt: skip
        queries = lengths.spans("qo_indptr", qo_indptr if qo_indptr_cpu is None else qo_indptr_cpu)
        keys = lengths.spans("kv_indptr", kv_indptr if kv_indptr_cpu is None else kv_indptr_cpu, queries.size)
        batch = lengths.of_rows(queries, keys)
        if seq_lens_q is not None:
            lengths.check_repeats("seq_lens_q", seq_lens_q, queries.name, batch.queries)
        if seq_lens is not None:
            lengths.check_repeats("seq_lens", seq_lens, keys.name, batch.keys)
        mask = custom_masks.source_of(custom_mask, packed_custom_mask, batch, self.is_cuda_graph_enabled)
        bounds = bounds_of(max_token_per_sequence, max_sequence_kv, uniform_q_len, batch)
        splits_keys = arguments.splits_keys(fixed_split_size, disable_split_kv)
        self._plan(sizes, scoring, hooks, splits_keys, batch, None, mask, bounds)

    begin_forward = plan

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *args: Any,
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        o_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        kv_cache_sf: Any = None,
        sinks: Tensor | None = None,
        **keywords: Unpack[RunKeywords],
    ) -> Any:
        """Returns `out`, or `(out, lse)` with `return_lse`. By default lse is (tokens, heads), in base 2."""
        attention = self._attention
        if attention is None or keywords or o_scale is not None or kv_cache_sf is not None:
            arguments.refuse_output_scale(o_scale)
            refuse(kv_cache_sf=kv_cache_sf)
            attention = self._for_one_run(None, keywords)
        if self._heads_first:
            k, v = ragged_views(k, v)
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
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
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
        return self.run(q, k, v, return_lse=return_lse)

    forward_return_lse = returning_lse(forward)
