"""What CUDA-graph mode fixes. A replay checks nothing, so each plan is checked against what a graph may have seen."""

from typing import NamedTuple

import torch
from torch import Tensor

from jitattn.api.wrappers.arguments import positive
from jitattn.api.wrappers.custom_masks import MaskSource
from jitattn.api.wrappers.lengths import Lengths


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
    """The most queries and keys of a request."""

    queries: int | None = None
    keys: int | None = None


_NO_BOUNDS = Bounds()

_LIMITS_QUERIES = "the limit set by the first plan's q_len_per_req, uniform_q_len, max_token_per_sequence or max_q_len"


def bounds_of(queries: object, keys: object, uniform_q_len: object, lengths: Lengths) -> Bounds:
    """FlashInfer drops `uniform_q_len` where the batch contradicts it."""
    if queries is keys is uniform_q_len is None:
        return _NO_BOUNDS
    most_queries = None if queries is None else positive("max_token_per_sequence", queries)
    if uniform_q_len is not None:
        each = positive("uniform_q_len", uniform_q_len)
        most_queries = each if lengths.all_have(each) else most_queries
    return Bounds(most_queries, None if keys is None else positive("max_sequence_kv", keys))


class GraphMode:
    def __init__(self, buffers: GraphBuffers, device: torch.device, rows: int | None = None) -> None:
        self.buffers, self._size, self._rows = buffers, _checked_size(buffers, device), rows
        self._bounds: Bounds | None = None
        self._is_captured = False
        self._captured_entries: int | None = None  # of the largest tensor that kv_indptr points into, in any graph

    def admit(self, lengths: Lengths, stated: Bounds, mask: MaskSource | None) -> tuple[int, int, int | None]:
        """The most rows of any plan, and the most queries and keys of a request. The first plan fixes them."""
        _, size, storage, used_rows, end, queries, keys = lengths
        pages, bits = self.buffers.pages, self.buffers.mask.tensor
        if self._size not in (None, size):
            raise ValueError(
                f"{storage} has {size} requests, but CUDA-graph mode has fixed the batch size at "
                f"{self._size}. Pad the batch with empty requests, or use a wrapper for each size."
            )
        rows, bounds = used_rows if self._rows is None else self._rows, self._bounds or stated
        _check_room(used_rows, "rows of q", rows, "the limit set by the first plan or max_total_num_rows")
        _check_room(queries, "queries in a request", bounds.queries, _LIMITS_QUERIES)
        _check_room(keys, "keys in a request", bounds.keys, "the limit set by the first plan's max_sequence_kv")
        _check_room(end, f"entries by {storage}", self._captured_entries, "as many as a graph captured")
        if pages.tensor is not None:
            _check_room(end, "pages", pages.tensor.numel(), f"the size of {pages.name}")
        if mask is not None:
            if bits is None:
                raise ValueError("A custom mask in CUDA-graph mode needs custom_mask_buf. Pass it to the constructor.")
            _check_room(mask.packed_bytes, "bytes of packed mask", bits.numel(), "the size of custom_mask_buf")
        self._size, self._rows, self._bounds = size, rows, bounds
        return rows, rows if bounds.queries is None else bounds.queries, bounds.keys

    def note_capture(self, q: Tensor, storage: Tensor | None) -> None:
        """The first graph has room for every plan. A server may add smaller ones, and replays one that fits."""
        assert self._rows is not None
        if len(q) < self._rows and not self._is_captured:
            raise ValueError(
                f"q has shape {tuple(q.shape)}, but a later plan may have {self._rows} rows, and a replay would write "
                "past the output. Capture first with q padded to that many rows."
            )
        self._is_captured = True
        if storage is not None:
            self._captured_entries = max(len(storage), self._captured_entries or 0)


def _check_room(number: int | None, what: str, most: int | None, origin: str) -> None:
    if number is not None and most is not None and number > most:
        raise ValueError(f"The plan has {number} {what}, but CUDA-graph mode allows {most}, {origin}.")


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
