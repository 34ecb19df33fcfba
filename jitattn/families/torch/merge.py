"""Merges a user's states, in float32."""

import torch
from torch import Tensor

from jitattn.core.problem import Arguments, Problem


def run(problem: Problem, operands: Arguments) -> None:
    merge(**{name: getattr(operands, name) for name in vars(problem.layouts)})


def merge(
    v: Tensor,
    s: Tensor,
    v_out: Tensor,
    s_out: Tensor,
    v_other: Tensor | None = None,
    s_other: Tensor | None = None,
    mask: Tensor | None = None,
) -> None:
    if v_other is not None and s_other is not None:
        v, s = torch.stack((v, v_other), 1), torch.stack((s, s_other), 1)
    lowest = torch.finfo(torch.float32).min  # -inf would make NaN of `s - peak`
    peak = torch.nn.functional.pad(s.detach(), (0, 0, 0, 1), value=lowest).amax(1, keepdim=True)
    weights = (s - peak).exp2()
    total = weights.sum(1, keepdim=True)
    # An empty state adds nothing, whatever its output holds.
    parts = v.masked_fill(s.isneginf()[..., None], 0) * (weights / total.clamp(min=1))[..., None]
    new_v, new_s = parts.sum(1).to(v.dtype), (peak + total.log2()).squeeze(1)
    if mask is not None:
        new_v, new_s = new_v.where(mask.bool()[:, None, None], v_out), new_s.where(mask.bool()[:, None], s_out)
    v_out.copy_(new_v)
    s_out.copy_(new_s)
