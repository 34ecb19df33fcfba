"""In place of `flashinfer.sparse`."""

from typing import Any

from torch import Tensor

from jitattn.api.wrappers.arguments import DTypeLike
from jitattn.api.wrappers.sparse import EqualBlocks, VariableBlocks, by_rows
from jitattn.compat.unserved import refuse

_RUN_SCALES = "Pass scale_q, scale_k and scale_v to BlockSparseAttentionWrapper.run."


def _refuse_given(function: str, way_out: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            refuse(function, name, way_out)


def convert_bsr_mask_layout(mask: Tensor, indptr: Tensor) -> Tensor:
    return by_rows(mask, indptr, (len(indptr) - 1) * mask.shape[1])


class BlockSparseAttentionWrapper(EqualBlocks):
    """q is (M, heads, dim), and k and v (N, heads, dim). `indptr` and `indices` list the visible (R, C) blocks."""

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        M: int,
        N: int,
        R: int,
        C: int,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        mask: Tensor | None = None,
        packed_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DTypeLike = "float16",
        kv_data_type: DTypeLike | None = None,
        o_data_type: DTypeLike = "float16",
        non_blocking: bool = True,
        block_mask: Tensor | None = None,
        kv_block_lens: Tensor | None = None,
        q2k_indices: Tensor | None = None,
        q2k_num: Tensor | None = None,
        kv_splits: object = None,
        use_clc: bool | None = None,
        q_scale: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> None:
        _refuse_given(
            "BlockSparseAttentionWrapper.plan", "Use indptr and indices, or VariableBlockSparseAttentionWrapper.",
            block_mask=block_mask, kv_block_lens=kv_block_lens, q2k_indices=q2k_indices, q2k_num=q2k_num,
        )  # fmt: skip
        _refuse_given(
            "BlockSparseAttentionWrapper.plan", _RUN_SCALES, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale
        )
        self._plan(
            indptr, indices, (M, N), (R, C), mask if packed_mask is None else None, packed_custom_mask=packed_mask,
            num_qo_heads=num_qo_heads, num_kv_heads=num_kv_heads, head_dim_qk=head_dim, causal=causal,
            pos_encoding_mode=pos_encoding_mode, logits_soft_cap=logits_soft_cap, sm_scale=sm_scale,
            rope_scale=rope_scale, rope_theta=rope_theta, q_data_type=q_data_type, kv_data_type=kv_data_type,
            o_data_type=o_data_type,
        )  # fmt: skip

    begin_forward = plan

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Tensor | None = None,
        scale_k: Tensor | None = None,
        scale_v: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
    ) -> Any:
        return self._run(q, k, v, (scale_q, scale_k, scale_v), out=out, lse=lse, return_lse=return_lse)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Tensor | None = None,
        scale_k: Tensor | None = None,
        scale_v: Tensor | None = None,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        self._rescore(
            pos_encoding_mode=pos_encoding_mode, logits_soft_cap=logits_soft_cap, sm_scale=sm_scale,
            rope_scale=rope_scale, rope_theta=rope_theta,
        )  # fmt: skip
        return self.run(q, k, v, scale_q, scale_k, scale_v)


def _without_alibi(method: str, pos_encoding_mode: str) -> str:
    if pos_encoding_mode == "ALIBI":
        function = f"VariableBlockSparseAttentionWrapper.{method}"
        refuse(function, "pos_encoding_mode='ALIBI'", "Use jitattn.flash_attn_func with alibi_slopes and a block_mask.")
    return pos_encoding_mode


class VariableBlockSparseAttentionWrapper(VariableBlocks):
    """q, k and v are (heads, tokens, dim). `block_mask_map` is (KV heads, block rows, block columns)."""

    def plan(
        self,
        block_mask_map: Tensor,
        block_row_sz: Tensor,
        block_col_sz: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        q_data_type: DTypeLike = "float16",
        kv_data_type: DTypeLike | None = None,
        q_scale: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> None:
        function = "VariableBlockSparseAttentionWrapper.plan"
        _refuse_given(function, _RUN_SCALES, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)
        self._plan(
            block_mask_map, block_row_sz, block_col_sz, num_qo_heads, num_kv_heads, head_dim_qk=head_dim, causal=causal,
            pos_encoding_mode=_without_alibi("plan", pos_encoding_mode), logits_soft_cap=logits_soft_cap,
            sm_scale=sm_scale, rope_scale=rope_scale, rope_theta=rope_theta, q_data_type=q_data_type,
            kv_data_type=kv_data_type,
        )  # fmt: skip

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
    ) -> Any:
        return self._run(q, k, v, out, lse, return_lse)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        self._rescore(
            pos_encoding_mode=_without_alibi("forward", pos_encoding_mode), logits_soft_cap=logits_soft_cap,
            sm_scale=sm_scale, rope_scale=rope_scale, rope_theta=rope_theta,
        )  # fmt: skip
        return self.run(q, k, v)
