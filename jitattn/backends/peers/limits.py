"""What every adapter refuses.

Adapters list what they pass on, not what they lack, so an option that is added later is refused until one learns it.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

from jitattn.problem import Problem
from jitattn.variant import ITEM_BYTES, Variant

_VARIANT_FIELDS = ("dtype", "kv_dtype", "head_dim", "head_dim_v", "group_size", "mask", "page_size")
_PROBLEM_FIELDS = (
    *("variant", "device", "layouts", "batch", "heads", "kv_heads", "max_seqlen_q", "max_seqlen_k"),
    *("scale", "window_left", "window_right", "num_splits", "sm_margin"),
)
_OPERANDS = (
    *("q", "k", "v", "out", "lse", "sinks"),
    *("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "page_table", "cache_batch_idx"),
)


def _unknown_field(value: Any, known: Collection[str]) -> str | None:
    for field in dataclasses.fields(value):
        if field.name not in known and getattr(value, field.name) != field.default:
            return f"it does not take {field.name}"
    return None


def variant_refusal(variant: Variant, takes: Collection[str]) -> str | None:
    """`takes` names the fields and operands that an adapter passes on, beside those that all of them do."""
    if variant.extensions:
        return "it serves no score_mod, mask_mod, custom or block mask, softmax=False or rotation while reading"
    if variant.mask not in ("full", "causal", "local"):
        return f"it does not take a {variant.mask} mask"
    if variant.dtype == "float32":
        return "it has no float32 kernels"
    return _unknown_field(variant, (*_VARIANT_FIELDS, *takes))


def refusal(problem: Problem, takes: Collection[str]) -> str | None:
    layouts = problem.layouts._asdict()
    for name, layout in layouts.items():
        if layout is not None and name not in _OPERANDS and name not in takes:
            return f"it does not take {name}"
    if problem.layouts.page_table and len(problem.layouts.page_table.shape) != 2:
        return "it takes a page table with a row for each request, not one list of pages"
    if problem.scale <= 0:  # they scale after they mask
        return f"its scale must be positive, but is {problem.scale}"
    for name in ("q", "k", "v", "qv"):
        if (layout := layouts[name]) and any(step * ITEM_BYTES[layout.dtype] % 16 for step in layout.strides[:-1]):
            return f"{name} has strides {layout.strides}, but even an axis of size 1 must step by multiples of 16 bytes"
    return _unknown_field(problem, (*_PROBLEM_FIELDS, *takes))


def window_refusal(problem: Problem) -> str | None:
    """For a library whose only window is the causal one."""
    if problem.window_right > 0 or (problem.window_left >= 0 and problem.window_right < 0):
        return f"its windows are causal, but this is {(problem.window_left, problem.window_right)}"
    return None


def target_refusal(arch: str) -> str | None:
    if not arch:
        return "this is not an NVIDIA GPU"
    return f"it needs an A100 or a later GPU, but this is {arch}" if int(arch[3:].rstrip("a")) < 80 else None
