"""Block-sparse attention as paged attention: a row of blocks is a request, and its visible blocks are its pages."""

from typing import Any

import torch
from torch import Tensor

from jitattn.api.wrappers import lengths, results
from jitattn.api.wrappers.arguments import FP8, positive
from jitattn.api.wrappers.lengths import joined_ranges, offsets_of
from jitattn.api.wrappers.paged import BatchPrefillWithPagedKVCacheWrapper
from jitattn.api.wrappers.results import Scales
from jitattn.api.wrappers.wrapper import Inert
from jitattn.core.scalars import count


class _Blocks(Inert):
    def __init__(self, float_workspace_buffer: Tensor, backend: str = "auto") -> None:
        self._paged = BatchPrefillWithPagedKVCacheWrapper(float_workspace_buffer)
        self.device = self._paged.device

    def _rescore(self, **settings: Any) -> None:
        self._paged._rescore(causal=self._paged._in_force().scoring.causal, **settings)


class EqualBlocks(_Blocks):
    """The matrix is (rows, keys), in blocks of (block_rows, block_keys), and all heads share it."""

    def _plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        shape: tuple[int, int],
        block: tuple[int, int],
        mask: Tensor | None,
        **settings: Any,
    ) -> None:
        rows, keys, block_rows, block_keys = *map(count, "MN", shape), *map(positive, "RC", block)
        offsets, indices = lengths.on_host("indptr", indptr), lengths.check_index_tensor("indices", indices)
        if len(offsets) == 1:
            offsets = offsets.repeat(2)  # the rows need a request, though it has no keys
        size, columns = len(offsets) - 1, keys // block_keys
        if size < 0 or (size - 1) * block_rows > rows:
            raise ValueError(f"indptr has {size + 1} entries, but M and R call for {-(-rows // block_rows) + 1}.")
        if len(used := indices[: int(offsets[-1])].long()):
            lowest, highest = torch.stack(used.aminmax()).tolist()
            if lowest < 0 or highest >= columns:
                raise ValueError(f"indices runs from {lowest} to {highest}, but N and C give {columns} whole blocks.")
        qo_indptr = torch.arange(size + 1, device="cpu") * block_rows
        qo_indptr[-1] = rows
        if mask is not None:
            if mask.shape[1:] != (block_rows, block_keys) or len(mask) < len(used):
                raise ValueError(f"mask has shape {tuple(mask.shape)}, but must be {(len(used), *block)}: (nnz, R, C).")
            mask = by_rows(mask, offsets, rows).bool()
        full = torch.full((size,), block_keys, device="cpu")
        self._paged.plan(qo_indptr, offsets, indices, full, page_size=block_keys, custom_mask=mask, **settings)
        self._keys, self._pages = keys, (columns, block_keys)

    def _run(self, q: Tensor, k: Tensor, v: Tensor, head_scales: Scales, **keywords: Any) -> Any:
        is_fp8 = self._paged._in_force().sizes.q_dtype == FP8
        pages = self._as_pages("k", k), self._as_pages("v", v)
        return self._paged.run(q, pages, *head_scales if is_fp8 else (), **keywords)

    def _as_pages(self, name: str, tokens: Tensor) -> Tensor:
        if tokens.ndim != 3 or len(tokens) != self._keys:
            raise ValueError(f"{name} has shape {tuple(tokens.shape)}, but the plan is for ({self._keys}, heads, dim).")
        whole = self._pages[0] * self._pages[1]
        return torch.unflatten(tokens if whole == self._keys else tokens[:whole], 0, self._pages)


def by_rows(mask: Tensor, indptr: Tensor, rows: int) -> Tensor:
    """From (blocks, block_rows, block_keys) to each of the first `rows` queries' entries, one after the other."""
    indptr, block_rows = indptr.to(mask.device, torch.int64), mask.shape[1]
    row = torch.arange(min(rows, (len(indptr) - 1) * block_rows), device=mask.device)
    counts = indptr.diff()[row // block_rows]
    return mask[
        joined_ranges(indptr[row // block_rows], counts), (row % block_rows).repeat_interleave(counts)
    ].flatten()


class VariableBlocks(_Blocks):
    """Each KV head has blocks of its own sizes, and tensors are (heads, tokens, dim). Pages hold one token.

    Every query head has requests of its own, since those of a group do not lie side by side in q.
    """

    def _plan(
        self, visible: Tensor, row_sizes: Tensor, key_sizes: Tensor, heads: int, kv_heads: int, **settings: Any
    ) -> None:
        if positive("num_qo_heads", heads) % positive("num_kv_heads", kv_heads):
            raise ValueError(f"num_qo_heads is {heads}, but must be a multiple of num_kv_heads, {kv_heads}.")
        rows, keys = _total("block_row_sz", row_sizes, kv_heads), _total("block_col_sz", key_sizes, kv_heads)
        if visible.shape != (wanted := (kv_heads, row_sizes.shape[1], key_sizes.shape[1])):
            raise ValueError(f"block_mask_map has shape {tuple(visible.shape)}, but the sizes call for {wanted}.")
        group, key_sizes = heads // kv_heads, key_sizes.to(visible.device, torch.int64)
        counts = (visible.bool() * key_sizes[:, None]).repeat_interleave(group, 0)
        starts = offsets_of(key_sizes.flatten())[:-1].view(kv_heads, 1, -1).repeat_interleave(group, 0)
        tokens = joined_ranges(starts.expand_as(counts).flatten(), counts.flatten()).int()
        qo_indptr = offsets_of(row_sizes.repeat_interleave(group, 0).flatten())
        kv_indptr, ones = offsets_of(counts.sum(2).flatten()), torch.ones_like(qo_indptr[1:], device="cpu")
        self._paged.plan(qo_indptr, kv_indptr, tokens, ones, num_qo_heads=1, num_kv_heads=1, page_size=1, **settings)
        self._queries, self._keys = (heads, rows), (kv_heads, keys)

    def _run(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, lse: Tensor | None, return_lse: bool) -> Any:
        sizes = self._paged._in_force().sizes
        for name, tensor, axes in (("q", q, self._queries), ("k", k, self._keys), ("v", v, self._keys)):
            if tensor.shape != (wanted := (*axes, sizes.head_dim)):
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but the plan is for {wanted}.")
        if out is not None:
            out = _as_rows("out", out, q.shape, sizes.out_dtype, self.device)
        if lse is not None:
            lse = _as_rows("lse", lse, self._queries, torch.float32, self.device)
        rows, k, v = (each.reshape(-1, 1, sizes.head_dim) for each in (q, k, v))
        result = self._paged.run(rows, (k, v), out=out, lse=lse, return_lse=return_lse)
        return (result[0].view(q.shape), result[1].view(self._queries)) if return_lse else result.view(q.shape)


def _total(name: str, sizes: Tensor, kv_heads: int) -> int:
    if sizes.ndim != 2 or len(sizes) != kv_heads:
        raise ValueError(f"{name} has shape {tuple(sizes.shape)}, but must be ({kv_heads}, blocks).")
    totals: list[int] = sizes.sum(1).tolist()
    if len(set(totals)) > 1 or (sizes < 0).any():
        raise ValueError(f"{name} sums to {totals}, but must have the same sum for each head, and no negative size.")
    return totals[0]


def _as_rows(name: str, given: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    results.check_tensor(name, given, tuple(shape), dtype, device)
    if not given.is_contiguous():
        raise ValueError(f"{name} has strides {given.stride()}, but must be contiguous. Use torch.empty.")
    return given.flatten(0, 1).unsqueeze(1)
