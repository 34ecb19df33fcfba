"""From a call's `Extension` to its part of the key, and of the problem."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from jitattn.api.call import Extension
from jitattn.problem import EXTRA_TENSORS, SOME_HIDDEN, Extras, Layout, Problem
from jitattn.variant import Blocks


def extras_of(extension: Extension) -> Extras:
    """Runs at every call, since it reads what the hooks capture."""
    score_mod, mask_mods, softmax, block_mask, mask_starts, rope, q_positions, k_positions = extension
    states = grid = hooks = None
    if block_mask is not None:
        from jitattn.api.block_masks import BlockMask

        if not isinstance(block_mask, BlockMask):
            raise TypeError(
                f"block_mask has type {type(block_mask).__module__}.{type(block_mask).__name__}, but must be a "
                "jitattn.BlockMask. Make one with jitattn.create_block_mask."
            )
        (states, grid), mask_starts = block_mask._table(), None
        mask_mods = tuple(other for other in mask_mods if other is not block_mask.mask_mod)
        if mask_mods:  # the table knows nothing of what they hide
            grid = grid._replace(forced_state=grid.forced_state | SOME_HIDDEN)
        mask_mods = (block_mask.mask_mod, *mask_mods)
    tensors = (mask_starts, states, q_positions, k_positions)
    if score_mod is not None or mask_mods:
        from jitattn.hooks.tracing import bind  # ordinary calls need not import torch.fx's tracer

        hooks = bind(score_mod, mask_mods)
        return Extras((*tensors, *hooks.tensors), hooks, softmax, grid, rope)
    return Extras(tensors, None, softmax, grid, rope)


def scalars_of(extras: Extras) -> tuple[Any, ...]:
    hooks = (extras.hooks.number, *extras.hooks.numbers) if extras.hooks else (None,)
    return (*hooks, extras.softmax, *(extras.rope or (None,)), *(extras.block_grid or ()))


def extended(problem: Problem, extras: Extras, device: torch.device) -> Problem:
    """Checks the extras against the ordinary part of their call, and adds them to it."""
    hooks = extras.hooks
    names = (*EXTRA_TENSORS, *(f"{name}, which a hook reads," for name in hooks.names)) if hooks else EXTRA_TENSORS
    layouts = [
        None if tensor is None else _layout("block_mask" if name == "block_states" else name, tensor, device)
        for name, tensor in zip(names, extras.tensors, strict=True)
    ]
    mask_starts, states, q_positions, k_positions, *captured = layouts
    _check_indexes("mask_starts", mask_starts, (problem.batch,))
    _check_indexes("q_rope_offset", q_positions, problem.layouts.q.shape[:-2])
    _check_indexes("k_rope_offset", k_positions, (problem.batch,))
    _check_softmax(problem, extras.softmax)
    if extras.rope:
        _check_rope(problem, *extras.rope)
    blocks: Blocks = "none"
    if states and hooks:
        from jitattn.api.block_masks import check_sharing

        check_sharing(hooks.mask_mods[0], states.shape[:2], problem.batch, problem.heads)
        states, blocks = _shared_axes(problem, states), "per_head" if states.shape[1] > 1 else "shared"
    variant = replace(
        problem.variant, hooks=hooks and hooks.hooks, softmax=extras.softmax, blocks=blocks, rope=bool(extras.rope)
    )
    return replace(
        problem,
        variant=variant,
        captured=tuple(layout for layout in captured if layout),
        numbers=hooks.numbers if hooks else (),
        block_states=states,
        block_grid=extras.block_grid,
        rope=extras.rope,
    )


def _layout(name: str, tensor: object, device: torch.device) -> Layout:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} has type {type(tensor).__name__}, but must be a torch.Tensor.")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but q is on {device}. Move all tensors to one device.")
    return Layout.of(tensor)


def _check_indexes(name: str, layout: Layout | None, shape: tuple[int, ...]) -> None:
    if layout is None:
        return
    if layout.dtype != "int32":
        raise TypeError(f"{name} has dtype torch.{layout.dtype}, but must be torch.int32. Pass {name}.int().")
    if layout.shape != shape or len(shape) != 1:
        raise ValueError(f"{name} has shape {layout.shape}, but must be {shape}.")
    if layout.strides != (1,) and shape[0] > 1:
        raise ValueError(f"{name} has strides {layout.strides}, but must be contiguous. Pass {name}.contiguous().")


def _check_softmax(problem: Problem, softmax: object) -> None:
    if not isinstance(softmax, bool):
        raise TypeError(f"softmax has type {type(softmax).__name__}, but must be True or False.")
    if not softmax and problem.layouts.sinks:
        raise ValueError("sinks is given, but softmax is False, and a sink is a term of the softmax. Drop one of them.")
    if not softmax and problem.layouts.lse:
        raise ValueError("softmax is False, so there is no LSE to return. Do not ask for it.")


def _check_rope(problem: Problem, theta: float, scale: float) -> None:
    # Within these limits no pair turns more than 2**20 radians a token, which kernels hold in fixed point.
    for name, value, least in (("rope_theta", theta, 1.0), ("rope_scale", scale, 1e-6)):
        if not least <= value < math.inf:
            raise ValueError(f"{name} is {value}, but must be finite, and at least {least:g}.")
    if problem.variant.qv or problem.variant.head_dim % 2:
        raise ValueError(f"pos_encoding_mode rotates pairs of channels, which {problem.variant.name} does not have.")


def _shared_axes(problem: Problem, states: Layout) -> Layout:
    (batch, heads, rows, columns), strides, dtype = states
    shared = (strides[0] if batch > 1 else 0, strides[1] if heads > 1 else 0, strides[2], 1)
    return Layout((problem.batch, problem.heads, rows, columns), shared, dtype)
