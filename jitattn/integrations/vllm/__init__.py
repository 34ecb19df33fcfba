"""vLLM's form of `flash_attn_varlen_func`, which needs no vLLM. The backends that call it start at `selection`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from jitattn.api import flash

__all__ = ["flash_attn_varlen_func"]

# Keywords of vLLM's FlashAttention-4 path. Each changes the result unless it is None.
_UNSERVED = (
    "dynamic_causal",
    "block_sparse_tensors",
    "aux_tensor_leading_dims",
    "gather_kv_indices",
    "gather_kv_valid_length",
)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int | None,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int | None,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    *,
    s_aux: Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    **keywords: Any,
) -> Any:
    """`jitattn.flash_attn_varlen_func` with vLLM's order, and its names for `page_table`, `qv` and `sinks`.

    The default scale is `D ** -0.5` even with `q_v`. Returns `out`, or `(out, lse)` under either flag.
    """
    if (cu_seqlens_k is None) == (seqused_k is None):
        given = "neither" if seqused_k is None else "both"
        raise ValueError(f"Pass exactly one of cu_seqlens_k and seqused_k, not {given}.")
    if keywords:
        for name in _UNSERVED:
            if keywords.pop(name, None) is not None:
                raise NotImplementedError(f"{name} is given, but jitattn serves only {name}=None.")
    if dropout_p:
        keywords["dropout_p"] = dropout_p
    if softmax_scale is None and q_v is not None and isinstance(q, Tensor):
        softmax_scale = q.shape[-1] ** -0.5
    wants_lse = return_softmax_lse or return_attn_probs
    result = flash.flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        seqused_k=seqused_k,
        page_table=block_table,
        softmax_scale=softmax_scale,
        causal=causal,
        qv=q_v,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        window_size=window_size,
        softcap=softcap,
        num_splits=num_splits,
        return_softmax_lse=wants_lse,
        sinks=s_aux,
        out=out,
        alibi_slopes=alibi_slopes,
        score_mod=score_mod,
        mask_mod=mask_mod,
        **keywords,
    )
    return result[:2] if wants_lse else result
