"""Multiplies each head by its own matrix."""

import torch

from jitattn.core.problem import Arguments, Problem


@torch.no_grad()
def run(_: Problem, operands: Arguments) -> None:
    torch.bmm(operands.x.transpose(0, 1), operands.weights, out=operands.out.transpose(0, 1))
