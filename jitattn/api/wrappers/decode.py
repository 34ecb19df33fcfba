"""Decoding over a paged cache: prefill with the same few queries in every request."""

from typing import Any, Unpack

from torch import Tensor

from jitattn.api.wrappers import arguments, lengths
from jitattn.api.wrappers.arguments import DTypeLike, Hooks, RunKeywords, positive, refuse
from jitattn.api.wrappers.caches import PAGED_NAMES, PagedCache, paged_views
from jitattn.api.wrappers.graph_mode import Bounds, Buffer, GraphBuffers
from jitattn.api.wrappers.results import Scale, by_position
from jitattn.api.wrappers.wrapper import KVWrapper, returning_lse


class BatchDecodeWithPagedKVCacheWrapper(KVWrapper):
    """FlashInfer's class of this name. q is (batch * q_len_per_req, heads, dim), and the cache is as for prefill."""

    _names = PAGED_NAMES

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        refuse(jit_args=jit_args)
        buffers = GraphBuffers(
            kv_indptr=Buffer("paged_kv_indptr_buffer", paged_kv_indptr_buffer),
            last_page_len=Buffer("paged_kv_last_page_len_buffer", paged_kv_last_page_len_buffer),
            pages=Buffer("paged_kv_indices_buffer", paged_kv_indices_buffer),
        )
        super().__init__(float_workspace_buffer, kv_layout, buffers if use_cuda_graph else None, batch_invariant)
        self._reads_block_tables = backend not in arguments.CSR_BACKENDS
        self.use_tensor_cores = use_tensor_cores  # the kernels always use them

    def plan(
        self,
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
        q_data_type: DTypeLike | None = "float16",
        kv_data_type: DTypeLike | None = None,
        o_data_type: DTypeLike | None = None,
        data_type: DTypeLike | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        *,
        window_right: int = 0,
        is_causal: bool | None = None,
        use_token_head_sf: bool = False,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
        **hooks: Unpack[Hooks],
    ) -> None:
        """Checks the batch and uploads its lengths. It waits for the GPU only if they are there."""
        refuse(
            block_tables=block_tables if self._reads_block_tables else None,
            window_right=window_right,
            use_token_head_sf=use_token_head_sf,
            v_sf_swizzled=v_sf_swizzled,
        )
        head_dim, tokens = positive("head_dim", head_dim), positive("q_len_per_req", q_len_per_req)
        page_size = positive("page_size", page_size)
        sizes = arguments.sizes_of(
            num_qo_heads=num_qo_heads, num_kv_heads=num_kv_heads, head_dim_qk=head_dim, head_dim_vo=None,
            page_size=page_size, q_data_type=q_data_type or data_type, kv_data_type=kv_data_type or data_type,
            o_data_type=o_data_type,
        )  # fmt: skip
        # One query sees all keys either way, and the causal kernel is the one that a warm-up is sure to build.
        causal = True if is_causal is None or tokens == 1 else is_causal
        scoring = arguments.scoring_of(
            causal=causal, pos_encoding_mode=pos_encoding_mode, window_left=window_left,
            logits_soft_cap=logits_soft_cap, sm_scale=sm_scale, rope_scale=rope_scale, rope_theta=rope_theta,
        )  # fmt: skip
        pages = lengths.spans("indptr", indptr, lengths.check_index_tensor("last_page_len", last_page_len).numel())
        queries = lengths.Spans("q_len_per_req", tokens, pages.size)
        batch = lengths.of_pages(queries, pages, page_size, "last_page_len", last_page_len, seq_lens)
        splits_keys = arguments.splits_keys(fixed_split_size, disable_split_kv)
        self._plan(sizes, scoring, hooks, splits_keys, batch, ("indices", indices), None, Bounds(tokens))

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
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        kv_cache_sf: Any = None,
        **keywords: Unpack[RunKeywords],
    ) -> Any:
        """Returns `out`, or `(out, lse)` with `return_lse`, where lse is (tokens, heads), in base 2."""
        if kv_cache_sf is not None or skip_softmax_threshold_scale_factor is not None:
            refuse(kv_cache_sf=kv_cache_sf, skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor)
        attention = self._attention
        if attention is None or keywords or window_left is not None:
            attention = self._for_one_run(window_left, keywords)
        if q_len_per_req is not None and q_len_per_req * len(attention.batch.keys) != attention.batch.rows:
            raise ValueError(f"q_len_per_req is {q_len_per_req}, which is not the plan's. Pass it to plan.")
        k, v = paged_views(paged_kv_cache, self._heads_first)
        if args:
            q_scale, k_scale, v_scale = by_position(attention, args, (q_scale, k_scale, v_scale))
        is_plain = q_scale is k_scale is v_scale is sinks is lse is None and not return_lse
        if is_plain and (result := attention.run_plainly(q, k, v, None, out)) is not None:
            return result
        scales = q_scale, k_scale, v_scale
        return self._attend(attention, q, k, v, None, sinks, scales, out, lse, return_lse, "log2", "NH")

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        pos_encoding_mode: str = "NONE",
        q_scale: Scale = None,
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
        causal = self._in_force().scoring.causal
        self._rescore(
            causal=causal, pos_encoding_mode=pos_encoding_mode, window_left=window_left,
            logits_soft_cap=logits_soft_cap, sm_scale=sm_scale, rope_scale=rope_scale, rope_theta=rope_theta,
        )  # fmt: skip
        return self.run(q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse)

    forward_return_lse = returning_lse(forward)
