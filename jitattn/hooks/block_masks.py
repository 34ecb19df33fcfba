"""Block masks: a `mask_mod`, with a table that tells kernels which blocks of keys to skip and which need no mask."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from jitattn.core.log import warn_once
from jitattn.core.problem import SOME_HIDDEN, SOME_VISIBLE, BlockGrid
from jitattn.core.scalars import count
from jitattn.hooks.eager import run
from jitattn.hooks.trace.tracer import bind

BlockSize: TypeAlias = int | tuple[int, int]  # of positions and of keys
DeviceLike: TypeAlias = torch.device | str | int | None

_AXES = ("requests", "heads")
_LEAST_BLOCK = 16
_PAIRS_AT_ONCE = 1 << 24


class BlockMask:
    """Made by `create_block_mask`, `strided_block_mask` or `BlockMask.from_blocks`.

    Rows stand for the queries' positions among the keys, so a square mask serves every request up to its length, in
    prefill and in cached decoding.
    """

    def __init__(self, mask_mod: Callable[..., Any], states: Tensor, grid: BlockGrid) -> None:
        self.mask_mod, self._states, self._grid = mask_mod, states.contiguous(), grid
        self._made_from, self._kept_alive = _fingerprint(mask_mod)  # or a new tensor might get an old one's address

    @classmethod
    def from_blocks(
        cls, blocks: Tensor, block_size: BlockSize = 128, seq_lengths: tuple[int, int] | None = None
    ) -> "BlockMask":
        """Keeps the whole of each block that is true in `blocks`, which is ([[batch,] heads,] rows, columns).

        `seq_lengths`, the numbers of queries and keys, is needed only if they differ.
        """
        if not isinstance(blocks, Tensor) or blocks.dtype != torch.bool:
            found = f"dtype {blocks.dtype}" if isinstance(blocks, Tensor) else f"type {type(blocks).__name__}"
            raise TypeError(f"blocks has {found}, but must be a tensor of torch.bool.")
        if not 2 <= blocks.ndim <= 4 or not blocks.numel():
            raise ValueError(f"blocks has shape {tuple(blocks.shape)}, but must be ([[batch,] heads,] rows, columns).")
        (rows, columns), shifts = blocks.shape[-2:], shifts_of("block_size", block_size)
        if seq_lengths is None:
            seq_lengths = (min(rows << shifts[0], columns << shifts[1]),) * 2
        if not isinstance(seq_lengths, Sequence) or len(seq_lengths) != 2:
            raise TypeError(f"seq_lengths is {seq_lengths!r}, but must be a pair: (queries, keys).")
        queries, keys = (_positive("seq_lengths", length) for length in seq_lengths)
        grid = grid_of(queries, keys, *shifts)
        if (rows, columns) != _table_shape(grid):
            raise ValueError(
                f"blocks has {rows} rows and {columns} columns, but {queries} queries and {keys} keys take "
                f"{_table_shape(grid)} in blocks of {block_size}. Pass seq_lengths=(queries, keys)."
            )
        states = _states_of(blocks, ~blocks)[(None,) * (4 - blocks.ndim)]
        return cls(BlockLookup(states, grid), states, grid)

    @property
    def blocks(self) -> Tensor:
        """Whether each block has a visible pair: (batch or 1, heads or 1, rows, columns)."""
        return (self._states & SOME_VISIBLE).bool()

    def __repr__(self) -> str:
        block_size = (1 << self._grid.row_shift, 1 << self._grid.key_shift)
        return f"BlockMask(blocks={tuple(self._states.shape)}, block_size={block_size}, device='{self._states.device}')"

    def _table(self) -> tuple[Tensor, BlockGrid]:
        """Runs at every call. A table that may be out of date is overruled, so that `mask_mod` alone decides."""
        if _fingerprint(self.mask_mod)[0] == self._made_from:
            return self._states, self._grid
        warn_once(
            "A block mask's mask_mod, or something that it reads, has changed since the mask was made, so no block "
            "is skipped. Call create_block_mask again."
        )
        return self._states, self._grid._replace(forced_state=SOME_VISIBLE | SOME_HIDDEN)


class BlockLookup:
    def __init__(self, states: Tensor, grid: BlockGrid) -> None:
        self.states, self.first_position = states, grid.first_position
        self.row_shift, self.key_shift = grid.row_shift, grid.key_shift
        self.rows = states.shape[2]
        self.per_request, self.per_head = int(states.shape[0] > 1), int(states.shape[1] > 1)

    def state(self, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        row = (q_idx - self.first_position) >> self.row_shift
        row = torch.where(row < 0, self.rows, row)  # outside the table, where a negative index would wrap around
        return self.states[b * self.per_request, h * self.per_head, row, kv_idx >> self.key_shift]

    def __call__(self, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return self.state(b, h, q_idx, kv_idx) == 1


def _fingerprint(mask_mod: Callable[..., Any]) -> tuple[object, tuple[Tensor, ...]]:
    """All that the host can know of what the function reads, and its tensors. Inference tensors count no writes."""
    if isinstance(mask_mod, BlockLookup):
        return mask_mod, ()
    bound = bind(None, (mask_mod,))
    tensors = [
        (each.data_ptr(), each.shape, each.stride(), each.is_inference() or each._version) for each in bound.tensors
    ]
    return (bound.number, bound.numbers, tensors), bound.tensors


def check_sharing(mask_mod: Callable[..., Any], made_for: Sequence[int], batch: int, heads: int) -> None:
    """A table for one request or head serves them all, unless the function tells them apart."""
    for size, wanted, name, index, axis in zip(made_for, (batch, heads), "BH", "bh", _AXES, strict=True):
        if size not in (1, wanted):
            raise ValueError(f"block_mask is for {size} {axis}, but the call has {wanted}. Make it for {wanted}.")
        if size < wanted and not isinstance(mask_mod, BlockLookup) and bind(None, (mask_mod,)).hooks.reads(index):
            raise ValueError(
                f"block_mask was made with {name}=1, but its mask_mod depends on {index}, and the call has {wanted} "
                f"{axis}. Make it with {name}={wanted}."
            )


def create_block_mask(
    mask_mod: Callable[..., Any],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: DeviceLike = None,
    BLOCK_SIZE: BlockSize = 128,
) -> BlockMask:
    """Evaluates `mask_mod` for every pair, with the arguments of FlexAttention's function of this name.

    `B` or `H` is None if all requests or all heads share the mask. `device` is by default that of the tensors that
    `mask_mod` reads, or else the current GPU. Make the mask again after changing anything that `mask_mod` reads.
    """
    bound = bind(None, (mask_mod,))
    for name, size, index, axis in zip("BH", (B, H), "bh", _AXES, strict=True):
        if size is None and bound.hooks.reads(index):
            raise ValueError(f"{name} is None, but mask_mod depends on {index}. Pass the number of {axis}.")
    batch, heads = _positive("B", 1 if B is None else B), _positive("H", 1 if H is None else H)
    batch, heads = batch if bound.hooks.reads("b") else 1, heads if bound.hooks.reads("h") else 1
    queries, keys = _positive("Q_LEN", Q_LEN), _positive("KV_LEN", KV_LEN)
    grid = grid_of(queries, keys, *shifts_of("BLOCK_SIZE", BLOCK_SIZE))
    device = _device(bound.tensors[0].device if device is None and bound.tensors else device)
    for name, tensor in zip(bound.names, bound.tensors, strict=True):
        if tensor.device != device:
            raise ValueError(f"device is {device}, but mask_mod reads {name}, which is on {tensor.device}.")

    states = torch.empty(batch, heads, *_table_shape(grid), dtype=torch.uint8, device=device)
    rows_at_once = max(_PAIRS_AT_ONCE // (batch * heads * keys) >> grid.row_shift, 1)
    for row in range(0, states.shape[2], rows_at_once):
        first = grid.first_position + (row << grid.row_shift)
        positions = range(first, min(first + (rows_at_once << grid.row_shift), keys))
        states[:, :, row : row + rows_at_once] = _states_at(mask_mod, (batch, heads), positions, grid, device)
    return BlockMask(mask_mod, states, grid)


def strided_block_mask(
    length: int,
    local_blocks: int,
    vertical_stride: int,
    block_size: int = 64,
    *,
    heads: int | None = None,
    device: DeviceLike = None,
) -> BlockMask:
    """A query keeps its own block and those just before it, `local_blocks` in all, and every `vertical_stride`th
    earlier one. With `heads`, each head's vertical blocks are shifted, as in Phi-3-small. Use it with `causal=True`.
    """
    local, stride = _positive("local_blocks", local_blocks), _positive("vertical_stride", vertical_stride)
    heads = _positive("heads", 1 if heads is None else heads)
    shift, _ = shifts_of("block_size", count("block_size", block_size))
    column = torch.arange(-(-_positive("length", length) >> shift), device=_device(device))
    behind = column[:, None] - column
    offsets = torch.arange(heads, device=column.device)[:, None, None] * max(stride // heads, 1)
    vertical = (column + offsets + 1) % stride == 0
    return BlockMask.from_blocks((behind >= 0) & ((behind < local) | vertical), block_size)


def _states_at(
    mask_mod: Callable[..., Any], leading: tuple[int, int], positions: range, grid: BlockGrid, device: torch.device
) -> Tensor:
    """The states of the rows of blocks that hold these positions."""
    axes = (*map(range, leading), positions, range(grid.end_key))
    indices = [torch.arange(axis.start, axis.stop, dtype=torch.int32, device=device) for axis in axes]
    with torch.no_grad():
        kept, outside = run(
            mask_mod, *(index.view(-1, *(1,) * (3 - at))[(None,) * at] for at, index in enumerate(indices))
        )
    # A block with a read outside a tensor is left to the kernel, which alone knows whether that pair is visible.
    some = (kept, ~kept) if outside is None else (kept | outside, ~kept | outside)
    return _states_of(*(_any_in_block(pairs.expand(*map(len, axes)), grid) for pairs in some))


def _any_in_block(pairs: Tensor, grid: BlockGrid) -> Tensor:
    rows, keys = 1 << grid.row_shift, 1 << grid.key_shift
    whole = pad(pairs, (0, -pairs.shape[3] % keys, 0, -pairs.shape[2] % rows))
    return whole.reshape(*whole.shape[:2], -1, rows, whole.shape[3] // keys, keys).any(5).any(3)


def _states_of(some_visible: Tensor, some_hidden: Tensor) -> Tensor:
    return some_visible.to(torch.uint8) * SOME_VISIBLE + some_hidden.to(torch.uint8) * SOME_HIDDEN


def grid_of(queries: int, keys: int, row_shift: int, key_shift: int) -> BlockGrid:
    start = keys - queries
    return BlockGrid(first_position=start, end_position=keys, end_key=keys, row_shift=row_shift, key_shift=key_shift)


def _table_shape(grid: BlockGrid) -> tuple[int, int]:
    return -((grid.first_position - grid.end_position) >> grid.row_shift), -(-grid.end_key >> grid.key_shift)


def _positive(name: str, value: object) -> int:
    if not (number := count(name, value)):
        raise ValueError(f"{name} is 0, but must be positive.")
    return number


def shifts_of(name: str, block_size: object) -> tuple[int, int]:
    sides = block_size if isinstance(block_size, Sequence) else (block_size, block_size)
    sizes = [int(side) if isinstance(side, numbers.Integral) else 0 for side in sides]
    if len(sizes) != 2 or any(size & (size - 1) or not _LEAST_BLOCK <= size < 2**30 for size in sizes):
        raise ValueError(
            f"{name} is {block_size!r}, but must be a power of two from {_LEAST_BLOCK} on, or a pair of them."
        )
    return sizes[0].bit_length() - 1, sizes[1].bit_length() - 1


def _device(given: DeviceLike) -> torch.device:
    return torch.empty(0, device=("cuda" if torch.cuda.is_available() else "cpu") if given is None else given).device
