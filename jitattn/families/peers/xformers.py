"""xFormers, through its FlashAttention-2 operator. The keys in use are copied into one packed tensor."""

import functools
import importlib
from types import ModuleType

from torch import Tensor

from jitattn.core.dtypes import HALVES
from jitattn.core.problem import Arguments, Problem
from jitattn.core.variant import Variant
from jitattn.families.family import BASICS, Family, Serves, up_to
from jitattn.families.peers import host_lengths, limits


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


def _variant_limit(variant: Variant, _: str) -> str | None:
    if variant.head_dim != variant.head_dim_v:
        return f"its head sizes are equal, but these are {variant.head_dim} and {variant.head_dim_v}"
    return absence if isinstance(absence := library(), str) else None


def _attend(
    problem: Problem, operands: Arguments, q: Tensor, requests: list[host_lengths.Request]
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
        q, k, v, mask, scale=problem.softmax_scale, op=fmha.flash.FwOp
    )
    return out[0].flatten(1, 2), lse[0].flatten(0, 1).T


FAMILIES = (
    Family(
        name="xformers",
        archs=limits.AMPERE_AND_LATER,
        serves=Serves(options=BASICS | {"cache_leftpad"}, dtypes=HALVES, head_dims=[(up_to(256), up_to(256))]),
        variant_limit=_variant_limit,
        limit=limits.of_causal_windows,
        steps=lambda problem: (functools.partial(host_lengths.run, _attend, problem),),
    ),
)
