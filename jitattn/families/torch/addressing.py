"""Finding a request's tokens in a dense, packed or paged tensor, without reading a length on the host."""

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

# Indexes the first two axes of a (rows, slots, heads, dim) tensor.
Address: TypeAlias = tuple[Tensor, Tensor]


class Spans(NamedTuple):
    """Request b has `length[b]` tokens, from slot `start[b]` of row `row[b]`. Each is an int64 column."""

    row: Tensor
    start: Tensor
    length: Tensor

    def of(self, requests: slice) -> "Spans":
        return Spans(self.row[requests], self.start[requests], self.length[requests])


def column(values: Tensor) -> Tensor:
    return values.long()[:, None]


def as_rows(tensor: Tensor) -> Tensor:
    """Packed tokens are a batch of one row."""
    return tensor[None] if tensor.ndim == 3 else tensor


def spans_of(batch: int, slots: int, offsets: Tensor | None, lengths: Tensor | None, device: torch.device) -> Spans:
    """Requests that are packed at `offsets`, or else have a row of `slots` each. `lengths` overrules either's."""
    zeros = torch.zeros(batch, 1, dtype=torch.int64, device=device)
    if offsets is None:
        spans = Spans(torch.arange(batch, device=device)[:, None], zeros, zeros + slots)
    else:
        spans = Spans(zeros, column(offsets[:-1]), column(offsets.diff()))
    return spans if lengths is None else spans._replace(length=column(lengths))


def address(row: Tensor, slot: Tensor, wanted: Tensor, page_table: Tensor | None = None, page_size: int = 0) -> Address:
    """Where the wanted tokens lie. The others get the first slot of the tensor, whatever their row or page may be."""
    row, slot = row.where(wanted, 0), slot.where(wanted, 0)
    if page_table is None:
        return row, slot
    return pages_at(page_table, row, slot // page_size).long().where(wanted, 0), slot % page_size


def pages_at(page_table: Tensor, row: Tensor | int, entry: Tensor) -> Tensor:
    return page_table[row, entry] if page_table.ndim == 2 else page_table[row + entry]


def check_pages(pages: Tensor, cache: Tensor) -> None:
    check_within("page_table", pages, 0, len(cache) - 1, "a page in use")


def read(source: Tensor, at: Address, wanted: Tensor) -> Tensor:
    """The wanted tokens in float32, and zeros for the others, whose memory may hold NaN."""
    return source[at].float().masked_fill_(~wanted[..., None, None], 0)


def write(target: Tensor, at: Address, wanted: Tensor, values: Tensor) -> None:
    """`target[at] = values` for the wanted tokens alone.

    Selecting them would read their number on the host. So every other token repeats the write of a wanted one or, if
    there is none, writes back what its slot holds.
    """
    wanted, values = wanted.flatten(), values.flatten(0, wanted.ndim - 1).to(target.dtype)
    row, slot = at[0].flatten(), at[1].flatten()
    chosen = wanted.int().argmax(0, keepdim=True)
    repeated = values[chosen].where(wanted[chosen], target[row[chosen], slot[chosen]])
    # Each of equal writes would get the slot's whole gradient.
    is_chosen = torch.arange(len(wanted), device=wanted.device) == chosen
    repeated = repeated.where(is_chosen[:, None, None], repeated.detach())
    target[row.where(wanted, row[chosen]), slot.where(wanted, slot[chosen])] = values.where(
        wanted[:, None, None], repeated
    )


def check_within(name: str, values: Tensor, least: int, most: int, what: str) -> None:
    """For a CPU, where reading lengths costs nothing, and where a negative index would wrap around in silence."""
    if values.numel() and not least <= int(values.min()) <= int(values.max()) <= most:
        bad = int(values.min()) if values.min() < least else int(values.max())
        raise ValueError(f"By {name}, {what} is {bad}, but must be from {least} to {most}.")
