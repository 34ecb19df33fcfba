"""Under autocast, float32 operands get its dtype, as they do in torch's own attention."""

import torch
from torch import Tensor, float32

from jitattn.core.problem import Call

_OPERANDS = ("q", "k", "v", "qv")


def may_apply(call: Call) -> bool:
    """Whether or not autocast is on. A cache is never copied, and a caller's `out` has fixed the dtype."""
    if "entry" in call or call.get("out") is not None or call.get("page_table") is not None:
        return False
    for name in _OPERANDS:  # noqa: SIM110, as a generator takes twice as long
        if name in call and getattr(call[name], "dtype", None) is float32:
            return True
    return False


def apply(call: Call) -> torch.dtype | None:
    """Gives the dtype that the operands have got, if any."""
    operands = {name: each for name in _OPERANDS if isinstance(each := call.get(name), Tensor)}
    kind = [*operands.values()][-1].device.type
    if not (torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(kind)):
        return None
    dtype: torch.dtype = torch.get_autocast_dtype(kind)
    if any(each.dtype not in (float32, dtype) for each in operands.values()):
        return None
    call.update({name: each.to(dtype) for name, each in operands.items()})
    return dtype
