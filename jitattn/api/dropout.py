"""How a call's dropout follows torch's generator."""

import torch
from torch import Tensor

from jitattn.core.problem import Call


def dropout_options(dropout_p: float, v: object) -> Call:
    """The seeds are drawn on the device, so a graph's replay draws anew, and a checkpoint's recomputation alike."""
    options: Call = {"dropout_p": dropout_p}
    if isinstance(v, Tensor) and (isinstance(dropout_p, Tensor) or dropout_p):  # the checks refuse other types
        options["dropout_seeds"] = torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=v.device)
    return options
