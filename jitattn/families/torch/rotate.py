"""Rotates a server's queries and keys, and writes its cache."""

import torch
from torch import Tensor

from jitattn.core.problem import Arguments, Problem
from jitattn.families.torch.scatter import quantised, scatter


@torch.no_grad()
def run(problem: Problem, operands: Arguments) -> None:
    tensors = vars(operands)
    q, k = (_rotated(tensors[name], operands, problem.rotary_interleaved) for name in "qk")
    if operands.q_out.dtype != q.dtype:
        q = quantised(q.reshape(*k.shape[:2], -1), operands.q_descale).view(q.shape)
    operands.q_out.copy_(q)
    if "k_out" in tensors:
        operands.k_out.copy_(k)
    if problem.batch:
        scatter(tensors | {"k": k}, problem.first_slot)


def _rotated(heads: Tensor, operands: Arguments, interleaved: bool) -> Tensor:
    cos, sin = (table.flatten(0, -2)[: len(heads), None].float() for table in (operands.cos, operands.sin))
    turning, rest = heads[..., : cos.shape[-1]].float(), heads[..., cos.shape[-1] :]
    axis = -1 if interleaved else -2
    first, second = torch.unflatten(turning, -1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    turned = turning * cos + torch.stack((-second, first), axis).flatten(-2) * sin
    return torch.cat((turned.to(heads.dtype), rest), -1)
