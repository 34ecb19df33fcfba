"""For libraries that plan on the host. They are given only rows that see a key, and keys that a row sees.

So nothing rests on how they treat padding, empty requests, more queries than keys, or pages that a server has freed.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from jitattn.core.errors import JitAttnError
from jitattn.core.problem import Arguments, Problem
from jitattn.families.peers import results


class Span(NamedTuple):
    """Some tokens of a request, in a row of a tensor or of the page table. A packed tensor is one row."""

    row: int
    slots: range


class Request(NamedTuple):
    queries: Span
    keys: Span


# Takes the requests' queries, packed. Gives out (tokens, heads, dim), and a natural lse (tokens, heads).
Attend: TypeAlias = Callable[[Problem, Arguments, Tensor, list[Request]], tuple[Tensor, Tensor]]


def run(attend: Attend, problem: Problem, operands: Arguments) -> None:
    if operands.q.is_cuda and torch.cuda.is_current_stream_capturing():
        raise JitAttnError(
            "The flashinfer and xformers backends read lengths on the host, so a CUDA graph cannot capture them. "
            "Run eagerly, or use another JITATTN_BACKEND."
        )
    out, lse = results.without_keys(operands)
    if requests := _requests(problem, operands):
        at = addresses([request.queries for request in requests], operands.q)
        out[at], lse[at] = attend(problem, operands, operands.q[at], requests)
    results.deliver(operands, out, lse)


def addresses(spans: Sequence[Span], tensor: Tensor) -> tuple[Tensor, ...]:
    """Indexes the spans' tokens in a dense tensor, as (rows, slots), or in a packed one, as (slots,)."""
    rows, starts, counts = torch.tensor([(row, slots.start, len(slots)) for row, slots in spans]).T
    span = torch.repeat_interleave(counts)
    slots = torch.arange(len(span)) + (starts + counts - counts.cumsum(0))[span]
    return tuple(axis.to(tensor.device) for axis in (rows[span], slots)[4 - tensor.ndim :])


def _spans(batch: int, capacity: int, offsets: Tensor | None, lengths: Tensor | None) -> list[Span]:
    if offsets is None:
        spans = [Span(row, range(capacity)) for row in range(batch)]
    else:
        spans = [Span(0, range(start, stop)) for start, stop in pairwise(offsets.tolist())]
    if lengths is None:
        return spans
    return [
        Span(row, range(slots.start, slots.start + length))
        for (row, slots), length in zip(spans, lengths.tolist(), strict=True)
    ]


def _key_spans(problem: Problem, operands: Arguments) -> list[Span]:
    spans = _spans(problem.batch, problem.key_capacity, operands.cu_seqlens_k, operands.seqused_k)
    if operands.cache_batch_idx is not None:
        spans = [Span(row, span.slots) for span, row in zip(spans, operands.cache_batch_idx.tolist(), strict=True)]
    if operands.cache_leftpad is not None:
        spans = [
            Span(row, slots[pad:]) for (row, slots), pad in zip(spans, operands.cache_leftpad.tolist(), strict=True)
        ]
    return spans


def _requests(problem: Problem, operands: Arguments) -> list[Request]:
    """The diagonal ends at the last query and the last key, so cutting off the first of either does not move it."""
    requests = []
    query_spans = _spans(problem.batch, operands.q.shape[-3], operands.cu_seqlens_q, operands.seqused_q)
    for (query_row, queries), (key_row, keys) in zip(query_spans, _key_spans(problem, operands), strict=True):
        if not queries or not keys:
            continue
        if problem.window_right >= 0:
            queries = queries[-(len(keys) + problem.window_right) :]
        if problem.window_left >= 0:
            keys = keys[-(len(queries) + problem.window_left) :]
        requests.append(Request(Span(query_row, queries), Span(key_row, keys)))
    return requests
