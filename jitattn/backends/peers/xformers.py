"""xFormers, through its FlashAttention-2 operator. The keys in use are copied into one packed tensor."""

import functools
import importlib
from types import ModuleType

from torch import Tensor

from jitattn.backends.peers import host_lengths, limits
from jitattn.backends.protocol import Runner
from jitattn.compiler.recipe import Recipe
from jitattn.problem import Operands, Problem
from jitattn.variant import Variant

_TAKES = ("cache_leftpad",)


@functools.cache
def library() -> ModuleType | str:
    """Its attention module, or why there is none."""
    try:
        fmha = importlib.import_module("xformers.ops.fmha")
    except Exception as error:  # a build for another torch fails in many ways
        return f"xformers cannot be imported ({error}). Run `pip install xformers==0.0.35`"
    if not hasattr(fmha, "flash"):
        return "this xformers has no attention without the mslk package. Run `pip install xformers==0.0.35`"
    if not getattr(fmha.common, "_built_with_cuda", True):  # it would then refuse every tensor on a GPU
        return "the extension of xformers does not load. Its wheel needs CUDA 12's libcudart on LD_LIBRARY_PATH"
    return fmha


def variant_refusal(variant: Variant, arch: str) -> str | None:
    if reason := limits.target_refusal(arch) or limits.variant_refusal(variant, _TAKES):
        return reason
    if variant.kv_dtype == "float8_e4m3fn":
        return "it has no fp8 kernels"
    if not variant.head_dim == variant.head_dim_v <= 256:
        return f"its head sizes are equal and end at 256, but these are {variant.head_dim} and {variant.head_dim_v}"
    return absence if isinstance(absence := library(), str) else None


def recipes(variant: Variant, arch: str) -> tuple[Recipe, ...]:
    return ()


def refusal(problem: Problem) -> str | None:
    reason = variant_refusal(problem.variant, problem.device.arch)
    return reason or limits.refusal(problem, _TAKES) or limits.window_refusal(problem)


def prepare(problem: Problem) -> Runner:
    return functools.partial(host_lengths.run, _attend, problem)


def _attend(
    problem: Problem, operands: Operands[Tensor], q: Tensor, requests: list[host_lengths.Request]
) -> tuple[Tensor, Tensor]:
    fmha = library()
    assert not isinstance(fmha, str)
    mask = fmha.attn_bias.BlockDiagonalMask.from_seqlens(
        [len(request.queries.slots) for request in requests],
        [len(request.keys.slots) for request in requests],
        device=q.device,
    )
    if problem.window_left >= 0:
        mask = mask.make_local_attention_from_bottomright(problem.window_left + 1)  # it counts the query's own key
    elif problem.window_right == 0:
        mask = mask.make_causal_from_bottomright()

    at = host_lengths.addresses([request.keys for request in requests], operands.k)
    if operands.page_table is not None:
        (row, slot), size = at, problem.variant.page_size
        at = operands.page_table[row, slot // size], slot % size
    q = q.view(1, len(q), problem.kv_heads, problem.variant.group_size, -1)
    k, v = (tensor[at][None, :, :, None].expand(-1, -1, *q.shape[2:]) for tensor in (operands.k, operands.v))
    # The operator is named, since each lays its lse out in its own way.
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(
        q, k, v, mask, scale=problem.scale, op=fmha.flash.FwOp
    )
    return out[0].flatten(1, 2), lse[0].flatten(0, 1).T
