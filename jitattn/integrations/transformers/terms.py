"""Masks and biases that are tensors, as hooks. `hooks/ir/dense_terms.py` has their graph."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitattn.integrations.transformers.mask import Mask
from jitattn.integrations.transformers.packing import Packing

# Models hide keys with their dtype's least number. A row with no other key gets their mean, so it must stay finite.
_LEAST_BIAS = -1e28
_BIAS_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class Terms(NamedTuple):
    visible: Tensor | None  # each is (batch, heads, queries, keys), with no memory behind an axis that it shares
    bias: Tensor | None
    origins: Tensor  # for each sequence of a kernel's call: its row, and what to add to q_idx and to kv_idx

    def hooks(self) -> dict[str, Any]:
        visible, bias, origins = self

        def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            added = bias[located(origins, b, h, q_idx, kv_idx)].float()  # type: ignore[index]
            return score + torch.where(added == -torch.inf, added, added.clamp(min=_LEAST_BIAS))

        def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            return visible[located(origins, b, h, q_idx, kv_idx)]  # type: ignore[index]

        return {"score_mod": None if bias is None else score_mod, "mask_mod": None if visible is None else mask_mod}


def located(origins: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> tuple[Tensor, ...]:
    """From a kernel's indices to those of the layer's own tensors, which hold the padding and the packed neighbours."""
    return origins[b, 0], h, q_idx + origins[b, 1], kv_idx + origins[b, 2]


def terms_of(
    given: Mask | Tensor | None, bias: Tensor | None, packing: Packing | None, query: Tensor, key: Tensor
) -> Terms | None:
    """None if a kernel's limits and lengths say it all."""
    mask = given if isinstance(given, Mask) else None
    visible: Tensor | None = given.visible() if isinstance(given, Mask) else given
    if visible is None and bias is None:
        return None
    shape = (*query.shape[:3], key.shape[2])
    for name, term in (("attention_mask", visible), ("position_bias", bias)):
        if term is not None and not _broadcasts(term.shape, shape):
            raise ValueError(f"{name} has shape {tuple(term.shape)}, but must broadcast to the scores' {shape}.")
    if visible is not None and visible.dtype != torch.bool:
        bias = visible if bias is None else bias + visible.to(bias.device)
        visible = None
    if bias is not None and bias.dtype not in _BIAS_DTYPES:
        bias = bias.float()
    visible, bias = (None if x is None else _along_keys(x.to(query.device)).expand(shape) for x in (visible, bias))
    return Terms(visible, bias, _origins(mask, packing, query, key))


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(n == 1 or n == m for n, m in zip(shape[::-1], to[::-1], strict=False))


def _along_keys(term: Tensor) -> Tensor:
    """Kernels load neighbouring keys together, and T5's bias has its heads innermost."""
    return term.contiguous() if term.ndim and term.stride(-1) > 1 else term


def _origins(mask: Mask | None, packing: Packing | None, query: Tensor, key: Tensor) -> Tensor:
    """A kernel counts from a sequence's first key, and puts its last query at its last key."""
    rows, queries, keys, device = query.shape[0], query.shape[2], key.shape[2], query.device
    if packing:
        cu_q, cu_k = packing.cu_seqlens_q.to(device), packing.cu_seqlens_k.to(device)
        row = cu_q[:-1] // queries
        return torch.stack((row, cu_q[:-1] - row * queries + cu_q.diff() - cu_k.diff(), cu_k[:-1] - row * keys), 1)

    serves = None if torch.compiler.is_compiling() else (rows, queries, keys, device)
    if mask and serves and mask.origins and mask.origins[0] == serves:
        return mask.origins[1]
    lengths = (mask.key_starts, mask.key_ends, mask.query_ends) if mask else (None, None, None)
    start, end, query_end = (
        torch.full((rows,), whole, dtype=torch.int32, device=device) if length is None else length.to(device)
        for length, whole in zip(lengths, (0, keys, queries), strict=True)
    )
    origins = torch.stack((torch.arange(rows, dtype=torch.int32, device=device), query_end - end + start, start), 1)
    if mask and serves:
        mask.origins = serves, origins
    return origins
