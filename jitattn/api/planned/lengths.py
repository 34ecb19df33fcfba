"""A batch's lengths, read and checked on the host.

NumPy does that several times as fast as torch, and its `argmin` and `argmax` as its `min` and `max`.
"""

import functools
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from jitattn.api.options import LARGEST_LIMIT

Integers: TypeAlias = npt.NDArray[np.int64]

_INDEX_DTYPES = (torch.int32, torch.int64, torch.uint32)
_LARGEST_OFFSET = 2**31 - 1


class Spans(NamedTuple):
    """Request b has the `counts[b]` tokens or pages from `offsets[b]` on."""

    name: str
    offsets: Integers
    counts: Integers
    end: int  # the last offset


class Lengths(NamedTuple):
    queries: Spans
    storage: Spans  # of pages, or of the rows of ragged keys
    keys: Integers
    last_page_len: Integers | None = None


def check_index_tensor(name: str, given: object, size: int | None = None) -> Tensor:
    if not isinstance(given, Tensor):
        raise TypeError(f"{name} has type {type(given).__name__}, but must be a tensor of torch.int32.")
    if given.dtype not in _INDEX_DTYPES:
        raise TypeError(f"{name} has dtype {given.dtype}, but must be torch.int32. Pass {name}.int().")
    if given.dim() != 1:
        raise ValueError(f"{name} has shape {tuple(given.shape)}, but must have one axis.")
    if size is not None and given.numel() != size:
        raise ValueError(f"{name} has shape {tuple(given.shape)}, but must be ({size},), to match the batch.")
    return given


def on_host(name: str, given: object, size: int | None = None) -> Integers:
    """A copy. It waits for the GPU if the tensor is there."""
    tensor = check_index_tensor(name, given, size)
    return (tensor if tensor.is_cpu else tensor.cpu()).numpy().astype(np.int64)


def spans(name: str, indptr: object, batch: int | None = None) -> Spans:
    offsets = on_host(name, indptr, None if batch is None else batch + 1)
    if not offsets.size:
        raise ValueError(f"{name} is empty, but must have one entry more than there are requests.")
    counts = offsets[1:] - offsets[:-1]
    if _least(counts) < 0:
        at = int((counts < 0).argmax())
        raise ValueError(
            f"{name} falls from {offsets[at]} to {offsets[at + 1]} at entry {at + 1}, but must never decrease. "
            "It holds the running sum of the lengths."
        )
    first, end = offsets.item(0), offsets.item(-1)
    if first < 0 or end > _LARGEST_OFFSET:
        raise ValueError(f"{name} runs from {first} to {end}, but must stay from 0 to 2**31 - 1.")
    return Spans(name, offsets, counts, end)


def query_spans(name: str, indptr: object, batch: int | None = None) -> Spans:
    queries = spans(name, indptr, batch)
    if queries.offsets.item(0):
        raise ValueError(f"{name} starts at {queries.offsets[0]}, but must start at 0. Cut q to the batch's rows.")
    return queries


@functools.lru_cache(maxsize=64)
def even_spans(name: str, batch: int, each: int) -> Spans:
    if batch * each > _LARGEST_OFFSET:
        raise ValueError(f"{name} gives {batch} requests {each} entries each, but their sum must be below 2**31.")
    return Spans(name, np.arange(batch + 1) * each, np.full(batch, each), batch * each)


def with_last_pages(queries: Spans, pages: Spans, page_size: int, name: str, last_page_len: object) -> Lengths:
    """The entry of a request without pages means nothing."""
    last = on_host(name, last_page_len, pages.counts.size)
    keys = (pages.counts - 1) * page_size + last
    if _least(pages.counts) < 1 or _least(last) < 1 or _most(last) > page_size:
        has_pages = pages.counts > 0
        if (wrong := has_pages & ((last < 1) | (last > page_size))).any():
            at = int(wrong.argmax())
            raise ValueError(
                f"{name}[{at}] is {last[at]}, but must be from 1 to page_size, {page_size}. A full page is not 0."
            )
        keys *= has_pages
    return Lengths(queries, pages, keys, last)


def with_stated_keys(queries: Spans, pages: Spans, page_size: int, name: str, stated: object) -> Lengths:
    keys, room = on_host(name, stated, pages.counts.size), pages.counts * page_size
    if _least(keys) < 0 or _least(room - keys) < 0:
        at = int(((keys < 0) | (keys > room)).argmax())
        raise ValueError(
            f"{name}[{at}] is {keys[at]}, but must be from 0 to {room[at]}, which {pages.name} has room for."
        )
    return Lengths(queries, pages, keys)


def of_pages(
    queries: Spans, pages: Spans, page_size: int, name: str, last_page_len: object, seq_lens: object
) -> Lengths:
    """`seq_lens`, if given, overrules the last pages' lengths."""
    if seq_lens is None:
        return with_last_pages(queries, pages, page_size, name, last_page_len)
    lengths = with_stated_keys(queries, pages, page_size, "seq_lens", _flat(seq_lens))
    return lengths._replace(last_page_len=on_host(name, last_page_len, pages.counts.size))


def check_repeats(name: str, stated: object, known: Spans) -> None:
    """For an argument that FlashInfer lets some kernels take in place of the offsets."""
    if stated is not None and not np.array_equal(on_host(name, _flat(stated)), known.counts):
        raise NotImplementedError(
            f"{name} is not the differences of {known.name}, and jitattn serves no other. Leave it out."
        )


def longest(name: str, counts: Integers) -> int:
    if (most := _most(counts)) >= LARGEST_LIMIT:
        raise ValueError(f"By {name}, a request has {most} tokens, but must have fewer than {LARGEST_LIMIT}.")
    return most


def _least(values: Integers) -> int:
    return values.item(values.argmin()) if values.size else 0


def _most(values: Integers) -> int:
    return values.item(values.argmax()) if values.size else 0


def _flat(given: object) -> object:
    return given.flatten() if isinstance(given, Tensor) else given
