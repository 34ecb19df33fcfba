"""From a call's hooks to the tensors and numbers that they capture, and to their part of the problem."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from jitattn.core.problem import SOME_HIDDEN, BlockGrid, Call, Layout, Problem
from jitattn.core.variant import Blocks

if TYPE_CHECKING:
    from jitattn.hooks.trace.tracer import Bound

_READ_OF_BLOCK_MASKS = ("mask_mod", "_states", "_grid", "_made_from")


class GivenHooks(NamedTuple):
    """A call's `hooks`, which it has only if one of these is given."""

    score_mod: Callable[..., Any] | None = None
    mask_mods: tuple[Callable[..., Any], ...] = ()  # a key is visible if all of them say so
    block_mask: object = None  # a BlockMask, unless the caller erred


def take_apart(hooks: GivenHooks) -> tuple[Any, ...] | None:
    """As arguments of an operator. None if a graph cannot hold them, or their gradients."""
    from jitattn.hooks.compiling import parts

    if (found := parts.take_apart(hooks, _READ_OF_BLOCK_MASKS if hooks.block_mask is not None else ())) is None:
        return None
    key, leaves = found
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in leaves.tensors):
        return None
    return key, *[each or None for each in leaves]


def put_together(key: str, *leaves: Any) -> GivenHooks:
    from jitattn.hooks.compiling import skeletons

    hooks: GivenHooks = skeletons.rebuilt(key, skeletons.Leaves(*leaves))
    return hooks


def bind_into(call: Call) -> "Bound":
    """Puts in their place all that a key must hold of them. It runs at every call, as what they capture may change."""
    from jitattn.hooks.trace.tracer import bind  # ordinary calls need not import torch.fx's tracer

    score_mod, mask_mods, block_mask = call.pop("hooks")
    if block_mask is not None:
        from jitattn.hooks.block_masks import BlockMask

        if not isinstance(block_mask, BlockMask):
            raise TypeError(
                f"block_mask has type {type(block_mask).__module__}.{type(block_mask).__name__}, but must be a "
                "jitattn.BlockMask. Make one with jitattn.create_block_mask."
            )
        (call["block_states"], grid), call["mask_starts"] = block_mask._table(), None
        mask_mods = tuple(other for other in mask_mods if other is not block_mask.mask_mod)
        if mask_mods:  # the table knows nothing of what they hide
            grid = grid._replace(forced_state=grid.forced_state | SOME_HIDDEN)
        mask_mods = (block_mask.mask_mod, *mask_mods)
        call.update(zip(BlockGrid._fields, grid, strict=True))
    bound = bind(score_mod, mask_mods)
    call["graph"] = bound.number
    for index, tensor in enumerate(bound.tensors):
        call[f"captured{index}"] = tensor
    for index, number in enumerate(bound.numbers):
        call[f"number{index}"] = number
    return bound


def add_to(problem: Problem, call: Call, device: torch.device) -> None:
    """Checks the bound hooks against the rest of their call."""
    bound, layouts = call["hooks"], vars(problem.layouts)
    names = {f"captured{index}": f"{name}, which a hook reads," for index, name in enumerate(bound.names)}
    for key, name in (names | ({"block_states": "block_mask"} if "block_states" in call else {})).items():
        if call[key].device != device:
            raise ValueError(f"{name} is on {call[key].device}, but q is on {device}. Move all tensors to one device.")
        layouts[key] = Layout.of(call[key])
    blocks: Blocks = "none"
    if states := layouts.get("block_states"):
        from jitattn.hooks.block_masks import check_sharing

        (batch, heads, rows, columns), strides, dtype = states
        check_sharing(bound.mask_mods[0], (batch, heads), problem.batch, problem.heads)
        shared = (strides[0] if batch > 1 else 0, strides[1] if heads > 1 else 0, strides[2], 1)
        layouts["block_states"] = Layout((problem.batch, problem.heads, rows, columns), shared, dtype)
        blocks = "per_head" if heads > 1 else "shared"
        problem.block_grid = BlockGrid(**{field: call[field] for field in BlockGrid._fields})
    problem.variant, problem.numbers = replace(problem.variant, hooks=bound.hooks, blocks=blocks), bound.numbers
