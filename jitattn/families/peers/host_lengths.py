"""For libraries that read lengths on the host. They are given only rows that see a key, and keys that a row sees.

So nothing rests on how they treat padding, empty requests, more queries than keys, or pages that a server has freed.
"""

from collections.abc import Callable, Iterator, Sequence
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


def _spans(batch: int, capacity: int, *tensors: Tensor | None) -> Iterator[Span]:
    """Takes the offsets, the lengths, the rows and the left padding."""
    offsets, lengths, rows, padding = (tensor if tensor is None else tensor.tolist() for tensor in tensors)
    for b in range(batch):
        row, start, stop = (0, offsets[b], offsets[b + 1]) if offsets else (b, 0, capacity)
        slots = range(start, start + lengths[b] if lengths else stop)
        yield Span(rows[b] if rows else row, slots[padding[b] :] if padding else slots)


def _requests(problem: Problem, operands: Arguments) -> list[Request]:
    """The diagonal ends at the last query and the last key, so cutting off the first of either does not move it."""
    requests = []
    query_spans = _spans(problem.batch, operands.q.shape[-3], operands.cu_seqlens_q, operands.seqused_q, None, None)
    of_keys = operands.cu_seqlens_k, operands.seqused_k, operands.cache_batch_idx, operands.cache_leftpad
    key_spans = _spans(problem.batch, problem.key_capacity, *of_keys)
    for (query_row, queries), (key_row, keys) in zip(query_spans, key_spans, strict=True):
        if not queries or not keys:
            continue
        if problem.window_right >= 0:
            queries = queries[-(len(keys) + problem.window_right) :]
        if problem.window_left >= 0:
            keys = keys[-(len(queries) + problem.window_left) :]
        requests.append(Request(Span(query_row, queries), Span(key_row, keys)))
    return requests
