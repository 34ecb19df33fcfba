"""Puts a checked batch on the device. Kernels schedule themselves, so that is all that a plan does."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jitattn.api.planned import custom_masks
from jitattn.api.planned.arguments import positive
from jitattn.api.planned.custom_masks import CustomMask, MaskSource
from jitattn.api.planned.lengths import Lengths, check_index_tensor, longest
from jitattn.api.planned.memory import Memory, send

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
    most_rows: int  # that any plan may have which a graph replays
    kv_end: int  # the last entry of kv_indptr
    most_queries: int  # of a request. These two are bounds, and hold for all plans in CUDA-graph mode.
    most_keys: int | None


class Buffer(NamedTuple):
    """An argument of a wrapper's constructor."""

    name: str
    tensor: Tensor | None = None


class GraphBuffers(NamedTuple):
    """Kernels read `pages` and `mask`. The others are filled for callers who read them, as FlashInfer does."""

    qo_indptr: Buffer = Buffer("")
    kv_indptr: Buffer = Buffer("")
    keys: Buffer = Buffer("")
    last_page_len: Buffer = Buffer("")
    pages: Buffer = Buffer("")
    mask: Buffer = Buffer("custom_mask_buf")


class Bounds(NamedTuple):
    """Limits that the first plan sets for all that follow, in CUDA-graph mode."""

    rows: int | None = None
    queries: int | None = None
    keys: int | None = None


def bounds_of(queries: object, keys: object, uniform_q_len: object, lengths: Lengths) -> Bounds:
    """FlashInfer drops `uniform_q_len` where the batch contradicts it."""
    most_queries = None if queries is None else positive("max_token_per_sequence", queries)
    if uniform_q_len is not None and (lengths.queries.counts == positive("uniform_q_len", uniform_q_len)).all():
        most_queries = positive("uniform_q_len", uniform_q_len)
    return Bounds(None, most_queries, None if keys is None else positive("max_sequence_kv", keys))


class Planner:
    """With `buffers`, it is in CUDA-graph mode: addresses, shapes and bounds are the same for every plan."""

    def __init__(self, device: torch.device, buffers: GraphBuffers | None, most_rows: int | None = None) -> None:
        self.memory = Memory(device, fixed=buffers is not None)
        self._buffers, self._most_rows = buffers, most_rows
        self._bounds: Bounds | None = None
        self._size = None if buffers is None else _checked_size(buffers, device)
        self._table: Tensor | None = None
        self._parts: Sequence[Tensor] = ()
        self._kv_end = 0
        self._most_kv_end: int | None = None

    def plan(
        self, lengths: Lengths, pages: tuple[str, object] | None, mask: MaskSource | None, stated: Bounds
    ) -> Batch:
        """Nothing is written before all is checked, so the earlier plan outlives a bad one."""
        memory, buffers, size = self.memory, self._buffers, lengths.keys.size
        if memory.is_capturing():
            raise RuntimeError("plan cannot be captured in a CUDA graph. Call it before the capture, and each replay.")
        rows, kv_end = lengths.queries.end, lengths.storage.end
        queries = longest(lengths.queries.name, lengths.queries.counts)
        keys = longest(lengths.storage.name, lengths.keys)
        indices = None if pages is None else _checked_pages(*pages, lengths)
        if buffers is None:
            bounds = Bounds(rows, queries, -(-keys // _KEY_STEP) * _KEY_STEP)
        else:
            bounds = self._bounds or stated._replace(rows=rows if self._most_rows is None else self._most_rows)
            self._check_fits_graph(buffers, bounds, Bounds(rows, queries, keys), lengths, mask)
            self._bounds, self._size, self._kv_end = bounds, size, kv_end
        assert bounds.rows is not None

        memory.unused.clear()
        table = None if indices is None else self._store_pages(indices, kv_end)
        qo_indptr, kv_indptr, key_counts, shifts, kv_starts, *_ = self._store_lengths(lengths)
        stored = mask and custom_masks.store(mask, lengths, key_counts, shifts, memory, buffers and buffers.mask.tensor)
        tensors = qo_indptr, kv_indptr, kv_starts, key_counts, shifts, table, stored
        most_queries = bounds.rows if bounds.queries is None else bounds.queries
        return Batch(*tensors, rows, bounds.rows, kv_end, most_queries, bounds.keys)

    def note_capture(self, q: object, storage: object) -> None:
        """A replay checks nothing, so later plans must fit the graph's q, and the tensor that kv_indptr points into."""
        if self._bounds is None:
            return
        if isinstance(q, Tensor) and q.shape[:1] < (self._bounds.rows,):
            raise ValueError(
                f"q has shape {tuple(q.shape)}, but a later plan may have {self._bounds.rows} rows, and a replay would "
                "write past the output. Capture with q padded to that many rows."
            )
        if isinstance(storage, Tensor) and storage.ndim and len(storage) >= self._kv_end:  # or else the run raises
            self._most_kv_end = len(storage) if self._most_kv_end is None else min(len(storage), self._most_kv_end)

    def _store_pages(self, indices: Tensor, used: int) -> Tensor:
        if self._buffers is not None:
            buffer = self._buffers.pages.tensor
            assert buffer is not None
            if indices.data_ptr() != buffer.data_ptr() or indices.dtype != buffer.dtype or indices.stride() != (1,):
                send(indices[:used], buffer[:used])
            return buffer
        in_place = indices.is_cuda and indices.device == self.memory.device
        if in_place and indices.dtype == torch.int32 and indices.is_contiguous():
            return indices
        return self.memory.store("pages", indices, torch.int32)

    def _store_lengths(self, lengths: Lengths) -> Sequence[Tensor]:
        queries, storage, keys, last_page_len = lengths
        parts = [queries.offsets, storage.offsets, keys, keys - queries.counts, storage.offsets[:-1]]
        if self._buffers is not None and last_page_len is not None:  # only for the caller's buffer
            parts.append(last_page_len)
        sizes = [part.size for part in parts]
        table = self.memory.upload("lengths", parts, sum(sizes), torch.int32)
        if table is not self._table:  # making views takes as long as the upload, so a fixed table's are made once
            self._table, self._parts = table, table.split_with_sizes(sizes)
        qo_indptr, kv_indptr, key_counts, _, _, *last = self._parts
        if self._buffers is not None:
            for (_, buffer), values in zip(self._buffers, (qo_indptr, kv_indptr, key_counts, *last), strict=False):
                if buffer is not None:
                    buffer.copy_(values)
        return self._parts

    def _check_fits_graph(
        self, buffers: GraphBuffers, bounds: Bounds, found: Bounds, lengths: Lengths, mask: MaskSource | None
    ) -> None:
        if self._size not in (None, lengths.keys.size):
            raise ValueError(
                f"{lengths.storage.name} has {lengths.keys.size} requests, but CUDA-graph mode has fixed the batch "
                f"size at {self._size}. Pad the batch with empty requests, or use a wrapper for each size."
            )
        limits = (
            ("rows of q", "the first plan, or max_total_num_rows"),
            (
                "queries in a request",
                "the first plan's q_len_per_req, uniform_q_len, max_token_per_sequence or max_q_len",
            ),
            ("keys in a request", "the first plan's max_sequence_kv"),
        )
        for (what, origin), most, number in zip(limits, bounds, found, strict=True):
            _check_room(number, what, most, f"the limit set by {origin}")
        if (pages := buffers.pages.tensor) is not None:
            _check_room(lengths.storage.end, "pages", len(pages), f"the size of {buffers.pages.name}")
        _check_room(
            lengths.storage.end, f"entries by {lengths.storage.name}", self._most_kv_end, "as many as a graph captured"
        )
        if mask is not None:
            if (bits := buffers.mask.tensor) is None:
                raise ValueError("A custom mask in CUDA-graph mode needs custom_mask_buf. Pass it to the constructor.")
            _check_room(mask.packed_bytes, "bytes of packed mask", len(bits), "the size of custom_mask_buf")


def _check_room(number: int | None, what: str, most: int | None, origin: str) -> None:
    if number is not None and most is not None and number > most:
        raise ValueError(f"The plan has {number} {what}, but CUDA-graph mode allows {most}, {origin}.")


def _checked_pages(name: str, given: object, lengths: Lengths) -> Tensor:
    indices, pages = check_index_tensor(name, given), lengths.storage
    if indices.shape[0] < pages.end:
        raise ValueError(f"{name} has {len(indices)} entries, but {pages.name} ends at {pages.end}.")
    return indices


def _checked_size(buffers: GraphBuffers, device: torch.device) -> int | None:
    """The batch size, if any buffer tells it."""
    sizes = {}
    for field, (name, tensor) in zip(buffers._fields, buffers, strict=True):
        if tensor is None and not (field == "pages" and name):
            continue
        dtype = torch.uint8 if field == "mask" else torch.int32
        if not isinstance(tensor, Tensor) or tensor.dtype != dtype:
            found = f"dtype {tensor.dtype}" if isinstance(tensor, Tensor) else f"type {type(tensor).__name__}"
            raise ValueError(f"{name} has {found}, but with use_cuda_graph it must be a tensor of {dtype}.")
        if tensor.device != device or tensor.ndim != 1 or not tensor.is_contiguous():
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)} on {tensor.device}, but must be contiguous, with one axis, on "
                f"float_workspace_buffer's {device}."
            )
        if field not in ("pages", "mask"):
            sizes[name] = len(tensor) - field.endswith("indptr")
    if len(set(sizes.values())) > 1:
        raise ValueError(f"The buffers are for different numbers of requests: {sizes}. Cut them to one batch size.")
    return next(iter(sizes.values()), None)
