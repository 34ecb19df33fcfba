"""A custom mask is a `mask_mod` that reads packed bits, with the key of each request before which it hides nothing."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitattn.api.wrappers.lengths import Integers, Lengths
from jitattn.api.wrappers.memory import Memory

# Eight bools, read as one little-endian word and multiplied by this, line up in the top byte.
_GATHER_BITS = 0x0102040810204080

# Where each byte has its lowest zero. Without one, it is past the keys of any request.
_FIRST_ZEROS = np.array([*((byte ^ (byte + 1)).bit_length() - 1 for byte in range(255)), 2**60], np.int64)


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
    return (lengths.queries * lengths.keys + 7) >> 3


def source_of(
    custom_mask: object, packed_custom_mask: object, lengths: Lengths, may_be_longer: bool
) -> MaskSource | None:
    """The packed mask rules, as in FlashInfer. Servers that use graphs pass the whole of a fixed buffer."""
    if packed_custom_mask is not None:
        name, mask, dtype, sizes = "packed_custom_mask", packed_custom_mask, torch.uint8, packed_sizes(lengths)
        layout = "ceil(queries * keys / 8) bytes for each request, each starting on a new byte"
    elif custom_mask is not None:
        name, mask, dtype, sizes = "custom_mask", custom_mask, torch.bool, lengths.queries * lengths.keys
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
    packed = packed_bits(source.values) if source.values.dtype == torch.bool else source.values
    if buffer is None:
        buffer = bits = memory.store("mask", packed, torch.uint8)
    else:
        memory.send(packed, buffer, packed.numel())
        bits = buffer[: packed.numel()]
    starts = _first_hidden_keys(bits, source.first_bits, lengths, keys, memory)
    first_bits = memory.target("first_bits", lengths.size, torch.int64)
    memory.write(source.first_bits.tobytes(), first_bits, 0, source.first_bits.nbytes)
    starts = memory.target("mask_starts", lengths.size, torch.int32).copy_(starts)
    return CustomMask(buffer, first_bits, keys, shifts, starts)


def packed_bits(mask: Tensor) -> Tensor:
    """Requests need not start on a byte, since kernels are told their first bits."""
    ones = mask.view(torch.uint8).ne(0)  # a view of other bytes may be true without being 1
    if spare := -ones.numel() % 8:
        ones = torch.constant_pad_nd(ones, (0, spare))
    return ones.view(torch.int64).mul_(_GATHER_BITS).view(torch.uint8)[7::8]


def _first_hidden_keys(bits: Tensor, first_bits: Integers, lengths: Lengths, keys: Tensor, memory: Memory) -> Tensor:
    """For each request, the first key that any query does not see, or else the number of keys.

    A row's first zero is in its first byte, or else in the next byte that has one. It may lie past the row's end. Both
    bytes of all rows are looked at together, since each operation on a GPU costs the host more than its work does.
    """
    key_counts, size = lengths.keys, bits.numel()
    queries = lengths.queries * (key_counts > 0)
    request = np.arange(queries.size).repeat(queries)
    if not (rows := request.size):
        return keys
    row_bit = (first_bits - _starts(queries) * key_counts)[request] + np.arange(rows) * key_counts[request]
    row_byte = row_bit >> 3
    # The bits that do not count: those before the row, and all of a next byte that is no later than the first.
    ignored = (1 << (row_bit & 7)) - 1, (row_byte == size - 1) * 255
    joined = np.concatenate(
        (row_byte, row_byte, *ignored, row_bit, row_bit, request, request, key_counts, _FIRST_ZEROS)
    )
    sent = torch.empty(joined.size, dtype=torch.int64, device=memory.device)
    memory.write(joined.tobytes(), sent, 0, joined.nbytes)
    places, masks, row_bits, requests, firsts, first_zeros = sent.split_with_sizes(
        (*(2 * rows,) * 4, lengths.size, 256)
    )

    gaps = bits.ne(255).cumsum(0, dtype=torch.int32 if size < 2**31 else torch.int64)
    heads, nexts = places.split_with_sizes((rows, rows))
    torch.searchsorted(gaps[:-1], gaps.index_select(0, heads), right=True, out=nexts)  # the last byte, if there is none
    zeros = first_zeros.index_select(0, masks.bitwise_or_(bits.index_select(0, places)))
    return firsts.scatter_reduce_(0, requests, zeros.add_(places, alpha=8).sub_(row_bits), "amin")
