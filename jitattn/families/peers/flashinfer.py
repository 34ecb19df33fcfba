"""FlashInfer, through its paged prefill wrapper, which is planned anew for each call. Keys are read in place."""

import functools
import importlib
import math
from itertools import accumulate
from types import ModuleType

import torch
from torch import Tensor

from jitattn.core.dtypes import FP8
from jitattn.core.errors import JitAttnError
from jitattn.core.problem import Arguments, Problem
from jitattn.core.targets import HOPPER
from jitattn.core.variant import Variant
from jitattn.families.family import BASICS, Family, Serves
from jitattn.families.peers import host_lengths, limits
from jitattn.families.peers.host_lengths import Request, Span

_MOST_DECODE_ROWS = 8  # its Hopper kernels are for prefill, and take several times as long to decode
_MOST_TILE_ROWS = 128
_MASKED = -5e4  # its minus infinity in 0.6, for a score that is not scaled yet
_LN_2 = math.log(2)


@functools.cache
def library() -> ModuleType | str:
    """The package, or why there is none."""
    try:
        return importlib.import_module("flashinfer")
    except Exception as error:  # a build for another torch fails in many ways
        return f"flashinfer cannot be imported ({error}). Run `pip install flashinfer-python`"


def _variant_limit(variant: Variant, _: str) -> str | None:
    if variant.dtype == FP8:
        return "it takes an fp8 cache only with 16-bit queries"
    return absence if isinstance(absence := library(), str) else None


def _limit(problem: Problem) -> str | None:
    layouts = problem.layouts
    if any(descale and any(descale.strides) for descale in (layouts.k_descale, layouts.v_descale)):
        return "it takes one k_descale and one v_descale for all requests and heads"
    if layouts.k.strides != layouts.v.strides:
        return f"keys and values must have the same strides, but have {layouts.k.strides} and {layouts.v.strides}"
    return limits.of_causal_windows(problem)


def _attend(problem: Problem, operands: Arguments, q: Tensor, requests: list[Request]) -> tuple[Tensor, Tensor]:
    flashinfer, variant = library(), problem.variant
    assert not isinstance(flashinfer, str)
    # Packed keys are pages of one token, and a row of dense keys is one page.
    k, v = (tensor[:, None] if tensor.ndim == 3 else tensor for tensor in (operands.k, operands.v))
    k_descale, v_descale = (_number(descale) for descale in (operands.k_descale, operands.v_descale))
    scale, counts = problem.softmax_scale * k_descale, [len(request.queries.slots) for request in requests]

    # It splits keys only so far as to fill each SM twice, with tiles of float32 results.
    tiles = 2 * problem.device.sms * variant.group_size if problem.num_splits != 1 else 0
    workspace = q.new_empty(2**20 + tiles * _MOST_TILE_ROWS * (variant.head_dim + 1) * 4, dtype=torch.uint8)
    # Never "auto", which from 0.7 on can mean cuDNN, with other needs of layout and workspace.
    on_hopper = problem.device.arch == HOPPER and q.dtype == k.dtype and max(counts) > _MOST_DECODE_ROWS
    backend = "fa3" if on_hopper else "fa2"
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend=backend)
    wrapper.plan(
        _offsets(counts),
        *_pages([request.keys for request in requests], operands, k.shape[1]),
        problem.heads,
        problem.kv_heads,
        variant.head_dim,
        k.shape[1],
        causal=problem.window_right == 0,
        window_left=problem.window_left,
        sm_scale=scale,
        logits_soft_cap=problem.softcap,
        q_data_type=q.dtype,
        kv_data_type=k.dtype,
        disable_split_kv=problem.num_splits == 1,
    )
    out, lse = wrapper.run(q.contiguous(), (k, v), v_scale=v_descale, return_lse=True)
    lse = lse * _LN_2

    # This also waits for the copy out of the wrapper's pinned buffer, which is about to be freed.
    lowest = _MASKED * min(problem.softcap or scale, _LN_2) + 20  # from here up, a masked key weighs under e^-20
    if (lse < lowest).any():
        raise JitAttnError(
            f"The flashinfer backend cannot tell scores below {lowest:.4g} from masked ones, and a row of this call "
            "has no other. Use another JITATTN_BACKEND."
        )
    return out, lse


def _number(descale: Tensor | None) -> float:
    return 1.0 if descale is None else float(descale.flatten()[0])


def _offsets(counts: list[int]) -> Tensor:
    return torch.tensor([0, *accumulate(counts)], dtype=torch.int32)


def _pages(keys: list[Span], operands: Arguments, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where each request's pages start in the list, the list, and how many keys each last page holds."""
    spans = [Span(row, range(slots.start // size, -(-slots.stop // size))) for row, slots in keys]
    at = host_lengths.addresses(spans, operands.k)
    pages = at[0] if operands.page_table is None else operands.page_table[at]
    in_last_page = torch.tensor([(slots.stop - 1) % size + 1 for _, slots in keys], dtype=torch.int32)
    return _offsets([len(span.slots) for span in spans]), pages.int(), in_last_page


FAMILIES = (
    Family(
        name="flashinfer",
        archs=limits.AMPERE_AND_LATER,
        serves=Serves(
            options=BASICS | {"softcap", "k_descale", "v_descale"}, head_dims=[((n,), (n,)) for n in (64, 128, 256)]
        ),
        variant_limit=_variant_limit,
        limit=_limit,
        steps=lambda problem: (functools.partial(host_lengths.run, _attend, problem),),
    ),
)
