"""A custom mask is a `mask_mod` that reads packed bits, with the key of each request before which it hides nothing."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitattn.api.planned.lengths import Integers, Lengths
from jitattn.api.planned.memory import Memory, send, to_device

# Eight bools, read as one little-endian word and multiplied by this, line up in the top byte.
_GATHER_BITS = 0x0102040810204080


class MaskSource(NamedTuple):
    """A caller's mask, checked against the lengths."""

    values: Tensor  # flat, of bool or of packed bytes
    first_bits: Integers  # of each request, once it is packed

    @property
    def packed_bytes(self) -> int:
        return -(-len(self.values) // 8) if self.values.dtype == torch.bool else len(self.values)


class CustomMask:
    """Query i of request b sees key j if bit `first_bits[b] + i * keys[b] + j` is set."""

    def __init__(self, bits: Tensor, first_bits: Tensor, keys: Tensor, shifts: Tensor, starts: Tensor | None) -> None:
        self.bits, self.first_bits, self.keys, self.shifts, self.starts = bits, first_bits, keys, shifts, starts

    def visible(self, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        bit = self.first_bits[b] + (q_idx - self.shifts[b]) * self.keys[b].long() + kv_idx
        return (self.bits[bit >> 3].int() >> (bit.int() & 7)) & 1 == 1

    def spoil(self) -> None:
        """For a graph that outlives the mask: it reads outside the bits, which gives NaN and not a stale result."""
        self.first_bits.fill_(8 * len(self.bits))
        if self.starts is not None:
            self.starts.zero_()


def packed_sizes(lengths: Lengths) -> Integers:
    return (lengths.queries.counts * lengths.keys + 7) >> 3


def source_of(
    custom_mask: object, packed_custom_mask: object, lengths: Lengths, may_be_longer: bool
) -> MaskSource | None:
    """The packed mask rules, as in FlashInfer. Servers that use graphs pass the whole of a fixed buffer."""
    if packed_custom_mask is not None:
        name, mask, dtype, sizes = "packed_custom_mask", packed_custom_mask, torch.uint8, packed_sizes(lengths)
        layout = "ceil(queries * keys / 8) bytes for each request, each starting on a new byte"
    elif custom_mask is not None:
        name, mask, dtype, sizes = "custom_mask", custom_mask, torch.bool, lengths.queries.counts * lengths.keys
        layout = "a flattened (queries, keys) matrix for each request, with no padding"
    else:
        return None
    if not isinstance(mask, Tensor) or mask.dtype != dtype:
        found = f"dtype {mask.dtype}" if isinstance(mask, Tensor) else f"type {type(mask).__name__}"
        raise TypeError(f"{name} has {found}, but must be a tensor of {dtype}, set where a key is visible.")
    total = int(sizes.sum())
    if may_be_longer and mask.dim() == 1:
        mask = mask[:total]
    if mask.numel() != total:
        raise ValueError(f"{name} has {mask.numel()} entries, but the lengths call for {total}: {layout}.")
    if dtype is torch.uint8:
        return MaskSource(mask.flatten(), 8 * _starts(sizes))
    if mask.squeeze().dim() > 1 and (lengths.keys[sizes > 0] != mask.shape[-1]).any():
        raise ValueError(f"{name} has shape {tuple(mask.shape)}, whose last axis is not the keys. Pass {layout}.")
    return MaskSource(mask.flatten(), _starts(sizes))


def _starts(sizes: Integers) -> Integers:
    ends: Integers = sizes.cumsum()
    return ends - sizes


def store(
    source: MaskSource, lengths: Lengths, keys: Tensor, shifts: Tensor, memory: Memory, buffer: Tensor | None
) -> CustomMask:
    """Copies the mask, into `buffer` if there is one. Nothing here waits for the GPU."""
    packed = _packed(source.values) if source.values.dtype == torch.bool else source.values
    if buffer is None:
        buffer = memory.store("mask", packed, torch.uint8)
    else:
        send(packed, buffer[: len(packed)])
    starts = _first_hidden_keys(buffer[: len(packed)], source.first_bits, lengths, keys)
    first_bits = memory.upload("first_bits", [source.first_bits], source.first_bits.size, torch.int64)
    return CustomMask(buffer, first_bits, keys, shifts, memory.store("mask_starts", starts, torch.int32))


def _packed(mask: Tensor) -> Tensor:
    """Requests need not start on a byte, since kernels are told their first bits."""
    padded = mask.new_empty(-(-len(mask) // 8) * 8)
    padded[-8:] = False
    torch.ne(mask.view(torch.uint8), 0, out=padded[: len(mask)])  # a view of other bytes may be true without being 1
    return padded.view(torch.int64).mul_(_GATHER_BITS).view(torch.uint8)[7::8]


def _first_hidden_keys(bits: Tensor, first_bits: Integers, lengths: Lengths, keys: Tensor) -> Tensor:
    """For each request, the first key that any query does not see, or else the number of keys."""
    queries = lengths.queries.counts * (lengths.keys > 0)
    request = np.repeat(np.arange(queries.size), queries)
    if not request.size:
        return keys
    row_bit = first_bits[request] + (np.arange(request.size) - _starts(queries)[request]) * lengths.keys[request]
    rows = np.stack((request, row_bit, row_bit >> 3, (1 << (row_bit & 7)) - 1))
    requests, row_bits, row_bytes, earlier_bits = to_device(torch.from_numpy(rows), bits.device)

    # A row's first zero is in its first byte, or else in the next byte that has one. It may lie past the row's end.
    gaps = (bits != 255).cumsum(0, dtype=torch.int32 if len(bits) < 2**31 else torch.int64)
    next_bytes = torch.searchsorted(gaps, gaps[row_bytes], right=True)
    head = bits[row_bytes] | earlier_bits
    is_in_head = head != 255
    byte = head.where(is_in_head, bits[next_bytes.clamp(max=len(bits) - 1)])
    trailing_ones = torch.frexp((byte ^ (byte + 1)).float()).exponent - 1
    hidden = 8 * row_bytes.where(is_in_head, next_bytes) + trailing_ones - row_bits
    return keys.long().scatter_reduce_(0, requests, hidden, "amin")
