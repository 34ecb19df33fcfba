"""Connects a forward pass on kernels, and its backward pass, to autograd."""

import functools
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from jitattn.core.options import LEAVES
from jitattn.core.problem import Call
from jitattn.dispatch.describe import Describe, Description, describe, describe_backward
from jitattn.dispatch.prepared import PreparedCall
from jitattn.dispatch.selection import BACKENDS
from jitattn.families.registry import Backend

Gradients: TypeAlias = tuple[Tensor | None, ...]  # of `LEAVES`

_RESULTS = ("out", "lse")


class Run(Protocol):
    """Looks a call up, and runs it."""

    def __call__(self, call: Call, describe: Describe) -> None: ...


def forward(run: Run, call: Call) -> tuple[Tensor, Tensor | None]:
    """Gives out, and the LSE if there is a softmax. Results that the call brings are copied, for their padding rows."""
    own = {**call, "return_softmax_lse": call.get("return_softmax_lse") or call.get("softmax", True)}
    for name in _RESULTS:
        if (given := call.get(name)) is not None:
            own[name] = given.clone(memory_format=torch.contiguous_format)
    run(own, describe)
    return own["out"], own.get("lse")


def backward(run: Run, call: Call, dout: Tensor | None, dlse: Tensor | None) -> Gradients:
    """Takes the call with its results."""
    call = {**call, "dout": torch.zeros_like(call["out"]) if dout is None else dout, "dlse": dlse}
    call["deterministic"] = call.get("deterministic") or torch.are_deterministic_algorithms_enabled()
    run(call, describe_backward)
    if (shares := call.get("dsinks")) is not None:
        call["dsinks"] = shares.sum((0, 2) if shares.ndim == 3 else 1).to(call["sinks"].dtype)
    return tuple(call.get(f"d{name}") for name in LEAVES)


def _differentiable_backward(run: Run, call: Call, dout: Tensor | None, dlse: Tensor | None) -> Gradients:
    """For `create_graph=True`. Only the torch backend has second derivatives."""
    present = {name: call[name] for name in LEAVES if call.get(name) is not None}
    leaves = {name: each.view_as(each) for name, each in present.items() if each.requires_grad}  # k may also be v
    results = forward(run, {**call, **leaves, **dict.fromkeys(_RESULTS), "backend": BACKENDS.index(Backend.TORCH)})
    pairs = [pair for pair in zip(results, (dout, dlse), strict=True) if pair[1] is not None]
    outputs, gradients = zip(*pairs, strict=True)
    found = torch.autograd.grad(outputs, [*leaves.values()], gradients, create_graph=True, allow_unused=True)
    return tuple(map(dict(zip(leaves, found, strict=True)).get, LEAVES))


def save(ctx: Any, call: Call, out: Tensor, lse: Tensor | None) -> None:
    """Every tensor is saved through autograd, so that checkpointing can drop it, and a write to it is noticed."""
    call = {**call, "out": out, "lse": lse}
    tensors = {name: value for name, value in call.items() if isinstance(value, Tensor)}
    ctx.save_for_backward(*tensors.values())
    ctx.names, ctx.rest = tuple(tensors), call | dict.fromkeys(tensors)
    ctx.set_materialize_grads(False)


def saved(ctx: Any) -> Call:
    return {**ctx.rest, **dict(zip(ctx.names, ctx.saved_tensors, strict=True))}


def deliver(call: Call, out: Tensor, lse: Tensor | None) -> None:
    """Puts the results into the call. The LSE is a copy, since callers convert it in place."""
    call["out"] = out if call.get("out") is None else call["out"].copy_(out)
    if lse is not None and call.get("return_softmax_lse"):
        call["lse"] = lse.clone() if call.get("lse") is None else call["lse"].copy_(lse)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, call: Call, *_: Tensor | None) -> tuple[Tensor, Tensor | None]:
        ctx.run, results = run, forward(run, call)
        save(ctx, call, *results)
        return results

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> Gradients:
        function = _differentiable_backward if torch.is_grad_enabled() else backward
        return None, None, *function(ctx.run, saved(ctx), dout, dlse)


def prepare(run: Run, call: Call, description: Description) -> PreparedCall:
    """The scalars are kept, since a wrapper's repeated run brings only its tensors."""
    scalars = {name: value for name, value in call.items() if name != "hooks" and not isinstance(value, Tensor)}
    return PreparedCall(before=(functools.partial(_attend, run, scalars),), differentiable=description.differentiable)


def _attend(run: Run, scalars: Call, call: Call) -> None:
    call.update(scalars | call)
    deliver(call, *_Attention.apply(run, call, *map(call.get, LEAVES)))  # type: ignore[no-untyped-call]
