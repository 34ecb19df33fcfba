"""A batch's lengths, read and checked on the host. runtime/csrc/lengths.cc checks the values."""

import functools
import itertools
import struct
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from jitattn.runtime.launcher import tabulate

Integers: TypeAlias = npt.NDArray[np.int64]

_INDEX_DTYPES = (torch.int32, torch.int64, torch.uint32)
_SUMMARY = struct.Struct("4i")


class Spans(NamedTuple):
    """The tokens or pages of each request. Their values are not checked yet."""

    name: str
    offsets: Tensor | int  # on the host, or how many each request has
    size: int  # of the batch


class TableStarts(NamedTuple):
    """Where each part of a table of lengths starts, counted in its int32 entries."""

    query_offsets: int
    storage_offsets: int
    storage_starts: int  # the offsets without the last
    keys: int
    shifts: int  # the keys less the queries
    last_page_len: int


@functools.lru_cache(maxsize=1024)
def table_starts(size: int) -> TableStarts:
    return TableStarts(*itertools.accumulate((size + 1, size + 1, size, size, size), initial=0))


class Lengths(NamedTuple):
    """`table` holds the parts that `TableStarts` names, and then the last four fields."""

    table: bytes
    size: int  # of the batch
    storage_name: str  # the storage is of pages, or of the rows of ragged keys
    rows: int  # of q
    storage_end: int
    most_queries: int  # of a request
    most_keys: int

    @property
    def queries(self) -> Integers:
        return self._counts(table_starts(self.size).query_offsets)

    @property
    def storage(self) -> Integers:
        return self._counts(table_starts(self.size).storage_offsets)

    @property
    def keys(self) -> Integers:
        return self._entries(table_starts(self.size).keys, self.size)

    def all_have(self, queries: int) -> bool:
        return self.most_queries <= queries and self.rows == self.size * queries

    def _counts(self, first: int) -> Integers:
        offsets = self._entries(first, self.size + 1)
        return offsets[1:] - offsets[:-1]

    def _entries(self, first: int, count: int) -> Integers:
        return np.frombuffer(self.table, np.int32, count, 4 * first).astype(np.int64)


def check_index_tensor(name: str, given: object, size: int | None = None) -> Tensor:
    if not isinstance(given, Tensor):
        raise TypeError(f"{name} has type {type(given).__name__}, but must be a tensor of torch.int32.")
    if given.dtype not in _INDEX_DTYPES:
        raise TypeError(f"{name} has dtype {given.dtype}, but must be torch.int32. Pass {name}.int().")
    if given.ndim != 1:
        raise ValueError(f"{name} has shape {tuple(given.shape)}, but must have one axis.")
    if size is not None and given.numel() != size:
        raise ValueError(f"{name} has shape {tuple(given.shape)}, but must be ({size},), to match the batch.")
    return given


def on_host(name: str, given: object, size: int | None = None) -> Tensor:
    """It waits for the GPU if the tensor is there."""
    tensor = check_index_tensor(name, given, size)
    return tensor if tensor.is_cpu else tensor.cpu()


def spans(name: str, indptr: object, batch: int | None = None) -> Spans:
    """Offsets past those of the `batch` are ignored: servers pass the whole of a buffer."""
    offsets = check_index_tensor(name, indptr)
    if batch is not None and offsets.numel() != batch + 1:
        offsets = check_index_tensor(name, offsets[: batch + 1], batch + 1)
    offsets = offsets if offsets.is_cpu else offsets.cpu()
    if (size := offsets.numel() - 1) < 0:
        raise ValueError(f"{name} is empty, but must have one entry more than there are requests.")
    return Spans(name, offsets, size)


def of_rows(queries: Spans, rows: Spans) -> Lengths:
    return _checked(queries, rows, 1, "", None, None)


def with_stated_keys(queries: Spans, pages: Spans, page_size: int, name: str, stated: object) -> Lengths:
    return _checked(queries, pages, page_size, name, on_host(name, stated, pages.size), None)


def of_pages(
    queries: Spans, pages: Spans, page_size: int, name: str, last_page_len: object, seq_lens: object
) -> Lengths:
    """`seq_lens`, if given, overrules the last pages' lengths."""
    last = on_host(name, last_page_len, pages.size)
    if seq_lens is None:
        return _checked(queries, pages, page_size, name, None, last)
    return _checked(queries, pages, page_size, "seq_lens", on_host("seq_lens", _flat(seq_lens), pages.size), last)


def _checked(
    queries: Spans, storage: Spans, page_size: int, name: str, stated: Tensor | None, last: Tensor | None
) -> Lengths:
    storage_name, offsets, size = storage
    table = tabulate(size, page_size, queries.name, queries.offsets, storage_name, offsets, name, stated, last)
    return Lengths(table, size, storage_name, *_SUMMARY.unpack_from(table, -_SUMMARY.size))


def check_repeats(name: str, stated: object, known: str, counts: Integers) -> None:
    """For an argument that FlashInfer lets some kernels take in place of the offsets."""
    if not np.array_equal(on_host(name, _flat(stated)).numpy(), counts):
        raise NotImplementedError(
            f"{name} is not the differences of {known}, and jitattn serves no other. Leave it out."
        )


def offsets_of(counts: Tensor) -> Tensor:
    return torch.constant_pad_nd(counts.cumsum(0), (1, 0))


def joined_ranges(starts: Tensor, counts: Tensor) -> Tensor:
    """`range(start, start + count)` for each pair, one after the other. It waits for the GPU if they are there."""
    moved = (starts - (counts.cumsum(0) - counts)).repeat_interleave(counts)
    return moved + torch.arange(len(moved), device=moved.device)


def _flat(given: object) -> object:
    return given.flatten() if isinstance(given, Tensor) else given
