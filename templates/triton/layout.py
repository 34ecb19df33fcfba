# Where things lie: rows in tensors, slots in pages, and tiles in a batch of requests.
# ruff: noqa: F821
from collections import namedtuple

import triton
import triton.language as tl

# A tensor of (batch, token, head, channel), with strides in bytes. A packed one has a batch stride of 0,
# and a paged one has pages for a batch.
Strided = namedtuple("Strided", "base batch_stride token_stride head_stride")

# One request's row of a page table. `slot // size` is `slot * multiplier >> 31 >> shift`.
Pages = namedtuple("Pages", "numbers size multiplier shift")

# A batch of requests, of `seqlen` tokens each unless there is a `cu_seqlens`. Each token has `group` rows, and each
# request's rows are divided into tiles. `tiles_per_request` is 0 if requests take only as many tiles as they fill.
Tiling = namedtuple("Tiling", "batch seqlen cu_seqlens group tiles_per_request")


@triton.jit
def present(pointer):
    """An optional tensor that was not given is a null pointer."""
    return pointer.to(tl.int64) != 0


@triton.jit
def load_or(pointer, index, default):
    value = default
    if present(pointer):
        value = tl.load(pointer + index)
    return value


@triton.jit
def row_address(tensor, batch, token, head):
    """Strides have 64 bits. An unsigned index multiplies with one in half the instructions."""
    offset = head.to(tl.uint32) * tensor.head_stride + batch.to(tl.uint32) * tensor.batch_stride
    offset += token.to(tl.uint32) * tensor.token_stride
    address = tensor.base.to(tl.pointer_type(tl.uint8)) + offset
    if tensor.base.dtype.element_ty == tl.uint8:
        address = tl.multiple_of(address, FP8_ALIGNMENT)  # a parameter can promise only 16
    return address.to(tensor.base.dtype)


@triton.jit
def is_same_tensor(a, b):
    same_strides = (a.batch_stride == b.batch_stride) & (a.token_stride == b.token_stride)
    return (a.base.to(tl.int64) == b.base.to(tl.int64)) & same_strides & (a.head_stride == b.head_stride)


@triton.jit
def load_rows(addresses, wanted, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """Rows that are not wanted, and channels from SIZE on, are zeros: memory there may hold NaN, or not exist."""
    channels = tl.arange(0, PADDED)[None, :]
    return tl.load(addresses[:, None] + channels, wanted[:, None] & (channels < SIZE), other=0)


@triton.jit
def store_rows(addresses, rows, wanted, SIZE: tl.constexpr):
    channels = tl.arange(0, rows.shape[1])[None, :]
    tl.store(addresses[:, None] + channels, rows, wanted[:, None] & (channels < SIZE))


@triton.jit
def find_slots(pages, slots, wanted):
    """Each slot's page, and its offset there. Entries of the table that are not wanted may be stale."""
    entries = tl.umulhi(2 * slots.to(tl.uint32), pages.multiplier.to(tl.uint32)) >> pages.shift.to(tl.uint32)
    return tl.load(pages.numbers + entries.to(tl.int32), wanted, other=0), slots - entries.to(tl.int32) * pages.size


@triton.jit
def tokens_of(tiling, request):
    """The request's first token, and how many it has."""
    first, count = 0, tiling.seqlen
    if present(tiling.cu_seqlens):
        first = tl.load(tiling.cu_seqlens + request)
        count = tl.load(tiling.cu_seqlens + request + 1) - first
    return first, count


@triton.jit
def keys_of(tiling, seqused_k, cache_leftpad, request):
    """The same, without the padding on either side."""
    first, count = tokens_of(tiling, request)
    padding = load_or(cache_leftpad, request, 0)
    return first + padding, load_or(seqused_k, request, count) - padding


@triton.jit
def last_to_start(tiling, target, granule, padding):
    """The last request b for which `its first row // granule + padding * b` is at most `target`, or else 0."""
    request, beyond = 0, tiling.batch
    while beyond - request > 1:
        middle = (request + beyond) // 2
        reached = tl.load(tiling.cu_seqlens + middle) * tiling.group // granule + padding * middle <= target
        request, beyond = tl.where(reached, middle, request), tl.where(reached, beyond, middle)
    return request


@triton.jit
def find_extra_tile(tiling, extra, tile_rows):
    """As `find_tile`, for what requests have beyond `tiles_per_request`.

    Such a tile is the extra one of number (its first row in the batch) // tile_rows.
    """
    request = last_to_start(tiling, extra * tile_rows, 1, 0)
    tile = (extra * tile_rows - tl.load(tiling.cu_seqlens + request) * tiling.group + tile_rows - 1) // tile_rows
    return request, tl.where(tile < tiling.tiles_per_request, -1, tile * tile_rows)


@triton.jit
def find_tile(tiling, tile, tile_rows):
    """The tile's request, and its first row within that. The row may lie outside the request, on either side."""
    if tiling.tiles_per_request > 0:
        request = tile // tiling.tiles_per_request
        first_tile = request * tiling.tiles_per_request
    else:
        # Request b starts at tile cu_seqlens[b] * group // tile_rows + b, which leaves room for each part-filled tile.
        request = last_to_start(tiling, tile, tile_rows, 1)
        first_tile = tl.load(tiling.cu_seqlens + request) * tiling.group // tile_rows + request
    return request, (tile - first_tile) * tile_rows
