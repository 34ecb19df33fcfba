"""One request, with no plan. Nothing is uploaded, so a CUDA graph can capture any such call."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from jitattn.api.wrappers import arguments, custom_masks, results
from jitattn.api.wrappers.arguments import FP8, LAYOUTS, DTypeLike, Scoring, Sizes, one_of
from jitattn.api.wrappers.batches import Batch
from jitattn.api.wrappers.custom_masks import CustomMask
from jitattn.api.wrappers.plan import NO_POSITIONS, Attention
from jitattn.api.wrappers.results import Scales
from jitattn.api.wrappers.wrapper import Wrapper
from jitattn.core.problem import Call, Layout
from jitattn.dispatch import lookup
from jitattn.dispatch.describe import empty
from jitattn.dispatch.operators import trace
from jitattn.dispatch.spellings import PLANNED

_MADE_FROM_NOTHING = frozenset(("out", "lse", "partials"))


def attend_plainly(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    rank: int,
    kv_layout: str,
    causal: bool,
    window_left: int,
    logits_soft_cap: float | None,
    sm_scale: float | None,
    return_lse: bool,
) -> Any:
    """A dense call with a batch of one. q has `rank` axes: 2 for a lone query.

    The views for that cost the host more than the rest of a call. A launch needs only addresses, so a repeated call is
    found under the tensors as they are given.
    """
    call: Call = {"q": q, "k": k, "v": v}
    key, is_eager = None, not (is_compiling() or lookup.explaining.get())
    if is_eager:
        key = lookup.key_of(q, k, v, rank, causal, window_left, logits_soft_cap, sm_scale, return_lse), kv_layout
    if key and (prepared := lookup.recall(key, call)):
        prepared.run(call)
        out = call["out"]
    else:
        call = {name: each[None] for name, each in zip("qkv", _tokens_first(q, k, v, rank, kv_layout), strict=True)}
        scoring = arguments.scoring_of(
            causal=causal, window_left=window_left, logits_soft_cap=logits_soft_cap, sm_scale=sm_scale
        )
        call.update(entry=PLANNED, softmax_scale=scoring.sm_scale, causal=scoring.causal, num_splits=0)
        call.update(window_left=scoring.window_left, softcap=scoring.logits_soft_cap, return_softmax_lse=return_lse)
        out = _first_call(call, rank, key)
    if not return_lse:
        return out
    lse = results.converted_lse(call["lse"][0], None, "log2", "NH")
    return out, lse if rank == 3 else lse[0]


def _first_call(call: Call, rank: int, key: tuple[int | None, str] | None) -> Any:
    """Leaves the LSE in the call, and the way for later calls under `key`."""
    index = (0,) * (4 - rank)
    if key is None or key[0] is None:
        out, call["lse"] = (trace if is_compiling() else lookup.dispatch)(call)
        return out[index]
    own_key = lookup.key_of(*call.values()), tuple(call)
    (prepared := lookup.recall(own_key, call) or lookup.prepare_under(own_key, call)).run(call)
    out, makers = call["out"][index], dict(prepared.makers)
    if not (prepared.before or prepared.after) and makers.keys() <= _MADE_FROM_NOTHING:
        makers["out"] = empty(Layout.of(out), out.device)
        lookup.remember(key, prepared._replace(makers=list(makers.items())))
    return out


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    rank: int,
    kv_layout: str,
    scoring: Scoring,
    return_lse: bool,
    scales: Scales,
    head_scales: Scales = (None, None, None),
    out_dtype: DTypeLike | None = None,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
) -> Any:
    """For what only the wrappers serve: masks, scales and encodings of positions. `head_scales` need fp8 queries."""
    q, k, v = _tokens_first(q, k, v, rank, kv_layout)
    for name, tensor in (("q", q), ("k", k)):
        arguments.dtype_of(f"The dtype of {name}", tensor.dtype)
    sizes = arguments.sizes_of(
        num_qo_heads=q.shape[1], num_kv_heads=k.shape[1], head_dim_qk=q.shape[2], head_dim_vo=v.shape[2], page_size=0,
        q_data_type=q.dtype, kv_data_type=k.dtype, o_data_type=out_dtype,
    )  # fmt: skip
    bits = _bits(custom_mask, packed_custom_mask, (len(q), len(k)), q.device)
    request = _Request(q, sizes, _batch_of_one(len(q), len(k), bits, q.device), scoring)
    result = request.run(q, k, v, scales, head_scales, return_lse)
    return result if rank == 3 else tuple(each[0] for each in result) if return_lse else result[0]


class _Request(Wrapper):
    def __init__(self, q: Tensor, sizes: Sizes, batch: Batch, scoring: Scoring) -> None:
        super().__init__(q, "NHD", None)
        self._attention = self._planned = Attention(sizes, batch, scoring, self._memory, self._names, NO_POSITIONS)

    def run(self, q: Tensor, k: Tensor, v: Tensor, scales: Scales, head_scales: Scales, return_lse: bool) -> Any:
        attention = self._in_force()
        if q.dtype == FP8:
            pairs = zip(head_scales, scales, strict=True)
            products = tuple(b if a is None else a if b is None else a * b for a, b in pairs)
            scales = results.by_position(attention, products, (None, None, None))
        return self._attend(attention, q, k, v, None, None, scales, None, None, return_lse, "log2", "NH")


def _tokens_first(q: Tensor, k: Tensor, v: Tensor, rank: int, kv_layout: str) -> tuple[Tensor, Tensor, Tensor]:
    heads_first = one_of("kv_layout", kv_layout, LAYOUTS) == "HND"
    kv_axes, q_axes = ("heads", "tokens") if heads_first else ("tokens", "heads"), ("tokens", "heads")[3 - rank :]
    for name, tensor, axes in (("q", q, q_axes), ("k", k, kv_axes), ("v", v, kv_axes)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} has type {type(tensor).__name__}, but must be a torch.Tensor.")
        if tensor.ndim != len(axes) + 1:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must be ({', '.join(axes)}, dim).")
    if heads_first:
        k, v = k.transpose(0, 1), v.transpose(0, 1)
    return q if rank == 3 else q[None], k, v


def _bits(mask: Tensor | None, packed: Tensor | None, shape: tuple[int, int], device: torch.device) -> Tensor | None:
    entries = shape[0] * shape[1]
    if packed is not None:
        results.check_tensor("packed_custom_mask", packed, (-(-entries // 8),), torch.uint8, device)
        return packed
    if mask is None:
        return None
    is_flat = isinstance(mask, Tensor) and mask.ndim == 1
    results.check_tensor("custom_mask", mask, (entries,) if is_flat else shape, torch.bool, device)
    return custom_masks.packed_bits(mask.flatten()).contiguous() if entries else None


def _batch_of_one(queries: int, keys: int, bits: Tensor | None, device: torch.device) -> Batch:
    table = torch.zeros(5, dtype=torch.int32, device=device)
    qo_indptr, kv_indptr, shifts = table.split_with_sizes((2, 2, 1))
    for entry, value in ((qo_indptr[1:], queries), (kv_indptr[1:], keys), (shifts, keys - queries)):
        entry.fill_(value)
    mask = None if bits is None else CustomMask(bits, table[:1].long(), kv_indptr[1:], shifts, None)
    return Batch(
        qo_indptr=qo_indptr, kv_indptr=kv_indptr, kv_starts=kv_indptr[:1], keys=kv_indptr[1:], shifts=shifts,
        pages=None, mask=mask, rows=queries, kv_end=keys, most_rows=queries, most_queries=queries, most_keys=keys,
    )  # fmt: skip
