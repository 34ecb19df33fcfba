"""FlashMLA's fp8 caches for sparse attention, which keep each key's scales beside it. docs/sparse.md draws them."""

from typing import NamedTuple

VALUE_DIM = 512


class Packing(NamedTuple):
    key_bytes: int  # the cache's last size
    slot_stride: int  # less than that if the scales lie behind all the keys of a page


# By the head size of the keys.
PACKINGS = {576: Packing(key_bytes=656, slot_stride=656), 512: Packing(key_bytes=584, slot_stride=576)}
