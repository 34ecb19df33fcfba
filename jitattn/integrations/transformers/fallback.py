"""Attention under a dense mask, for what no kernel computes. Tensors are (batch, heads, tokens, dim)."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from jitattn.core import counts
from jitattn.core.log import warn_once
from jitattn.integrations.transformers.packing import Packing


def report(reason: str) -> None:
    counts.add("fallbacks")
    warn_once(f"transformers' attention runs in plain torch, with a dense mask, since {reason}.")


def visible_keys(window: tuple[int, int], packing: Packing | None, query: Tensor, key: Tensor) -> Tensor:
    """What a kernel would let each query see: (batch or 1, 1, queries, keys)."""
    rows = 1 if packing is None else len(query)
    i = torch.arange(rows * query.shape[2], device=query.device).view(rows, 1, -1, 1)
    j = torch.arange(rows * key.shape[2], device=query.device).view(rows, 1, 1, -1)
    if packing is None:
        distance = i - j + (key.shape[2] - query.shape[2])
        visible = torch.ones_like(distance, dtype=torch.bool)
    else:
        q_ends, k_ends = packing.cu_seqlens_q[1:], packing.cu_seqlens_k[1:]
        owner = torch.searchsorted(q_ends, i, right=True).clamp_(max=len(q_ends) - 1)
        distance = i - j + (k_ends - q_ends)[owner]
        visible = owner == torch.searchsorted(k_ends, j, right=True)
    left, right = window
    return visible & ((distance <= left) | (left < 0)) & ((-distance <= right) | (right < 0))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    terms: list[Tensor],
    *,
    hooks: Callable[[Tensor, Tensor], Tensor] | None,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
    dropout: float,
    wants_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """Each of `terms` is a boolean mask, or is added to the scores. Returns (batch, tokens, heads, dim).

    `hooks` takes the scores and the visible pairs, and gives scores that are -inf where hidden.
    """
    lowest, bias = torch.finfo(query.dtype).min, query.new_zeros(1, 1, 1, key.shape[2])
    for term in terms:
        bias = bias.where(term, lowest) if term.dtype == torch.bool else (bias + term.to(bias)).clamp(min=lowest)
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)

    weights = None
    if softcap or sinks is not None or wants_weights or hooks:
        scores = (query @ key.mT).float() * scale
        scores = (softcap * torch.tanh(scores / softcap) if softcap else scores) + bias
        if hooks:
            scores = hooks(scores, bias > lowest / 2)  # a bias may have lifted a hidden pair a little
        if sinks is not None:
            scores = torch.cat((scores, sinks.float().view(-1, 1, 1).expand(*scores.shape[:-1], 1)), -1)
        weights = _softmax(scores) if hooks else scores.softmax(-1)
        weights = functional.dropout(weights[..., : key.shape[2]], dropout).to(value.dtype)
        out = weights @ value
    else:
        out = functional.scaled_dot_product_attention(query, key, value, bias, dropout, scale=scale)
    return out.transpose(1, 2).contiguous(), weights


def _softmax(scores: Tensor) -> Tensor:
    """As in a kernel, a query that sees nothing gives zeros."""
    empty = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
