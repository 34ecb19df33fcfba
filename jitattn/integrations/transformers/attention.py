"""The attention function, which each layer calls."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitattn.aot.indexed_models import has_indexer
from jitattn.dispatch.operators import is_exporting
from jitattn.integrations.transformers import fallback, indexers, kernels, paged, positions, reading, sparse
from jitattn.integrations.transformers.mask import Mask
from jitattn.integrations.transformers.packing import Packing, packing_at, starts_by_positions, stated_packing
from jitattn.integrations.transformers.terms import terms_of
from jitattn.integrations.transformers.variants import UserVariant

# Models pass on whatever keywords they were given, so unknown ones must be ignored. These change the result.
_UNSERVED = {
    "block_indices": "attention to chosen blocks",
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
    indices: Tensor | None = None,
    _variant: UserVariant | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes (batch, heads, tokens, dim), and returns (batch, tokens, heads, dim) with the weights, if they are wanted.

    As under `eager`, a mask alone says what a query sees. `is_causal` and `sliding_window` count where there is none.
    """
    options: dict[str, Any] = {"softmax_scale": scaling, "softcap": softcap, "sinks": s_aux}
    if "read_index" in keywords:
        _check(None, query, key, keywords)
        _check_paged(attention_mask, position_bias, indices, _variant)
        return paged.attend(module, query, key, value, options, keywords), None
    is_sparse = False
    if isinstance(attention_mask, sparse.Window):
        attention_mask = sparse.unmarked(attention_mask)
        is_plain = not (softcap or _variant or dropout) and position_bias is None and indices is None
        is_sparse = is_plain and key is value and attention_mask.shape[2:] == (query.shape[2], key.shape[2])
    # Beside an indexer, the keys may be more than the tokens that `cu_seq_lens_k` counts, and the mask says it all.
    is_indexed = isinstance(attention_mask, Tensor) and has_indexer(getattr(module, "config", None))
    packing = None if is_indexed else _packing(attention_mask, query, key, keywords)
    _check(attention_mask, query, key, keywords)
    if indices is not None:
        attention_mask = indexers.restricted(attention_mask, indices, key.shape[2])
    mask = attention_mask if isinstance(attention_mask, Mask) else None
    if query.dtype != value.dtype or key.dtype != value.dtype:  # under autocast, rotation leaves them in float32
        query, key = query.to(value.dtype), key.to(value.dtype)
    if query.shape[0] != key.shape[0]:  # learned queries, shared by the batch
        query = query.expand(key.shape[0], -1, -1, -1)
    window = mask.window if mask else _stated_window(module, keywords) if attention_mask is None else (-1, -1)
    wants_weights = bool(keywords.get("output_attentions"))
    if _variant:
        _variant.check(module, attention_mask, packing, window, query.shape[2], key.shape[2])

    if reason := _refusal(attention_mask, position_bias, (query, key, value, s_aux), dropout, wants_weights):
        fallback.report(reason)
        dense = [position_bias, attention_mask.dense() if isinstance(attention_mask, Mask) else attention_mask]
        if packing or (mask is None and window != (-1, -1)):
            dense.append(fallback.visible_keys((-1, -1) if mask else window, packing, query, key))
        hooks = None
        if _variant:
            places = positions.of_tokens(attention_mask, packing, keywords.get("position_ids"), query, key)
            hooks = partial(_variant.applied, *places)
        return fallback.attend(
            query,
            key,
            value,
            [term for term in dense if term is not None],
            hooks=hooks,
            scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
            softcap=softcap or 0.0,
            sinks=s_aux,
            dropout=dropout,
            wants_weights=wants_weights,
        )

    if is_sparse and isinstance(attention_mask, Tensor):
        return sparse.attend(module, query, value, attention_mask, scaling, s_aux), None
    options |= {"window_size": window, "attention_chunk": mask.chunk if mask else 0}
    if dropout:
        options["dropout_p"] = dropout
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    lengths, terms = kernels.lengths_of(mask, q.device), terms_of(attention_mask, position_bias, packing, query, key)
    if _variant and terms:
        places = positions.of_tokens(attention_mask, packing, keywords.get("position_ids"), query, key)
        options |= _variant.over_terms(terms, *places, query.dtype)
    elif _variant:
        options |= _variant.for_kernel(mask, packing, query, key)
    elif terms:
        return kernels.run_with_terms(q, k, v, lengths, packing, options, terms), None
    return kernels.run(q, k, v, lengths, packing, options), None


def _check_paged(
    mask: object, position_bias: Tensor | None, indices: Tensor | None, variant: UserVariant | None
) -> None:
    for is_given, what in (
        (isinstance(mask, Tensor), "a mask of its own"),
        (position_bias is not None, "a position_bias"),
        (indices is not None, "indices"),
        (variant is not None, "hooks"),
    ):
        if is_given:
            raise NotImplementedError(
                f"The model's attention has {what}, which jitattn does not serve over the paged cache. Use generate."
            )


def _check(mask: object, query: Tensor, key: Tensor, keywords: dict[str, Any]) -> None:
    for name, feature in _UNSERVED.items():
        if keywords.get(name) is not None:
            raise NotImplementedError(
                f"The model passes {name} to its attention, for {feature}, which jitattn does not serve. "
                "Load it with attn_implementation='sdpa' or 'eager'."
            )
    if isinstance(mask, Mask):
        unlimited = mask.window == (-1, -1) and mask.key_starts is None and mask.key_ends is None
        if not unlimited and (mask.shape[3] != key.shape[2] or mask.shape[2] != query.shape[2]):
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


def _refusal(
    mask: Mask | Tensor | None,
    bias: Tensor | None,
    operands: tuple[Tensor, Tensor, Tensor, Tensor | None],
    dropout: float,
    wants_weights: bool,
) -> str | None:
    if wants_weights:
        return "output_attentions is set"
    if bias is None and not (mask.has_terms if isinstance(mask, Mask) else mask is not None):
        return None
    if kernels.needs_gradients(mask, bias):
        return "a mask or a bias needs gradients; for inference, call under torch.no_grad()"
    if dropout and is_exporting():
        return "an exported model has attention dropout beside a mask or a bias to look up"
    # The torch backend has gradients too, but is slow with hooks. No export can hold a kernel's, with hooks.
    # Falling back would break a compiled graph.
    has_kernels = operands[0].is_cuda and operands[0].dtype != torch.float32
    if (is_exporting() or not (has_kernels or torch.compiler.is_compiling())) and kernels.needs_gradients(*operands):
        return "the call needs gradients; for inference, call under torch.no_grad()"
    return None
