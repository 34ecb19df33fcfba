"""Attention for one request, straight from its formulas. It shares no code with the product."""

from dataclasses import replace

import torch

from tests.support import hooks
from tests.support.case import FP8
from tests.support.requests import default_scale, rounded

MAX_SCORES = 2**26  # held at once


def visible(case, positions, keys):
    """Which keys the queries at these positions see. Query `i` of a request stands at `i + keys - queries`."""
    p, j = positions[:, None], torch.arange(keys, device=positions.device)
    left, right = case.window[0], 0 if case.causal else case.window[1]
    seen = torch.ones(len(positions), keys, dtype=torch.bool, device=positions.device)
    if left >= 0:
        seen &= j >= p - left
    if right >= 0:
        seen &= j <= p + right
    if case.chunk:
        seen &= j // case.chunk == p // case.chunk
    return seen


def rotated(case, request):
    """The request with its queries and its appended keys rotated, and rounded once."""
    if request.rotary is None:
        return request

    def rotate(rows, step, dtype):
        positions = request.rotary_start + step * torch.arange(len(rows), device=rows.device)
        cos, sin = request.rotary[:, positions, None]
        size = case.rotary_dim
        if case.rotary_interleaved:
            first, second = slice(0, size, 2), slice(1, size, 2)
        else:
            first, second = slice(0, size // 2), slice(size // 2, size)
        x, y, result = rows[..., first], rows[..., second], rows.clone()
        result[..., first], result[..., second] = x * cos - y * sin, x * sin + y * cos
        return rounded(result, dtype)

    masked = case.causal or max(case.window) >= 0 or case.chunk > 0
    old, new = request.k.split([len(request.k) - request.appended, request.appended])
    keys = torch.cat([old, rotate(new, 1, case.key_dtype)])
    return replace(request, q=rotate(request.q, int(masked), case.dtype), k=keys, rotary=None)


def attend(case, request, dtype="float32"):
    """Returns out (queries, heads, value_dim) and lse (queries, heads).

    In a 16-bit `dtype` this is plain PyTorch, whose error sets the bounds: every operation rounds its result.
    """
    request = rotated(case, request)
    queries, keys = len(request.q), len(request.k)
    blocks = torch.arange(queries, device=request.q.device).split(max(1, MAX_SCORES // (case.heads * max(keys, 1))))
    outs, lses = zip(*(_attend_rows(case, request, rows, dtype) for rows in blocks), strict=True)
    return torch.cat(outs), torch.cat(lses)


def _hooked(case, request, scores, positions):
    """`scores` is (queries, heads, keys)."""
    device = scores.device
    score_mod, mask_mod = hooks.functions(case, device)
    h, q_idx = torch.arange(case.heads, device=device)[:, None], positions[:, None, None]
    b, kv_idx = torch.full((), request.index, device=device), torch.arange(scores.shape[-1], device=device)
    if score_mod:
        scores = score_mod(scores, b, h, q_idx, kv_idx)
    if mask_mod:
        scores = scores.masked_fill(~mask_mod(b, h, q_idx, kv_idx), -torch.inf)
    if case.blocks not in ("", "of_mask_mod"):
        kept = hooks.kept_blocks(case, device).expand(len(case.lengths), case.heads, -1, -1)
        scores = scores.masked_fill(~kept[b, h, q_idx // case.block_size[0], kv_idx // case.block_size[1]], -torch.inf)
    return scores


def _attend_rows(case, request, rows, dtype):
    def step(values):
        return rounded(values, dtype)

    def descaled(values, which):
        """As (tokens, kv_heads, heads of one KV head, dim). A descale applies only if its own tensor is fp8."""
        values = values.unflatten(1, (case.kv_heads, -1))
        if request.descales is None or (case.key_dtype if which else case.dtype) != FP8:
            return values
        return step(values * request.descales[which, :, None, None])

    def dots(queries, keys):
        return step(torch.einsum("ighd,jgd->ighj", queries, keys)).flatten(1, 2)

    keys = len(request.k)
    positions = rows + keys - len(request.q)
    scale = default_scale(case) if case.scale is None else case.scale
    k, v = descaled(request.k, 1)[:, :, 0], descaled(request.v, 2)[:, :, 0]

    scores = 0 if case.only_qv else dots(descaled(request.q[rows], 0), step(k * scale))
    if case.qv:
        scores = step(scores + dots(step(descaled(request.qv[rows], 0) * scale), v))
    if case.softcap > 0:
        scores = step(case.softcap * step(torch.tanh(step(scores / case.softcap))))
    if request.slopes is not None:
        distances = (positions[:, None, None] - torch.arange(keys, device=rows.device)).abs()
        scores = scores - request.slopes[:, None] * distances
    scores = _hooked(case, request, scores, positions).masked_fill(~visible(case, positions, keys)[:, None], -torch.inf)

    sinks = scores.new_full((case.heads,), -torch.inf) if request.sinks is None else request.sinks
    logits = torch.cat([scores, sinks[:, None].expand(len(rows), -1, 1)], dim=-1)
    lse = logits.logsumexp(-1)
    weights = step(logits.softmax(-1)[..., :keys].masked_fill(lse[..., None] == -torch.inf, 0))
    if not case.softmax:
        weights = step(scores.masked_fill(scores == -torch.inf, 0))
        lse = torch.zeros_like(lse).masked_fill(lse == -torch.inf, -torch.inf)
    if case.fp8 and dtype != "float32":
        weights = rounded(weights, FP8)
    out = torch.einsum("ighj,jgd->ighd", weights.unflatten(1, (case.kv_heads, -1)), v)
    return step(out).flatten(1, 2), lse
