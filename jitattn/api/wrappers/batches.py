"""Puts a checked batch on the device. Kernels schedule themselves, so that is all that a plan does."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from jitattn.api.wrappers import custom_masks
from jitattn.api.wrappers.custom_masks import CustomMask, MaskSource
from jitattn.api.wrappers.graph_mode import Bounds, GraphMode
from jitattn.api.wrappers.lengths import Lengths, check_index_tensor, table_starts
from jitattn.api.wrappers.memory import Memory

# The bound on the keys is rounded up to this, so that it is not a new one at each step of decoding.
_KEY_STEP = 128


class Batch(NamedTuple):
    qo_indptr: Tensor
    kv_indptr: Tensor  # counts pages, or the rows of ragged keys
    kv_starts: Tensor  # the same without its last entry: uploading it takes less time than slicing it
    keys: Tensor
    shifts: Tensor  # keys - queries: where each request's first query stands among its keys
    pages: Tensor | None
    mask: CustomMask | None
    rows: int  # of q
    kv_end: int  # the last entry of kv_indptr
    most_rows: int  # These three are bounds, and hold for all plans in CUDA-graph mode.
    most_queries: int  # of a request
    most_keys: int | None


class Planner:
    """In CUDA-graph mode, addresses, shapes and bounds are the same for every plan."""

    def __init__(self, device: torch.device, graph_mode: GraphMode | None) -> None:
        self.memory, self.graph_mode = Memory(device, fixed=graph_mode is not None), graph_mode
        self._fixed_tables: Sequence[Tensor] = ()
        self._fixed_places: list[Any] = []  # for `Memory.write`: the tables, and the caller's buffers
        self._fixed_mask: CustomMask | None = None

    def plan(
        self, lengths: Lengths, pages: tuple[str, object] | None, mask: MaskSource | None, stated: Bounds
    ) -> Batch:
        """Nothing is written before all is checked, so the earlier plan outlives a bad one."""
        memory, graph_mode = self.memory, self.graph_mode
        if memory.is_capturing():
            raise RuntimeError("plan cannot be captured in a CUDA graph. Call it before the capture, and each replay.")
        _, _, _, rows, kv_end, queries, keys = lengths
        indices = None if pages is None else _checked_pages(*pages, lengths)
        bounds = (
            graph_mode.admit(lengths, stated, mask)
            if graph_mode
            else (rows, queries, -(-keys // _KEY_STEP) * _KEY_STEP)
        )

        memory.unused.clear()
        table = None if indices is None else self._store_pages(indices, kv_end)
        qo_indptr, kv_indptr, kv_starts, key_counts, shifts = self._store_lengths(lengths)
        stored = self._store_mask(mask, lengths, key_counts, shifts)
        return Batch(qo_indptr, kv_indptr, kv_starts, key_counts, shifts, table, stored, rows, kv_end, *bounds)

    def _store_pages(self, indices: Tensor, used: int) -> Tensor:
        is_readable = indices.dtype is torch.int32 and indices.is_contiguous()
        if self.graph_mode:
            buffer = self.graph_mode.buffers.pages.tensor
            assert buffer is not None
            if not is_readable or indices.data_ptr() != buffer.data_ptr():
                self.memory.send(indices, buffer, used)
            return buffer
        if is_readable and indices.is_cuda and indices.device == self.memory.device:
            return indices
        return self.memory.store("pages", indices, torch.int32)

    def _store_mask(self, mask: MaskSource | None, lengths: Lengths, keys: Tensor, shifts: Tensor) -> CustomMask | None:
        buffer = self.graph_mode.buffers.mask.tensor if self.graph_mode else None
        stored = mask and custom_masks.store(mask, lengths, keys, shifts, self.memory, buffer)
        if self.graph_mode:
            if self._fixed_mask and not stored:
                self._fixed_mask.spoil()
            self._fixed_mask = stored
        return stored

    def _store_lengths(self, lengths: Lengths) -> Sequence[Tensor]:
        if not self._fixed_tables:
            starts = table_starts(lengths.size)
            joined = self.memory.target("lengths", starts.last_page_len, torch.int32)  # kernels read all before it
            tables = joined.split_with_sizes([end - start for start, end in itertools.pairwise(starts)])
            places = [joined, 0, 4 * starts.last_page_len]
            if not self.graph_mode:
                self.memory.write(lengths.table, *places)
                return tables
            firsts = starts.query_offsets, starts.storage_offsets, starts.keys, starts.last_page_len  # as the buffers
            for (_, buffer), first in zip(self.graph_mode.buffers, firsts, strict=False):
                if buffer is not None:
                    places += buffer, 4 * first, buffer.nbytes
            self._fixed_tables, self._fixed_places = tables, places
        self.memory.write(lengths.table, *self._fixed_places)
        increment_version(self._fixed_places[::3])  # a block mask that reads a buffer must notice the write
        return self._fixed_tables


def _checked_pages(name: str, given: object, lengths: Lengths) -> Tensor:
    indices, end = check_index_tensor(name, given), lengths.storage_end
    if indices.numel() < end:
        raise ValueError(f"{name} has {len(indices)} entries, but {lengths.storage_name} ends at {end}.")
    return indices
