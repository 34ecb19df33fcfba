"""Causal attention in which spans of a prompt, such as its images, also see ahead to their own ends.

Each request is cut at its spans, and the pieces become requests over the same pages. One call takes the causal pieces
and another the spans, so no mask is evaluated and no further kernel is needed.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitattn.api.flash import flash_attn_varlen_func

Spans = Sequence[tuple[int, int]]  # the first and last position of each; they do not overlap


class Pieces(NamedTuple):
    requests: Tensor
    offsets: Tensor  # of their queries
    causal_queries: Tensor
    two_way_queries: Tensor
    keys: Tensor


def _cut(spans: Spans, begin: int, end: int) -> Iterator[tuple[int, int, bool]]:
    for first, last in sorted(spans):
        start, stop = max(first, begin), min(last + 1, end)
        if stop - start > 1:  # a span's last token sees what a causal one does
            yield from ((begin, start, False), (start, stop, True))
            begin = stop
    yield begin, end, False


def pieces_of(
    spans: Mapping[int, Spans], offsets: list[int], host_lengths: list[int], lengths: Tensor
) -> Pieces | None:
    """None if no query sees ahead. `host_lengths` may overstate a decode's, so keys are counted from `lengths`."""
    rows = []
    for request, (offset, next_offset, end) in enumerate(zip(offsets, offsets[1:], host_lengths, strict=False)):
        for start, stop, two_way in _cut(spans.get(request, ()), end - (next_offset - offset), end):
            if queries := stop - start:
                rows.append(
                    (request, next_offset - (end - start), queries * (not two_way), queries * two_way, end - stop)
                )
    if not any(row[3] for row in rows):
        return None
    table = torch.tensor(list(zip(*rows, (0, offsets[-1], 0, 0, 0), strict=True)), dtype=torch.int32)
    table = table.pin_memory().to(lengths.device, non_blocking=True) if lengths.is_cuda else table
    requests, _, causal_queries, two_way_queries, later = table[:, :-1]
    return Pieces(requests, table[1], causal_queries, two_way_queries, lengths[requests] - later)


def attend(q: Tensor, k: Tensor, v: Tensor, pieces: Pieces, page_table: Tensor, left: int, **options: Any) -> None:
    """`options` has `out`. The window of `left` keys holds within a span too."""
    options |= {"page_table": page_table[pieces.requests], "seqused_k": pieces.keys}
    for queries, causal in ((pieces.causal_queries, True), (pieces.two_way_queries, False)):
        flash_attn_varlen_func(
            q, k, v, pieces.offsets, None, seqused_q=queries, causal=causal, window_size=(left, -1), **options
        )
