"""FlashInfer's ALiBi adds `slope * (j - i)`, with its sign, where `i` counts a request's queries from 0.

The kernels' own subtracts `slope * |p - j|`. If no query sees a later key, the two differ by `slope * (p - i)` in all
of a row's scores, which changes only the LSE.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def standard_slopes(heads: int, device: torch.device) -> Tensor:
    whole = 1 << (heads.bit_length() - 1)
    head = torch.arange(heads, device=device, dtype=torch.float32)
    return torch.exp2(torch.where(head < whole, head + 1, head - whole + 0.5) * (-8 / whole))


def signed_bias(slopes: Tensor, shifts: Tensor, then: Callable[..., Any] | None) -> Callable[..., Any]:
    def alibi(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        score = score + slopes[h] * (kv_idx - (q_idx - shifts[b]))
        return score if then is None else then(score, b, h, q_idx, kv_idx)

    return alibi


def correct_lse(lse: Tensor, slopes: Tensor, shifts: Tensor, qo_indptr: Tensor) -> None:
    """Takes the kernels' (heads, rows). Padding rows count as the last request's."""
    if len(shifts):
        rows = torch.arange(lse.shape[1], dtype=torch.int32, device=lse.device)
        lse.addcmul_(slopes[:, None], shifts[torch.searchsorted(qo_indptr[1:-1], rows, right=True)])
