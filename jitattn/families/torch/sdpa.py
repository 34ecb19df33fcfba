"""Plain attention through torch's fused kernels. Its unfused one is never used: that takes memory for every score."""

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_efficient_attention, can_use_flash_attention
from torch.nn.functional import scaled_dot_product_attention

from jitattn.core.dtypes import FP8
from jitattn.core.options import Op
from jitattn.core.problem import Problem
from jitattn.families.family import LENGTHS, Serves

_SERVES = Serves(options=LENGTHS | {"cache_leftpad", "window_right", "num_splits", "needs_gradients"})

# SDPA cannot write into `out`, so heads go through it in groups whose results are about this large.
_RESULT_BYTES = 128 << 20


def fits(problem: Problem, queries: int, keys: int) -> bool:
    variant, layouts = problem.variant, problem.layouts
    return (
        # SDPA aligns the diagonal to the first key, not to the last.
        (variant.mask == "full" or (variant.mask == "causal" and queries in (1, keys)))
        and keys > 0
        and problem.softmax_scale > 0  # it scales the mask's infinities too
        and variant.kv_dtype != FP8
        and variant.head_dim == variant.head_dim_v
        and not _SERVES.unserved(Op.FORWARD, variant.options, vars(problem), vars(layouts))
        # Only the CPU's kernel hands over the LSE, and with no derivative.
        and (layouts.lse is None or (problem.device.kind == "cpu" and not problem.needs_gradients))
    )


def attend(problem: Problem, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None) -> bool:
    """Takes (batch, tokens, heads, dim) tensors with no padding. Returns False, having done nothing, if SDPA cannot."""
    if not fits(problem, q.shape[1], k.shape[1]):
        return False
    causal, group = problem.variant.mask == "causal" and q.shape[1] > 1, problem.variant.group_size
    q, k, v, out = (tensor.transpose(1, 2) for tensor in (q, k, v, out))
    if problem.device.kind != "cpu":
        return _attend_on_gpu(q, k, v, out, causal, problem.softmax_scale)
    step = max(1, _RESULT_BYTES * problem.kv_heads // out.nbytes)
    for first in range(0, problem.kv_heads, step):
        heads, kv_heads = slice(first * group, (first + step) * group), slice(first, first + step)
        result, log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
            q[:, heads], k[:, kv_heads], v[:, kv_heads], is_causal=causal, scale=problem.softmax_scale
        )
        out[:, heads] = result
        if lse is not None:
            lse[:, :, heads, 0] = log_sum.mT
    return True


def _attend_on_gpu(q: Tensor, k: Tensor, v: Tensor, out: Tensor, causal: bool, scale: float) -> bool:
    # Not every fused kernel shares KV heads, so each member of a group is a call of its own.
    group = q.shape[1] // k.shape[1]
    call = SDPAParams(q[:, ::group], k, v, None, 0.0, causal, False)
    if not q.is_cuda or not (can_use_flash_attention(call) or can_use_efficient_attention(call)):
        return False
    for member in range(group):
        out[:, member::group] = scaled_dot_product_attention(q[:, member::group], k, v, is_causal=causal, scale=scale)
    return True
