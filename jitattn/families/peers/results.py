"""From a library's results to jitattn's."""

import torch
from torch import Tensor

from jitattn.core.problem import Arguments


def without_keys(operands: Arguments) -> tuple[Tensor, Tensor]:
    """The results of rows that see no key, as `deliver` takes them."""
    out = operands.out
    return out.new_zeros(out.shape), out.new_full(out.shape[:-1], -torch.inf, dtype=torch.float32)


def deliver(operands: Arguments, out: Tensor, lse: Tensor) -> None:
    """Takes results without sinks, `lse` being a natural logarithm of shape ([batch,] tokens, heads).

    Sinks are added here because the libraries lack them, or differ in their dtype and in whether `lse` counts them.
    """
    if operands.sinks is not None:
        total = torch.logaddexp(lse, operands.sinks.float())
        share = (lse - total).exp().masked_fill(lse == -torch.inf, 0)  # a sink may be -inf too
        out, lse = (out * share[..., None]).to(out.dtype), total
    if (used := _used_rows(operands)) is None:
        operands.out.copy_(out)
    else:
        torch.where(used[..., None, None], out, operands.out, out=operands.out)
    if operands.lse is not None:
        operands.lse.copy_(lse.transpose(-1, -2))


def _used_rows(operands: Arguments) -> Tensor | None:
    """Which rows are not padding, or None if none can be. It reads no length on the host."""
    starts: Tensor | None = operands.cu_seqlens_q
    lengths: Tensor | None = operands.seqused_q
    if starts is None and lengths is None:
        return None
    row = torch.arange(operands.q.shape[-3], device=operands.q.device, dtype=torch.int32)
    if starts is None:
        assert lengths is not None
        return row < lengths[:, None]
    if lengths is None:
        return (starts[0] <= row) & (row < starts[-1])
    request = torch.searchsorted(starts[1:-1], row, right=True)
    return (starts[0] <= row) & (row < (starts[:-1] + lengths)[request])
