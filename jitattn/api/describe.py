"""From a call's arguments to the problems that backends see."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from jitattn.api.call import PLAIN, PLANNED, Options, Tensors
from jitattn.api.checks import DESCALES, FP8, INDEXES, Checker, Sizes
from jitattn.devices import arch_of
from jitattn.problem import AppendOperands, AppendProblem, Device, Layout, Operands, Problem
from jitattn.variant import ITEM_BYTES, Variant, mask_for

# Makes the tensor that a backend gets in place of one that the caller gave, or did not give.
Substitute: TypeAlias = Callable[[Any], Tensor | None]

# With only_qv, q is zero and k is a slice of v. At this head size that is MLA's own variant, so it needs no new kernel.
_ONLY_QV_HEAD_DIM = 64

_HEADS = frozenset(("q", "k", "v", "qv", "k_new", "v_new"))
_UNIT_STRIDE = frozenset((*INDEXES, "sinks", "rotary_cos", "rotary_sin"))

_variant = functools.cache(Variant)


class Description(NamedTuple):
    """The steps of a call, in their order."""

    substitutes: dict[str, Substitute]
    append: AppendProblem | None
    late_substitutes: dict[str, Substitute]  # for tensors that the append needs as they are
    problem: Problem
    stages_out: bool  # the caller's `out` is misaligned, so the backend writes to a copy

    @property
    def is_empty(self) -> bool:
        return not self.problem.batch or 0 in self.problem.layouts.out.shape


@functools.cache
def device_of(device: torch.device) -> Device:
    if device.type != "cuda" or torch.version.hip:
        return Device("hip" if device.type == "cuda" else device.type, device.index or 0)
    properties = torch.cuda.get_device_properties(device)
    return Device("cuda", device.index, arch_of(properties.major, properties.minor), properties.multi_processor_count)


def describe(tensors: Tensors, options: Options, needs_gradients: bool) -> Description:
    """Check the tensors, and work out how they become operands that keep the promises of `Problem`."""
    checker = Checker(tensors, options)
    sizes = checker.check()
    layouts, device = checker.layouts, device_of(checker.device)
    left, right = options.window_left, 0 if options.causal else options.window_right
    variant = _variant_of(checker, sizes, mask_for(left, right, options.attention_chunk))
    scale = options.softmax_scale
    if scale is None:
        scale = ((0 if options.only_qv else variant.head_dim) + (variant.head_dim_v if variant.qv else 0)) ** -0.5

    substitutes = _copies(checker, tensors, variant) | _lengths(checker, sizes) | _broadcasts(checker, sizes)
    stages_out = _lay_out_results(checker, tensors, variant)
    append = _append(checker, variant, device, sizes) if "k_new" in layouts else None
    max_seqlen_q, max_seqlen_k = _bounds(checker, sizes)
    late_substitutes = _without_qk(layouts, variant.head_dim) if options.only_qv else {}
    problem = Problem(
        variant,
        device,
        Operands._make(map(layouts.get, Operands._fields)),
        sizes.batch,
        sizes.heads,
        sizes.kv_heads,
        max_seqlen_q,
        max_seqlen_k,
        scale,
        options.softcap,
        left,
        right,
        options.attention_chunk,
        options.num_splits,
        options.sm_margin,
        needs_gradients,
    )
    return Description(substitutes, append, late_substitutes, problem, stages_out)


def _variant_of(checker: Checker, sizes: Sizes, mask: str) -> Variant:
    q, v, options = checker.layouts[checker.q], checker.layouts["v"], checker.options
    return _variant(
        q.dtype,
        v.dtype,
        min(_ONLY_QV_HEAD_DIM, v.shape[-1]) if options.only_qv else q.shape[-1],
        v.shape[-1],
        sizes.heads // sizes.kv_heads,
        mask,
        options.softcap > 0,
        v.shape[1] if "page_table" in checker.layouts else 0,
        "qv" in checker.layouts,
    )


def _contiguous(shape: tuple[int, ...], dtype: str) -> Layout:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size or 1
    return Layout(shape, tuple(reversed(strides)), dtype)


def contiguous_copy(tensor: Tensor) -> Tensor:
    """Unlike `contiguous`, also copies a tensor that is contiguous at a misaligned address."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _layout_fault(tensor: Tensor, layout: Layout, variant: Variant) -> str | None:
    """Why a backend cannot take this q, k, v or the like as it is."""
    shape, strides, dtype = layout
    if 0 in shape:
        return None
    if strides[-1] != 1 and shape[-1] != 1:
        return f"has strides {strides}, but its last stride must be 1"
    past, step = tensor.data_ptr() % 16, 16 // ITEM_BYTES[dtype]  # type: ignore[index]
    if not past and not math.gcd(*strides[:-1]) % step:  # the usual case, in the fewest steps
        return None
    if not variant.heads_are_aligned:  # only torch serves it, and torch takes any address
        return None
    if past:
        return f"starts {past} bytes past a multiple of 16, but must be aligned to 16 bytes"
    for axis in range(len(shape) - 1):
        if strides[axis] % step and shape[axis] != 1:
            return f"has strides {strides}, but they must keep each head aligned to 16 bytes"
    return None


def _copies(checker: Checker, tensors: Tensors, variant: Variant) -> dict[str, Substitute]:
    """Inputs that a backend cannot take as they are go through a copy. A cache raises instead."""
    layouts, copies = checker.layouts, {}
    cached = checker.options.entry not in (PLAIN, PLANNED) or "page_table" in layouts
    for field, (shape, strides, dtype) in layouts.items():
        if field in _HEADS:
            if not (fault := _layout_fault(getattr(tensors, field), layouts[field], variant)):
                continue
            if cached and field in ("k", "v"):
                name = checker.name(field)
                raise ValueError(f"{name} {fault}. A cache is never copied: allocate {name} with such a layout.")
        elif field not in _UNIT_STRIDE or strides[-1] == 1 or shape[-1] <= 1:
            continue
        layouts[field] = _contiguous(shape, dtype)
        copies[field] = lambda tensors, field=field: contiguous_copy(getattr(tensors, field))
    return copies  # type: ignore[return-value]


def _lengths(checker: Checker, sizes: Sizes) -> dict[str, Substitute]:
    """Backends take the lengths of cached keys as `seqused_k` alone."""
    layouts, filled, batch = checker.layouts, checker.options.cache_seqlen, sizes.batch
    substitutes: dict[str, Substitute] = {}
    if filled is not None:
        substitutes["seqused_k"] = lambda tensors: tensors.v.new_full((batch,), filled, dtype=torch.int32)
    elif "page_table" in layouts and "cu_seqlens_k" in layouts:
        del layouts["cu_seqlens_k"]
        substitutes["cu_seqlens_k"] = lambda _: None
        if "seqused_k" not in layouts:
            substitutes["seqused_k"] = lambda tensors: tensors.cu_seqlens_k.diff()
    if "seqused_k" in substitutes:
        layouts["seqused_k"] = _contiguous((batch,), "int32")
    return substitutes


def _broadcasts(checker: Checker, sizes: Sizes) -> dict[str, Substitute]:
    """Descales and slopes are broadcast in their layouts alone, which costs a repeated call nothing."""
    layouts = checker.layouts
    dropped: dict[str, Substitute] = {}
    for field in (*DESCALES, "alibi_slopes"):
        if field not in layouts:
            continue
        if field in DESCALES and layouts[checker.q if field == "q_descale" else "v"].dtype != FP8:
            del layouts[field]
            dropped[field] = lambda _: None
            continue
        shape, strides, dtype = layouts[field]
        strides = (0, 0, *(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)))[-2:]
        layouts[field] = Layout((sizes.batch, sizes.kv_heads if field in DESCALES else sizes.heads), strides, dtype)
    return dropped


def _repeats(layout: Layout) -> bool:
    shape, strides, _ = layout
    return 0 in strides and 0 not in shape and any(n > 1 and not s for n, s in zip(shape, strides, strict=True))


def _lay_out_results(checker: Checker, tensors: Tensors, variant: Variant) -> bool:
    """Adds the layouts of `out` and `lse`. Returns whether the caller's `out` must go through a copy."""
    layouts, shape, staged = checker.layouts, checker.out_shape, False
    if tensors.out is not None and 0 not in shape:
        strides = layouts["out"].strides
        if (strides[-1] != 1 and shape[-1] != 1) or _repeats(layouts["out"]):
            raise ValueError(f"out has strides {strides}, but needs a last stride of 1 and none of 0. Use torch.empty.")
        staged = _layout_fault(tensors.out, layouts["out"], variant) is not None
    if tensors.out is None or staged:
        layouts["out"] = _contiguous(shape, checker.out_dtype)
    if checker.options.wants_lse:
        layouts["lse"] = _contiguous(lse_shape(shape), "float32")
    return staged


def lse_shape(out_shape: tuple[int, ...]) -> tuple[int, ...]:
    *batch, tokens, heads, _ = out_shape
    return (*batch, heads, tokens)


def _append(checker: Checker, variant: Variant, device: Device, sizes: Sizes) -> AppendProblem:
    """Also gives attention the layouts of the append's results."""
    layouts, options = checker.layouts, checker.options
    for field in ("k", "v"):
        if _repeats(layouts[field]):
            raise ValueError(
                f"{checker.name(field)} has strides {layouts[field].strides}, so its slots share memory and cannot be "
                "appended to. Use a cache that is not expanded."
            )
    rotates = "rotary_cos" in layouts
    described = AppendOperands(
        k=layouts["k_new"],
        v=layouts["v_new"],
        k_cache=layouts["k"],
        v_cache=layouts["v"],
        cache_seqlens=layouts["seqused_k"],
        new_seqlens=_contiguous((sizes.batch,), "int32"),
        cu_seqlens_k_new=layouts.get("cu_seqlens_k_new"),
        page_table=layouts.get("page_table"),
        cache_batch_idx=layouts.get("cache_batch_idx"),
        rotary_cos=layouts.get("rotary_cos"),
        rotary_sin=layouts.get("rotary_sin"),
        rotary_seqlens=layouts.get("rotary_seqlens"),
        q=layouts["q"] if rotates else None,
        rotated_q=_contiguous(layouts["q"].shape, variant.dtype) if rotates else None,
        cu_seqlens_q=layouts.get("cu_seqlens_q"),
    )
    layouts["seqused_k"] = described.new_seqlens
    if described.rotated_q is not None:
        layouts["q"] = described.rotated_q
    if options.only_qv:
        variant = replace(variant, head_dim=layouts["k"].shape[-1])
    return AppendProblem(variant, device, described, sizes.batch, options.rotary_interleaved, variant.mask != "full")


def _bounds(checker: Checker, sizes: Sizes) -> tuple[int, int]:
    """A stated bound counts only where the lengths are on the device, and never beyond what the tensors can hold."""
    layouts, options = checker.layouts, checker.options
    queries, keys = layouts["out"].shape[-3], sizes.capacity
    if options.max_seqlen_q is not None and "cu_seqlens_q" in layouts:
        queries = min(queries, options.max_seqlen_q or 1)
    if "k_new" not in layouts:
        if options.cache_seqlen is not None:
            keys = options.cache_seqlen
        elif options.max_seqlen_k is not None and ("seqused_k" in layouts or "cu_seqlens_k" in layouts):
            keys = min(keys, options.max_seqlen_k)
    return queries, keys


def _without_qk(layouts: dict[str, Layout], head_dim: int) -> dict[str, Substitute]:
    qv, v = layouts["qv"], layouts["v"]
    shape = (*qv.shape[:-1], head_dim)
    layouts["q"] = _contiguous(shape, qv.dtype)
    layouts["k"] = Layout((*v.shape[:-1], head_dim), v.strides, v.dtype)
    return {"q": lambda tensors: tensors.qv.new_zeros(shape), "k": lambda tensors: tensors.v[..., :head_dim]}
