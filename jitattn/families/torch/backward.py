"""The backward pass that no kernel serves: the forward pass once more, with autograd following it."""

import torch
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard

from jitattn.core.options import GRADIENTS, LEAVES, Op
from jitattn.core.problem import Arguments, Problem
from jitattn.families.torch import attention


def run(problem: Problem, given: Arguments) -> None:
    # Inside an operator of a compiled graph, torch has turned autograd off.
    with (
        _SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
        _SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        gradients = _gradients(problem, given)
    for name in "qkv":
        getattr(given, f"d{name}").copy_(gradients[name])
    if given.sinks is not None:
        given.dsinks.view(-1, *given.dsinks.shape[-2:])[0, :, 0] = gradients["sinks"]


def _gradients(problem: Problem, given: Arguments) -> dict[str, torch.Tensor]:
    detached = {name: each.detach() if torch.is_tensor(each) else each for name, each in vars(given).items()}
    leaves = {name: detached[name].requires_grad_() for name in LEAVES if name in detached}
    results = {name: torch.zeros_like(detached[name]) for name in ("out", "lse") if f"d{name}" in detached}
    absent = {"lse", *(option.name for option in GRADIENTS)} - results.keys()
    operands, layouts = (
        Arguments(**{name: value for name, value in each.items() if name not in absent})
        for each in (detached | results, vars(problem.layouts))
    )
    attention.run(problem.replace(op=Op.FORWARD, needs_gradients=True, layouts=layouts), operands)
    if followed := [name for name, result in results.items() if result.requires_grad]:
        torch.autograd.backward([results[name] for name in followed], [detached[f"d{name}"] for name in followed])
    return {name: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for name, leaf in leaves.items()}
