"""A layer's call of a kernel. Tensors are (batch, tokens, heads, dim)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitattn.api.flash import flash_attn_varlen_func, flash_attn_with_kvcache
from jitattn.api.sdpa import FEW_QUERIES
from jitattn.dispatch.operators import is_exporting
from jitattn.integrations.transformers.mask import Mask
from jitattn.integrations.transformers.packing import Packing
from jitattn.integrations.transformers.terms import Terms


class Lengths(NamedTuple):
    """As those of `Mask`."""

    key_starts: Tensor | None = None
    key_ends: Tensor | None = None
    query_ends: Tensor | None = None


def lengths_of(mask: Mask | None, device: torch.device) -> Lengths:
    """The layers of one model may lie on several devices."""
    if mask is None:
        return Lengths()
    return Lengths(*(x if x is None else x.to(device) for x in (mask.key_starts, mask.key_ends, mask.query_ends)))


def needs_gradients(*operands: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in operands)


def num_splits(has_earlier_keys: bool, *operands: object) -> int:
    """0 lets a step divide its keys among SMs. 1 gives a token the same bits in a rollout and in the trainer."""
    return (
        0
        if has_earlier_keys and not (torch.are_deterministic_algorithms_enabled() or needs_gradients(*operands))
        else 1
    )


def run(q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, packing: Packing | None, options: dict[str, Any]) -> Any:
    # Only the device knows how full a static cache is. Many queries are taken for the first that it gets.
    is_later = q.shape[1] < k.shape[1] and (lengths.key_ends is None or q.shape[1] <= FEW_QUERIES)
    options["num_splits"] = num_splits(is_later, q, k, v, options["sinks"])
    if packing:
        offsets = packing.cu_seqlens_q.to(q.device), packing.cu_seqlens_k.to(q.device)
        bounds = packing.max_seqlen_q, packing.max_seqlen_k
        out = flash_attn_varlen_func(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), *offsets, *bounds, **options)
        return out.unflatten(0, q.shape[:2])
    starts, ends, query_ends = lengths
    if starts is not None:
        k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (k, v))
        return flash_attn_with_kvcache(q, k, v, cache_seqlens=ends, cache_leftpad=starts, **options)
    if query_ends is not None:
        options["out"] = q.new_zeros(*q.shape[:-1], v.shape[-1])  # rows of padding are not written
    return flash_attn_varlen_func(q, k, v, None, None, seqused_q=query_ends, seqused_k=ends, **options)


def run_with_terms(
    q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, packing: Packing | None, options: dict[str, Any], terms: Terms
) -> Any:
    """An exported program cannot hold hooks, so there they are made inside an operator."""
    if not is_exporting():
        return run(q, k, v, lengths, packing, options | terms.hooks())
    packed = (None,) * len(Packing._fields) if packing is None else packing
    return torch.ops.jitattn.transformers_attend(q, k, v, *lengths, *packed, *terms, **options)


@torch.library.custom_op("jitattn::transformers_attend", mutates_args=())
def _operator(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_starts: Tensor | None,
    key_ends: Tensor | None,
    query_ends: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    visible: Tensor | None,
    bias: Tensor | None,
    origins: Tensor,
    softmax_scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    window_size: list[int],
    attention_chunk: int,
) -> Tensor:
    packing = None
    if cu_seqlens_q is not None and cu_seqlens_k is not None:
        packing = Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = {"softmax_scale": softmax_scale, "softcap": softcap, "sinks": sinks, "window_size": window_size}
    options |= {"attention_chunk": attention_chunk, **Terms(visible, bias, origins).hooks()}
    out: Tensor = run(q, k, v, Lengths(key_starts, key_ends, query_ends), packing, options)
    return out.contiguous()


@_operator.register_fake
def _result(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:-1], v.shape[-1])
