"""Writes new tokens into a cache, and rotates them and the queries."""

from typing import NamedTuple

import torch
from torch import Tensor

from jitattn.core.problem import Arguments, Problem
from jitattn.families.torch.addressing import address, check_pages, check_within, write


class _Tokens(NamedTuple):
    """For each token of a dense or packed tensor, in the order of its rows."""

    request: Tensor
    place: Tensor  # within the request
    live: Tensor  # not padding


def run(problem: Problem, operands: Arguments) -> None:
    k, v, offsets, table = operands.k, operands.v, operands.cu_seqlens_k_new, operands.page_table
    operands.new_seqlens.copy_(operands.cache_seqlens + (k.shape[1] if offsets is None else offsets.diff()))
    tokens = _tokens(k, offsets)
    row = tokens.request if operands.cache_batch_idx is None else operands.cache_batch_idx[tokens.request].long()
    slot = operands.cache_seqlens[tokens.request] + tokens.place
    if problem.device.kind == "cpu":
        _check_slots(operands, row[tokens.live], slot[tokens.live])

    k, v = k.flatten(0, -3), v.flatten(0, -3)
    if operands.q is not None:
        k = _rotated(problem, operands, k, tokens)
        queries = _tokens(operands.q, operands.cu_seqlens_q)
        if problem.variant.mask == "full":
            queries = queries._replace(place=torch.zeros_like(queries.place))
        operands.rotated_q.copy_(_rotated(problem, operands, operands.q.flatten(0, -3), queries).view_as(operands.q))
    if len(k) and operands.k_cache.numel():
        at = address(row, slot, tokens.live, table, problem.variant.page_size)
        if problem.device.kind == "cpu" and table is not None:
            check_pages(at[0], operands.k_cache)
        write(operands.k_cache, at, tokens.live, k)
        write(operands.v_cache, at, tokens.live, v)


def _tokens(tensor: Tensor, offsets: Tensor | None) -> _Tokens:
    token = torch.arange(tensor.shape[:-2].numel(), device=tensor.device)
    if offsets is None:
        length = max(tensor.shape[1], 1)
        return _Tokens(token // length, token % length, torch.ones_like(token, dtype=torch.bool))
    request = torch.searchsorted(offsets[1:-1].long(), token, right=True)
    return _Tokens(request, token - offsets[request], (offsets[0] <= token) & (token < offsets[-1]))


def _check_slots(operands: Arguments, row: Tensor, slot: Tensor) -> None:
    cache, table = operands.k_cache, operands.page_table
    rows, slots = cache.shape[:2] if table is None else (len(table), table.shape[1] * cache.shape[1])
    check_within("cache_batch_idx", row, 0, rows - 1, "a row")
    check_within("cache_seqlens", slot, 0, slots - 1, "a new token's slot")


def _rotated(problem: Problem, operands: Arguments, heads: Tensor, tokens: _Tokens) -> Tensor:
    """Takes (tokens, heads, dim), and gives the same in float32."""
    assert operands.rotary_cos is not None and operands.rotary_sin is not None
    starts = operands.cache_seqlens if operands.rotary_seqlens is None else operands.rotary_seqlens
    position = (starts[tokens.request] + tokens.place).where(tokens.live, 0)
    if problem.device.kind == "cpu":
        check_within(
            "cache_seqlens or rotary_seqlens", position, 0, len(operands.rotary_cos) - 1, "a row of rotary_cos"
        )
    cos, sin = operands.rotary_cos[position, None].float(), operands.rotary_sin[position, None].float()
    rotary_dim = 2 * cos.shape[-1]
    turning, rest = heads[..., :rotary_dim].float(), heads[..., rotary_dim:].float()
    axis = -1 if problem.rotary_interleaved else -2
    x, y = torch.unflatten(turning, -1, (-1, 2) if problem.rotary_interleaved else (2, -1)).unbind(axis)
    turned = torch.stack((x * cos - y * sin, x * sin + y * cos), axis).flatten(-2)
    if heads.dtype == torch.float8_e4m3fn:  # it has no infinity: saturate, as the kernels do
        limits = torch.finfo(heads.dtype)
        turned = turned.clamp(limits.min, limits.max)
    return torch.cat((turned, rest), -1)
