"""A tile's hooks, which run as the user wrote them, and its rotation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jitattn.core.problem import Problem


def rotated(tokens: Tensor, positions: Tensor, problem: Problem) -> Tensor:
    """Takes (requests, tokens, heads, dim). At long lengths, an angle in float32 would be off by a hundredth."""
    pairs, theta, scale = tokens.shape[-1] // 2, problem.rope_theta, problem.rope_scale
    frequencies = theta ** (torch.arange(pairs, dtype=torch.float64, device=tokens.device) / -pairs) / scale
    angles = positions[..., None, None] * frequencies
    cos, sin = angles.cos().float(), angles.sin().float()
    x, y = tokens.chunk(2, dim=-1)
    return torch.cat((x * cos - y * sin, x * sin + y * cos), dim=-1)


def _run(hook: Callable[..., Any], *arguments: Tensor) -> tuple[Tensor, Tensor | None]:
    from jitattn.hooks.eager import run  # ordinary calls need not import the tracer

    return run(hook, *arguments)


class TileHooks:
    """Tensors broadcast to (requests, kv_heads, group, queries, keys)."""

    def __init__(self, problem: Problem, hooks: Any, requests: slice, position: Tensor, keys: Tensor) -> None:
        self._hooks, self._on_cpu = hooks, problem.device.kind == "cpu"
        if self._hooks is None:
            return
        request = torch.arange(problem.batch, dtype=torch.int32, device=position.device)[requests]
        head = torch.arange(problem.heads, dtype=torch.int32, device=position.device)
        # Padding stands in for the request's last query or key, so that a hook meets no index that is not real.
        self._last = keys - 1
        position = position.minimum(self._last).int()
        self._row = (
            request.view(-1, 1, 1, 1, 1),
            head.view(1, problem.kv_heads, -1, 1, 1),
            position[:, None, None, :, None],
        )

    def narrowed(self, visible: Tensor, key: Tensor) -> tuple[Tensor, Tensor | None]:
        """The pairs that the masks leave visible too. Also gives those for which one read outside a tensor."""
        spoilt = None
        for mask_mod in self._hooks.mask_mods if self._hooks else ():
            kept, outside = _run(mask_mod, *self._indices(key))
            if outside is not None:
                kept, spoilt = kept | outside, outside if spoilt is None else spoilt | outside
            visible = visible & kept
        return visible, self._that_counts("mask_mod", spoilt, visible, key)

    def modified(self, scores: Tensor, visible: Tensor, spoilt: Tensor | None, key: Tensor) -> Tensor:
        if self._hooks and self._hooks.score_mod:
            # Hidden pairs get a harmless score, or their NaN would reach the gradients.
            changed, outside = _run(self._hooks.score_mod, scores.where(visible, 1), *self._indices(key))
            scores = changed.float().expand_as(scores).clone()
            if (outside := self._that_counts("score_mod", outside, visible, key)) is not None:
                scores = scores.masked_fill_(outside, torch.nan)
        return scores if spoilt is None else scores.masked_fill_(spoilt, torch.nan)

    def _indices(self, key: Tensor) -> tuple[Tensor, ...]:
        return *self._row, key.minimum(self._last).clamp(min=0).int()[:, None, None, None]

    def _that_counts(self, name: str, outside: Tensor | None, visible: Tensor, key: Tensor) -> Tensor | None:
        """On a CPU such a read raises. Elsewhere that would take a wait, so the pair's row becomes NaN."""
        if outside is None:
            return None
        outside = outside & visible
        if not self._on_cpu:
            return outside
        if outside.any():
            outside, *indices = torch.broadcast_tensors(outside, *self._indices(key))  # type: ignore[no-untyped-call]
            b, h, q_idx, kv_idx = (int(index[outside][0]) for index in indices)
            raise IndexError(
                f"{name} reads outside a tensor at {b=}, {h=}, {q_idx=}, {kv_idx=}. Make the tensor cover every "
                "visible pair, or clamp the index. q_idx is the query's position among the keys."
            )
        return None
