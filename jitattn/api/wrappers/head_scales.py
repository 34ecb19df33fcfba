"""A scale for each query head. The kernels' descales are for each KV head, so a score_mod applies it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jitattn.api.wrappers.arguments import Sizes


def differ_in_a_group(q_scale: Tensor, sizes: Sizes) -> bool:
    return q_scale.ndim == 2 and q_scale.shape[1] > sizes.kv_heads


def scaling(scales: Tensor, cap: float, then: Callable[..., Any] | None) -> Callable[..., Any]:
    """It applies the soft cap too, since the kernels' own would come before the scale."""

    def scale_by_head(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        score = score * scales[b, h]
        if cap:
            score = cap * torch.tanh(score / cap)
        return score if then is None else then(score, b, h, q_idx, kv_idx)

    return scale_by_head
