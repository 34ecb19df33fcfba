"""The attention function, which each layer calls."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitattn.api.flash import flash_attn_varlen_func, flash_attn_with_kvcache
from jitattn.integrations.transformers import fallback, positions, reading
from jitattn.integrations.transformers.mask import Mask
from jitattn.integrations.transformers.packing import Packing, packing_at, starts_by_positions, stated_packing
from jitattn.integrations.transformers.variants import UserVariant

# Models pass on whatever keywords they were given, so unknown ones must be ignored. These change the result.
_UNSERVED = {
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "sinks": "a sink for each token",
    "head_mask": "masked heads",
}


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    _variant: UserVariant | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes (batch, heads, tokens, dim), and returns (batch, tokens, heads, dim) with the weights, if they are wanted.

    As under `eager`, a mask alone says what a query sees. `is_causal` and `sliding_window` count where there is none.
    """
    mask = attention_mask if isinstance(attention_mask, Mask) else None
    packing = _packing(attention_mask, query, key, keywords)
    _check(attention_mask, query, key, keywords)
    if query.dtype != value.dtype or key.dtype != value.dtype:  # under autocast, rotation leaves them in float32
        query, key = query.to(value.dtype), key.to(value.dtype)
    if query.shape[0] != key.shape[0]:  # learned queries, shared by the batch
        query = query.expand(key.shape[0], -1, -1, -1)
    window = mask.window if mask else _stated_window(module, keywords) if attention_mask is None else (-1, -1)
    wants_weights = bool(keywords.get("output_attentions"))
    if _variant:
        _variant.check(module, attention_mask, packing, window, query.shape[2], key.shape[2])

    if reason := _refusal(attention_mask, dropout, position_bias, wants_weights):
        fallback.report(reason)
        terms = [position_bias, attention_mask.dense() if isinstance(attention_mask, Mask) else attention_mask]
        if packing or (mask is None and window != (-1, -1)):
            terms.append(fallback.visible_keys((-1, -1) if mask else window, packing, query, key))
        hooks = None
        if _variant:
            places = positions.of_tokens(attention_mask, packing, keywords.get("position_ids"), query, key)
            hooks = partial(_variant.applied, *places)
        return fallback.attend(
            query,
            key,
            value,
            [term for term in terms if term is not None],
            hooks=hooks,
            scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
            softcap=softcap or 0.0,
            sinks=s_aux,
            dropout=dropout,
            wants_weights=wants_weights,
        )

    # Only with num_splits=0 may a decode step split its keys among SMs.
    options = {"softmax_scale": scaling, "softcap": softcap, "sinks": s_aux, "window_size": window, "num_splits": 0}
    if _variant:
        options |= _variant.for_kernel(mask, packing, query, key)
    return _run(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), mask, packing, options), None


def _check(mask: object, query: Tensor, key: Tensor, keywords: dict[str, Any]) -> None:
    for name, feature in _UNSERVED.items():
        if keywords.get(name) is not None:
            raise NotImplementedError(
                f"The model passes {name} to its attention, for {feature}, which jitattn does not serve. "
                "Load it with attn_implementation='sdpa' or 'eager'."
            )
    if isinstance(mask, Mask):
        unlimited = mask.window == (-1, -1) and mask.key_starts is None and mask.key_ends is None
        if not (unlimited or mask.refusal) and (mask.shape[3] != key.shape[2] or mask.shape[2] != query.shape[2]):
            raise ValueError(
                f"The attention mask has shape {mask.shape}, but the layer has {query.shape[2]} queries and "
                f"{key.shape[2]} keys. Pass an attention_mask that covers the cached tokens and the new ones."
            )
    elif mask is not None and not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask has type {type(mask).__name__}, but jitattn takes a tensor or None.")


def _stated_window(module: torch.nn.Module, keywords: dict[str, Any]) -> tuple[int, int]:
    causal = keywords.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", False)
    size = keywords.get("sliding_window")  # counts the query's own token
    left, right = size if isinstance(size, tuple) else (size - 1, size - 1) if size else (-1, -1)
    return left, 0 if causal else right


def _packing(mask: Mask | Tensor | None, query: Tensor, key: Tensor, keywords: dict[str, Any]) -> Packing | None:
    stated, position_ids = stated_packing(keywords, query.device), keywords.get("position_ids")
    if not isinstance(mask, Mask):
        if stated or mask is not None or query.shape[0] > 1 or not query.shape[2] == key.shape[2] > 1:
            return stated
        starts = starts_by_positions(position_ids, 1, query.shape[2])  # no mask carries the answer between layers
        return None if starts is None else packing_at(starts, int(starts.sum()))
    if mask.question or mask.may_be_packed:  # transformers looks for packing only in some models, never with a cache
        reading.complete(mask, None if stated else position_ids)
    if stated and (mask.key_starts is not None or mask.key_ends is not None):
        raise ValueError("cu_seq_lens_q is given with padding or a static cache. Pass one or the other.")
    if not stated and mask.packing and mask.dropped + mask.shape[2] != mask.shape[3]:
        raise ValueError(
            "position_ids restart, so the batch is packed, but the cache is static or already holds tokens. "
            "Pass a packed batch with no cache, or an empty dynamic one."
        )
    packing = stated or mask.packing
    return packing.without_first_queries(mask.dropped, mask.shape[2]) if packing and mask.dropped else packing


def _refusal(mask: object, dropout: float, position_bias: Tensor | None, wants_weights: bool) -> str | None:
    if isinstance(mask, Mask) and mask.refusal:
        return mask.refusal
    if isinstance(mask, Tensor):
        return "the layer is given its mask as a tensor"
    if position_bias is not None:
        return "the model adds a position_bias to its scores"
    if dropout:
        return "the model is training with attention dropout"
    return "output_attentions is set" if wants_weights else None


def _run(q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, packing: Packing | None, options: dict[str, Any]) -> Any:
    options["attention_chunk"] = mask.chunk if mask else 0
    if packing:
        offsets = packing.cu_seqlens_q.to(q.device), packing.cu_seqlens_k.to(q.device)
        bounds = packing.max_seqlen_q, packing.max_seqlen_k
        out = flash_attn_varlen_func(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), *offsets, *bounds, **options)
        return out.unflatten(0, q.shape[:2])
    if mask is None:
        return flash_attn_varlen_func(q, k, v, None, None, **options)

    # The layers of one model may lie on several devices.
    starts, ends, query_ends = (
        x if x is None else x.to(q.device) for x in (mask.key_starts, mask.key_ends, mask.query_ends)
    )
    if starts is not None:
        k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (k, v))
        return flash_attn_with_kvcache(q, k, v, cache_seqlens=ends, cache_leftpad=starts, **options)
    if query_ends is not None:
        options["out"] = q.new_zeros(*q.shape[:-1], v.shape[-1])  # rows of padding are not written
    return flash_attn_varlen_func(q, k, v, None, None, seqused_q=query_ends, seqused_k=ends, **options)
