"""Any attention at all, in float32: tiles of queries against blocks of keys, with a running softmax.

Within a tile, tensors are (requests, kv_heads, group, queries, keys or channels).
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from jitattn.core.problem import Arguments, Problem
from jitattn.families.torch import dropout
from jitattn.families.torch.addressing import Spans, address, check_pages, read, write

QUERIES, KEYS = 256, 512

# On a GPU, requests share a tile until its largest tensor has this many elements.
_TILE_ELEMENTS = 1 << 25

# Stands in for a maximum of -inf, which would turn `scores - maximum` into NaN.
_LOWEST = torch.finfo(torch.float32).min


def has_fixed_shapes(problem: Problem) -> bool:
    """A GPU's products round by their shapes, so batch invariance takes whole tiles, of one request each."""
    return problem.device.kind != "cpu" and problem.num_splits == 1 and not problem.needs_gradients


def steps(queries: int, keys: int) -> int:
    return max(-(-queries // QUERIES), 1) * max(-(-keys // KEYS), 1)


def requests_at_once(problem: Problem) -> int:
    channels = max(problem.variant.head_dim, problem.variant.head_dim_v)
    rows = problem.heads * min(QUERIES, problem.max_seqlen_q)
    return max(1, _TILE_ELEMENTS // max(rows * max(KEYS, channels), problem.kv_heads * KEYS * channels))


def attend(
    problem: Problem,
    operands: Arguments,
    queries: Spans,
    keys: Spans,
    requests: slice,
    most_queries: int,
) -> None:
    """Fills the rows of some requests, none of which has more than `most_queries`."""
    queries, keys = queries.of(requests), keys.of(requests)
    inputs = {name: value for name, value in vars(operands).items() if name not in ("out", "lse")}
    if has_fixed_shapes(problem):
        most_queries += -most_queries % QUERIES
    for first in range(0, most_queries, QUERIES):
        index = torch.arange(first, min(first + QUERIES, most_queries), device=operands.q.device)
        tile = functools.partial(_attend_tile, problem, queries, keys, requests, index, tuple(inputs))
        # The backward pass computes each tile again, since keeping all weights would take quadratic memory.
        out, lse = (
            checkpoint(tile, *inputs.values(), use_reentrant=False, preserve_rng_state=False)
            if problem.needs_gradients
            else tile(*inputs.values())
        )
        live = index < queries.length
        at = address(queries.row, queries.start + index, live)
        write(operands.out, at, live, _ungrouped(out))
        if operands.lse is not None:
            write(operands.lse, at, live, _ungrouped(lse))


def _attend_tile(
    problem: Problem, queries: Spans, keys: Spans, requests: slice, index: Tensor, names: tuple[str, ...], *inputs: Any
) -> tuple[Tensor, Tensor]:
    operands = Arguments(**dict(zip(names, inputs, strict=True)))
    kv_heads, page_size = problem.kv_heads, problem.variant.page_size

    def per_head(values: Tensor | None, heads: int = kv_heads) -> Tensor | float:
        if values is None:
            return 1.0
        return values.float().expand(problem.batch, heads)[requests].reshape(len(live), kv_heads, -1, 1, 1)

    live = index < queries.length
    position = index + keys.length - queries.length
    first, last = _visible_range(problem, position, keys.length, live)

    at = address(queries.row, queries.start + index, live)
    scale, v_descale = problem.softmax_scale * per_head(operands.q_descale), per_head(operands.v_descale)
    q, first_key_turn = read(operands.q, at, live), torch.zeros_like(keys.length)
    if problem.rope:
        q_positions, k_positions = operands.q_positions, operands.k_positions
        q = _rotated(q, position if q_positions is None else q_positions[at[1]], problem)
        first_key_turn = first_key_turn if k_positions is None else k_positions[requests, None]
    q = _grouped(q, kv_heads) * (scale * per_head(operands.k_descale))
    qv = None if operands.qv is None else _grouped(read(operands.qv, at, live), kv_heads) * (scale * v_descale)

    maximum = q.new_full((*q.shape[:-1], 1), _LOWEST)
    total, out = torch.zeros_like(maximum), q.new_zeros(*q.shape[:-1], problem.variant.head_dim_v)
    if operands.sinks is not None:
        sinks = per_head(operands.sinks, problem.heads) + total
        maximum = maximum.maximum(sinks.detach())
        total = (sinks - maximum).exp()

    # A first block is always visited, or rows that see nothing would drop out of autograd's graph.
    count = max(_keys_in_reach(problem, first, last), 0 not in operands.k.shape)
    if has_fixed_shapes(problem):
        count += -count % KEYS
    for start in range(0, count, KEYS):
        key = first[:, :1] + torch.arange(start, min(start + KEYS, count), device=q.device)
        visible = (first[..., None] <= key[:, None]) & (key[:, None] <= last[..., None])
        needed, visible = visible.any(1), visible[:, None, None]
        if hooks := operands.hooks and _hooks(problem, operands.hooks, requests, position, key, keys.length):
            visible, spoilt = hooks.narrowed(visible)
        if start and "mask_mod" in problem.variant.options and problem.device.kind == "cpu" and not visible.any():
            continue
        at = address(keys.row, keys.start + key, needed, operands.page_table, page_size)
        if page_size and problem.device.kind == "cpu":
            check_pages(at[0], operands.k)
        k, v = read(operands.k, at, needed), read(operands.v, at, needed).transpose(1, 2)
        k = (_rotated(k, first_key_turn + key, problem) if problem.rope else k).transpose(1, 2)

        scores = _product(q, k.mT) if qv is None else _product(q, k.mT) + _product(qv, v.mT)
        if problem.softcap:
            scores = problem.softcap * (scores / problem.softcap).tanh()
        if operands.alibi_slopes is not None:
            distance = (position[..., None] - key[:, None]).abs()[:, None, None]
            scores = scores - per_head(operands.alibi_slopes, problem.heads) * distance
        scores = (hooks.modified(scores, visible, spoilt) if hooks else scores).masked_fill_(~visible, -torch.inf)
        if problem.variant.softmax:
            previous, maximum = maximum, maximum.maximum(scores.detach().amax(-1, keepdim=True))
            weights, shrink = scores.sub_(maximum).exp_(), (previous - maximum).exp()
            total, out = total * shrink + weights.sum(-1, keepdim=True), out * shrink
        else:
            weights = scores.masked_fill(scores == -torch.inf, 0)
        if problem.dropout_p:
            indices = _indices(problem, requests, position, key, keys.length)
            weights = weights * dropout.factors(problem.dropout_p, operands.dropout_seeds, *indices)
        out = out + _product(weights, v)

    if not problem.variant.softmax:
        return out * v_descale, total
    empty = total == 0
    total = total.masked_fill(empty, 1)
    return out * (v_descale / total), (maximum + total.log()).masked_fill(empty, -torch.inf)


def _rotated(tokens: Tensor, positions: Tensor, problem: Problem) -> Tensor:
    """Takes (requests, tokens, heads, dim). At long lengths, an angle in float32 would be off by a hundredth."""
    pairs, theta, scale = tokens.shape[-1] // 2, problem.rope_theta, problem.rope_scale
    frequencies = theta ** (torch.arange(pairs, dtype=torch.float64, device=tokens.device) / -pairs) / scale
    angles = positions[..., None, None] * frequencies
    cos, sin = angles.cos().float(), angles.sin().float()
    x, y = tokens.chunk(2, dim=-1)
    return torch.cat((x * cos - y * sin, x * sin + y * cos), dim=-1)


def _hooks(problem: Problem, bound: Any, requests: slice, position: Tensor, key: Tensor, keys: Tensor) -> Any:
    from jitattn.hooks.eager import TileHooks  # ordinary calls need not import the tracer

    indices = _indices(problem, requests, position, key, keys)
    return TileHooks(bound, indices, raises=problem.device.kind == "cpu")


def _indices(problem: Problem, requests: slice, position: Tensor, key: Tensor, keys: Tensor) -> tuple[Tensor, ...]:
    """b, h, q_idx and kv_idx, which broadcast to the tile."""
    b, h = (torch.arange(count, dtype=torch.int32, device=key.device) for count in (problem.batch, problem.heads))
    # Padding stands in for the request's last query or key, so that a hook meets no index that is not real.
    q_idx = position.minimum(keys - 1).int()[:, None, None, :, None]
    kv_idx = key.minimum(keys - 1).clamp(min=0).int()[:, None, None, None]
    return b[requests].view(-1, 1, 1, 1, 1), h.view(1, problem.kv_heads, -1, 1, 1), q_idx, kv_idx


def _visible_range(problem: Problem, position: Tensor, keys: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    """The first and the last key of each query. Neither falls from one live query to the next."""
    first, last = torch.zeros_like(position), (keys - 1).where(live, -1)
    if problem.window_left >= 0:
        first = first.maximum(position - problem.window_left)
    if problem.window_right >= 0:
        last = last.minimum(position + problem.window_right)
    if problem.attention_chunk:
        start = position // problem.attention_chunk * problem.attention_chunk
        first, last = first.maximum(start), last.minimum(start + problem.attention_chunk - 1)
    return first, last


def _keys_in_reach(problem: Problem, first: Tensor, last: Tensor) -> int:
    """How many keys a tile visits, from the first key of its first query."""
    if problem.device.kind == "cpu":
        return int((last - first[:, :1]).max()) + 1
    count, queries = problem.max_seqlen_k, first.shape[1]
    if problem.window_left >= 0 and problem.window_right >= 0:
        count = min(count, problem.window_left + queries + problem.window_right)
    return min(count, queries + 2 * problem.attention_chunk) if problem.attention_chunk else count


def _product(grouped: Tensor, shared: Tensor) -> Tensor:
    """A whole group against its KV head, which broadcasting would copy for each member."""
    return torch.unflatten(grouped.flatten(2, 3) @ shared, 2, grouped.shape[2:4])


def _grouped(tokens: Tensor, kv_heads: int) -> Tensor:
    return torch.unflatten(tokens.transpose(1, 2), 1, (kv_heads, -1)).contiguous()


def _ungrouped(tile: Tensor) -> Tensor:
    return tile.flatten(1, 2).transpose(1, 2)
