"""Attention over keys in levels. A request of an upper level has all the queries that share its keys, read once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jitattn.api.merge import merge_states
from jitattn.api.wrappers.arguments import DTypeLike, positive
from jitattn.api.wrappers.caches import PagedCache, paged_views
from jitattn.api.wrappers.paged import BatchPrefillWithPagedKVCacheWrapper
from jitattn.api.wrappers.plan import NO_DESCALES
from jitattn.api.wrappers.results import LOG2_E
from jitattn.api.wrappers.wrapper import Inert


class _Level(BatchPrefillWithPagedKVCacheWrapper):
    def run_into(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> None:
        """The LSE stays as the kernels give it: natural, and (heads, tokens)."""
        attention = self._in_force()
        self._note_run(attention, q, k, v, None)
        _, natural = attention.run(q, k, v, None, out, None, attention.scale, NO_DESCALES, True, lse)
        if natural is not None and natural is not lse:  # under torch.compile
            lse.copy_(natural)


class MultiLevelCascadeAttentionWrapper(Inert):
    """FlashInfer's class of this name. Each `*_arr` has an entry for each level, from the most shared one down."""

    def __init__(
        self,
        num_levels: int,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indices_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_last_page_len_buf_arr: Sequence[Tensor] | None = None,
    ) -> None:
        count = positive("num_levels", num_levels)
        given = {
            "qo_indptr_buf_arr": qo_indptr_buf_arr,
            "paged_kv_indptr_buf_arr": paged_kv_indptr_buf_arr,
            "paged_kv_indices_buf_arr": paged_kv_indices_buf_arr,
            "paged_kv_last_page_len_buf_arr": paged_kv_last_page_len_buf_arr,
        }
        buffers = _by_level(count, **{name: each for name, each in given.items() if each is not None})
        self._levels = [_Level(float_workspace_buffer, kv_layout, use_cuda_graph, **each) for each in buffers]
        self._heads_first, self._is_planned = kv_layout == "HND", False
        self.is_cuda_graph_enabled = use_cuda_graph

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffers: object) -> None:
        """Does nothing, as no workspace is used."""

    def plan(
        self,
        qo_indptr_arr: Sequence[Tensor],
        paged_kv_indptr_arr: Sequence[Tensor],
        paged_kv_indices_arr: Sequence[Tensor],
        paged_kv_last_page_len: Sequence[Tensor],
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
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
    ) -> None:
        """`causal` is for the last level alone. Each level counts positions from its own first key."""
        tables = _by_level(
            len(self._levels), qo_indptr_arr=qo_indptr_arr, paged_kv_indptr_arr=paged_kv_indptr_arr,
            paged_kv_indices_arr=paged_kv_indices_arr, paged_kv_last_page_len=paged_kv_last_page_len,
        )  # fmt: skip
        self._is_planned = False  # if a level raises, those before it have the new batch and the others the old
        for level, own in zip(self._levels, tables, strict=True):
            is_last = level is self._levels[-1]
            level.plan(
                **own, num_qo_heads=num_qo_heads, num_kv_heads=num_kv_heads, head_dim_qk=head_dim, page_size=page_size,
                causal=is_last and causal, pos_encoding_mode=pos_encoding_mode, sm_scale=sm_scale,
                window_left=window_left, logits_soft_cap=logits_soft_cap, rope_scale=rope_scale, rope_theta=rope_theta,
                q_data_type=q_data_type, kv_data_type=kv_data_type,
                uniform_q_len=1 if is_last else None,  # so that a graph of decodes gets the decode kernel alone
            )  # fmt: skip
        if len(set(rows := [level._in_force().batch.rows for level in self._levels])) > 1:
            raise ValueError(f"The levels of qo_indptr_arr end at {rows}, but each must cover all the rows of q.")
        self._is_planned = True

    begin_forward = plan

    def run(self, q: Tensor, paged_kv_cache: PagedCache) -> Tensor:
        if not self._is_planned:
            raise RuntimeError(f"{type(self).__name__} has no plan to run, or its last one raised. Call plan first.")
        k, v = paged_views(paged_kv_cache, self._heads_first)
        first, count = self._levels[0]._in_force(), len(self._levels)
        if not isinstance(q, Tensor) or q.ndim != 3:
            first.check(q, k, v, None)
        outs = q.new_empty((count, *q.shape), dtype=first.sizes.out_dtype)
        lses = q.new_empty((count, q.shape[1], q.shape[0]), dtype=torch.float32)
        for number, level in enumerate(self._levels):
            level.run_into(q, k, v, outs[number], lses[number])
        # The merge takes any layout, but only base 2. In one buffer, all levels get that from one small kernel.
        return merge_states(outs.transpose(0, 1), lses.mul_(LOG2_E).permute(2, 0, 1))[0]

    forward = run


def _by_level(count: int, **lists: Sequence[Tensor]) -> list[dict[str, Any]]:
    """Under the names that a level knows them by."""
    for name, each in lists.items():
        if len(each) != count:
            raise ValueError(f"{name} has {len(each)} entries, but must have one for each of the {count} levels.")
    return [{name.removesuffix("_arr"): each[level] for name, each in lists.items()} for level in range(count)]
