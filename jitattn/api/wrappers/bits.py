"""Packs masks for callers, eight entries to a byte."""

import torch
from torch import Tensor

from jitattn.api.wrappers.arguments import one_of
from jitattn.api.wrappers.custom_masks import packed_bits
from jitattn.api.wrappers.lengths import check_index_tensor, joined_ranges, offsets_of


def packbits(x: Tensor, bitorder: str = "big") -> Tensor:
    """As `numpy.packbits`. A `packed_custom_mask` needs "little"."""
    entries = torch.constant_pad_nd(x.flatten().bool(), (0, -x.numel() % 8))
    if one_of("bitorder", bitorder, ("big", "little")) == "big":
        entries = entries.view(-1, 8).flip(1).flatten()
    return packed_bits(entries).contiguous() if len(entries) else entries.byte()


def segment_packbits(x: Tensor, indptr: Tensor, bitorder: str = "big") -> tuple[Tensor, Tensor]:
    """Each segment starts on a new byte. Also returns the segments' offsets in bytes."""
    offsets = check_index_tensor("indptr", indptr).to(x.device, torch.int64)
    counts = offsets.diff()
    byte_offsets = offsets_of((counts + 7) // 8)
    spread = x.new_zeros(8 * int(byte_offsets[-1]), dtype=torch.bool)
    spread[joined_ranges(8 * byte_offsets[:-1], counts)] = x[int(offsets[0]) : int(offsets[-1])].bool()
    return packbits(spread, bitorder), byte_offsets.to(indptr.device, torch.int32)
