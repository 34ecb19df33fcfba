"""Divides a call among SDPA and the tiles."""

import torch
from torch import Tensor

from jitattn.core.problem import Arguments, Problem
from jitattn.families.torch import sdpa, tiles
from jitattn.families.torch.addressing import (
    Address,
    Spans,
    as_rows,
    check_pages,
    check_within,
    column,
    pages_at,
    spans_of,
)

_LENGTHS = ("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "page_table", "cache_batch_idx", "cache_leftpad")


def run(problem: Problem, given: Arguments) -> None:
    if torch.is_autocast_enabled(given.q.device.type):  # it would narrow the float32 products
        with torch.autocast(given.q.device.type, enabled=False):
            return run(problem, given)
    operands = _in_rows(given)
    if all(getattr(operands, name) is None for name in _LENGTHS) and sdpa.attend(
        problem, operands.q, operands.k, operands.v, operands.out, operands.lse
    ):
        return None
    if problem.needs_gradients:
        operands = _widened(operands)
    queries, keys = _spans(problem, operands)
    if problem.device.kind != "cpu":
        problem = _with_true_bounds(problem, operands, queries, keys)
        step = 1 if tiles.has_fixed_shapes(problem) else tiles.requests_at_once(problem)
        for first in range(0, problem.batch, step):
            tiles.attend(problem, operands, queries, keys, slice(first, first + step), problem.max_seqlen_q)
        return None
    _check_lengths(problem, operands, queries, keys)
    query_spans, key_spans = _on_host(queries), _on_host(keys)
    if _attend_as_dense(problem, operands, query_spans, key_spans):
        return None
    for request, (query_span, key_span) in enumerate(zip(query_spans, key_spans, strict=True)):
        if query_span[2] and not _attend_fused(problem, operands, query_span, key_span):
            tiles.attend(problem, operands, queries, keys, slice(request, request + 1), query_span[2])
    return None


def _in_rows(operands: Arguments) -> Arguments:
    """Every tensor of tokens as (rows, slots, heads, dim), which for lse is a single channel."""
    tokens = {name: getattr(operands, name) for name in ("q", "k", "v", "qv", "out")}
    tokens["lse"] = None if operands.lse is None else operands.lse.mT[..., None]
    return operands.replace(**{name: as_rows(tensor) for name, tensor in tokens.items() if tensor is not None})


def _widened(operands: Arguments) -> Arguments:
    """Autograd adds the tiles' shares of a gradient in its tensor's dtype, and would round after each."""
    names = ["sinks"] * (operands.sinks is not None)
    if operands.k.requires_grad or operands.v.requires_grad:
        names += ["q", "k", "v"]
    return operands.replace(**{name: getattr(operands, name).float() for name in names})


def _capacity(operands: Arguments) -> int:
    if not operands.k.shape[0]:
        return 0
    return int(operands.k.shape[1] * (1 if operands.page_table is None else operands.page_table.shape[-1]))


def _spans(problem: Problem, operands: Arguments) -> tuple[Spans, Spans]:
    batch, device = problem.batch, operands.q.device
    queries = spans_of(batch, operands.q.shape[1], operands.cu_seqlens_q, operands.seqused_q, device)
    keys = spans_of(batch, _capacity(operands), operands.cu_seqlens_k, operands.seqused_k, device)
    if operands.cache_batch_idx is not None:
        keys = keys._replace(row=column(operands.cache_batch_idx))
    if operands.cache_leftpad is not None:
        padding = column(operands.cache_leftpad)
        keys = keys._replace(start=padding, length=(keys.length - padding).clamp(min=0))
    return queries, keys


def _with_true_bounds(problem: Problem, operands: Arguments, queries: Spans, keys: Spans) -> Problem:
    """The loops need bounds that no request exceeds, and the caller's may be too low.

    The tensors' sizes are safe. Where the caller's bounds promise to save most of that work, it pays to wait for the
    lengths.
    """
    most_queries, most_keys = operands.q.shape[1], problem.key_capacity
    if tiles.steps(most_queries, most_keys) > 2 * tiles.steps(problem.max_seqlen_q, problem.max_seqlen_k) and not (
        problem.device.kind in ("cuda", "hip") and torch.cuda.is_current_stream_capturing()
    ):
        most_queries, most_keys = torch.cat((queries.length, keys.length), 1).amax(0).tolist()
    return problem.replace(max_seqlen_q=max(most_queries, 1), max_seqlen_k=most_keys)


def _on_host(spans: Spans) -> list[list[int]]:
    return torch.cat(spans, dim=1).tolist()


def _check_lengths(problem: Problem, operands: Arguments, queries: Spans, keys: Spans) -> None:
    for spans, side, names, slots in (
        (queries, "q", "cu_seqlens_q or seqused_q", operands.q.shape[1]),
        (keys, "k", "cu_seqlens_k, seqused_k or cache_seqlens", _capacity(operands)),
    ):
        check_within(names, torch.cat((spans.start, spans.start + spans.length)), 0, slots, f"an offset into {side}")
        check_within(names, spans.length, 0, slots, "a request's length")
    if operands.page_table is not None and operands.page_table.ndim == 1:
        ends = keys.row - (-keys.length // problem.variant.page_size)
        check_within("the offsets of pages", torch.cat((keys.row, ends)), 0, len(operands.page_table), "an entry")
    elif operands.cache_batch_idx is not None:
        rows = len(operands.k if operands.page_table is None else operands.page_table)
        check_within("cache_batch_idx", keys.row, 0, rows - 1, "a row")


def _attend_as_dense(
    problem: Problem, operands: Arguments, query_spans: list[list[int]], key_spans: list[list[int]]
) -> bool:
    """Packed requests of equal lengths through one call of SDPA, if they fit."""
    # Alone, a request of one head may get SDPA's threads inside its products, and so other bits.
    if operands.page_table is not None or problem.heads == 1:
        return False
    for spans in (query_spans, key_spans):
        length = spans[0][2]
        if not length or any(span != [0, index * length, length] for index, span in enumerate(spans)):
            return False

    def dense(tensor: Tensor, spans: list[list[int]]) -> Tensor:
        return torch.unflatten(tensor[0, : len(spans) * spans[0][2]], 0, (len(spans), -1))

    q, out = dense(operands.q, query_spans), dense(operands.out, query_spans)
    lse = None if operands.lse is None else dense(operands.lse, query_spans)
    return sdpa.attend(problem, q, dense(operands.k, key_spans), dense(operands.v, key_spans), out, lse)


def _attend_fused(problem: Problem, operands: Arguments, query_span: list[int], key_span: list[int]) -> bool:
    """One request through SDPA, if it fits."""
    if not sdpa.fits(problem, query_span[2], key_span[2]):
        return False
    at: tuple[slice, slice] | Address
    if operands.page_table is None:
        at = _slices(*key_span)
    else:
        row, start, length = key_span
        slots, page_size = torch.arange(start, start + length)[None], problem.variant.page_size
        at = pages_at(operands.page_table, row, slots // page_size), slots % page_size
        check_pages(at[0], operands.k)
    rows = _slices(*query_span)
    lse = None if operands.lse is None else operands.lse[rows]
    return sdpa.attend(problem, operands.q[rows], operands.k[at], operands.v[at], operands.out[rows], lse)


def _slices(row: int, start: int, length: int) -> tuple[slice, slice]:
    return slice(row, row + 1), slice(start, start + length)
