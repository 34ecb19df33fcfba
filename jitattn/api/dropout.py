"""How a call's dropout follows torch's generator."""

import torch
from torch import Tensor

from jitattn.core.problem import Call


def add_dropout(call: Call, dropout_p: float) -> None:
    """The seeds are drawn on the device, so a graph's replay draws anew, and a checkpoint's recomputation alike."""
    call["dropout_p"], v = dropout_p, call["v"]
    if isinstance(v, Tensor) and (isinstance(dropout_p, Tensor) or dropout_p):  # the checks refuse other types
        call["dropout_seeds"] = torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=v.device)
