"""Connects a forward pass on kernels, and its backward pass, to autograd."""

import functools
from typing import Any

import torch
from torch import Tensor

from jitattn.core.problem import Call
from jitattn.dispatch.describe import LEAVES, Description, describe_backward
from jitattn.dispatch.lookup import run_bound
from jitattn.dispatch.prepared import PreparedCall
from jitattn.dispatch.selection import BACKENDS
from jitattn.families.registry import Backend

_RESULTS = ("out", "lse")


def forward(call: Call) -> tuple[Tensor, Tensor | None]:
    """Gives out, and the LSE if there is a softmax."""
    call = {**call, "return_softmax_lse": call.get("softmax", True)}
    run_bound(call)
    return call["out"], call.get("lse")


def backward(call: Call, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    """Takes the call with its results, and gives the gradients of `LEAVES`."""
    call = {**call, "dout": torch.zeros_like(call["out"]) if dout is None else dout, "dlse": dlse}
    call["deterministic"] = call.get("deterministic") or torch.are_deterministic_algorithms_enabled()
    run_bound(call, describe_backward)
    if (shares := call.get("dsinks")) is not None:
        call["dsinks"] = shares.sum((0, 2) if shares.ndim == 3 else 1).to(call["sinks"].dtype)
    return tuple(call.get(f"d{name}") for name in LEAVES)


def _differentiable_backward(call: Call, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    """For `create_graph=True`. Only the torch backend has second derivatives."""
    leaves = {
        name: each.view_as(each) for name in LEAVES if (each := call.get(name)) is not None and each.requires_grad
    }
    results = forward({**call, **leaves, **dict.fromkeys(_RESULTS), "backend": BACKENDS.index(Backend.TORCH)})
    pairs = [pair for pair in zip(results, (dout, dlse), strict=True) if pair[1] is not None]
    outputs, gradients = zip(*pairs, strict=True)
    found = torch.autograd.grad(outputs, [*leaves.values()], gradients, create_graph=True, allow_unused=True)
    return tuple(map(dict(zip(leaves, found, strict=True)).get, LEAVES))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *_: Tensor | None) -> tuple[Tensor, Tensor | None]:
        results = forward(call)
        call = {**call, **dict(zip(_RESULTS, results, strict=True))}
        # Every tensor is saved through autograd, so that checkpointing can drop it, and a write to it is noticed.
        tensors = {name: value for name, value in call.items() if isinstance(value, Tensor)}
        ctx.save_for_backward(*tensors.values())
        ctx.names, ctx.rest = tuple(tensors), {name: value for name, value in call.items() if name not in tensors}
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        call = ctx.rest | dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        return None, *(_differentiable_backward if torch.is_grad_enabled() else backward)(call, dout, dlse)


def prepare(call: Call, description: Description) -> PreparedCall:
    """The scalars are kept, since a wrapper's repeated run brings only its tensors."""
    scalars = {name: value for name, value in call.items() if name != "hooks" and not isinstance(value, Tensor)}
    return PreparedCall(before=(functools.partial(_attend, scalars),), differentiable=description.differentiable)


def _attend(scalars: Call, call: Call) -> None:
    # A caller's results are written through copies, which keep their padding rows.
    given = {name: call[name] for name in _RESULTS if call.get(name) is not None}
    own = scalars | call | {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in given.items()}
    results = _Attention.apply(own, *map(call.get, LEAVES))  # type: ignore[no-untyped-call]
    for name, result in zip(_RESULTS, results, strict=True):
        if name in given:
            given[name].copy_(result)
        elif name == "out" or own.get("return_softmax_lse"):
            call[name] = result
