"""From a call's arguments to the problems that families see."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, empty_like, empty_strided  # the quickest of torch's allocators to call

from jitattn.core import devices, options, settings, targets
from jitattn.core.dtypes import FP8, ITEM_BYTES, DType
from jitattn.core.options import DESCALE, INDEXES, OFFSETS, OPTIONS, PER_REQUEST, ROWS, SPECIALISING, TOKENS, Op
from jitattn.core.problem import Arguments, Call, Device, Layout, Problem
from jitattn.core.variant import Mask, Variant, mask_for
from jitattn.dispatch import bound_hooks
from jitattn.dispatch.checks import Checker
from jitattn.dispatch.spellings import PLAIN, PLANNED

Maker: TypeAlias = Callable[[Call], Tensor]

# With only_qv, q is zero and k is a slice of v. At this head size that is MLA's own variant, so it needs no new kernel.
_ONLY_QV_HEAD_DIM = 64

_TOKENS = frozenset(options.names_of(TOKENS)) - {"out"}
_UNIT_STRIDE = frozenset(options.names_of(OFFSETS, PER_REQUEST, INDEXES, ROWS))
_SPECIALISING = frozenset(each.name for each in SPECIALISING)
_BROADCAST = frozenset((*options.names_of(DESCALE), "alibi_slopes"))
_OF_THE_APPEND = tuple(name for name, option in OPTIONS.items() if Op.APPEND in option.ops)


class Description(NamedTuple):
    problem: Problem
    device: torch.device
    differentiable: Sequence[str]  # the call's floating tensors
    makers: list[tuple[str, Maker]]  # of tensors that replace or join the call's, in their order
    renamed: dict[Op, dict[str, str]]  # where the call holds an operand under another name
    append: Problem | None = None
    has_backward: bool = False  # the call needs gradients, and a backward pass can give all of them

    @property
    def is_empty(self) -> bool:
        problem = self.problem
        return problem.op in (Op.FORWARD, Op.BACKWARD) and (not problem.batch or 0 in problem.layouts.out.shape)


Describe: TypeAlias = Callable[[Call], Description]


@settings.remembered
def device_of(device: torch.device) -> Device:
    if device.type != "cuda" or torch.version.hip:
        return Device("hip" if device.type == "cuda" else device.type, device.index or 0)
    properties = torch.cuda.get_device_properties(device)
    build = devices.build_for(targets.arch_of(properties.major, properties.minor))
    arch = targets.target_of(build)
    return Device("cuda", device.index, arch, properties.multi_processor_count, build * (build != arch))


def needs_gradients(call: Call, names: Iterable[str]) -> tuple[str, ...]:
    """Those of the tensors that autograd follows."""
    return tuple([name for name in names if call[name].requires_grad]) if torch.is_grad_enabled() else ()


def has_backward(call: Call, followed: Iterable[str]) -> bool:
    """For any other call, autograd follows the operations of the torch backend."""
    is_plain = call.get("qv") is None and call.get("k_new") is None and call["v"].dtype != torch.float8_e4m3fn
    return is_plain and all(name in options.LEAVES for name in followed)


def describe(call: Call) -> Description:
    """Checks the call, and works out how its tensors become operands that keep the promises of `Problem`."""
    checker = Checker(call)
    checker.check()
    layouts, problem = checker.layouts, checker.options
    if problem.causal:
        problem.window_right = 0
    variant = problem.variant = _variant_of(checker, problem)
    problem.device = device_of(checker.device)
    if problem.softmax_scale is None:
        channels = (0 if problem.only_qv else variant.head_dim) + (variant.head_dim_v if variant.qv else 0)
        problem.softmax_scale = channels**-0.5

    floats = [name for name, layout in layouts.items() if layout.dtype in ITEM_BYTES]
    makers = _copies(checker, call, variant) + _lengths(checker)
    description = Description(problem, checker.device, differentiable=floats, makers=makers, renamed={Op.FORWARD: {}})
    if not _BROADCAST.isdisjoint(layouts):
        _broadcast(checker)
    if "k_new" in layouts:
        description = description._replace(append=_append(checker, description))
    if problem.only_qv:
        _without_qk(layouts, description)
    _lay_out_results(checker, call, description)
    problem.max_seqlen_q, problem.max_seqlen_k = _bounds(checker, description.append is not None)
    problem.layouts = Arguments(**layouts)
    if "hooks" in call:
        bound_hooks.add_to(problem, call, checker.device)
        floats += vars(problem.layouts).keys() - layouts.keys()
    if followed := needs_gradients(call, floats):
        problem.needs_gradients = True
        return description._replace(has_backward=has_backward(call, followed))
    return description


def describe_backward(call: Call) -> Description:
    """Takes the call of a forward pass, with its results and their gradients."""
    forward = describe(call)
    problem, makers, layouts = forward.problem, forward.makers, vars(forward.problem.layouts)
    for name in ("dout", "lse", "dlse"):
        if (layout := layouts.get(name)) is not None:
            layouts[name] = contiguous(layout.shape, layout.dtype)
            if name == "dout" and not repeats(layout):
                layouts[name] = layout
            elif not call[name].is_contiguous():
                makers.append((name, copy_of(name)))
    is_empty = 0 in (problem.batch, *layouts["q"].shape, *layouts["k"].shape)
    for name in "qkv":
        has_padding = "seqused_q" in layouts if name == "q" else "seqused_k" in layouts or "cache_leftpad" in layouts
        layout = layouts[f"d{name}"] = contiguous(layouts[name].shape, layouts[name].dtype)
        makers.append((f"d{name}", (zeros if is_empty or has_padding else empty)(layout, forward.device)))
    if "sinks" in layouts:
        layouts["dsinks"] = layouts["lse"]
        makers.append(("dsinks", zeros(layouts["lse"], forward.device)))
    problem.op = Op.BACKWARD
    return forward._replace(differentiable=(), renamed={Op.BACKWARD: forward.renamed[Op.FORWARD]})


def _variant_of(checker: Checker, problem: Problem) -> Variant:
    layouts = checker.layouts
    q, v = layouts[checker.q], layouts["v"]
    head_dim = min(_ONLY_QV_HEAD_DIM, v.shape[-1]) if problem.only_qv else q.shape[-1]
    group_size, page_size = problem.heads // problem.kv_heads, v.shape[1] if "page_table" in layouts else 0
    mask = mask_for(problem.window_left, problem.window_right, problem.attention_chunk)
    in_use = _SPECIALISING.intersection((*layouts, *vars(problem)))
    return _variant(q.dtype, v.dtype, head_dim, v.shape[-1], group_size, mask, page_size, in_use)


@functools.cache
def _variant(
    dtype: DType, kv_dtype: DType, dim: int, dim_v: int, group: int, mask: Mask, page_size: int, in_use: frozenset[str]
) -> Variant:
    switches: dict[str, Any] = {name: not OPTIONS[name].default for name in in_use}
    return Variant(dtype, kv_dtype, dim, dim_v, group_size=group, mask=mask, page_size=page_size, **switches)


def contiguous(shape: tuple[int, ...], dtype: Any) -> Layout:
    strides: tuple[int, ...] = ()
    stride = 1
    for size in shape[::-1]:
        strides, stride = (stride, *strides), stride * (size or 1)
    return Layout(shape, strides, dtype)


def copy_of(name: str) -> Maker:
    """Unlike `contiguous`, also copies a tensor that is contiguous at a misaligned address."""
    return lambda call: call[name].clone(memory_format=torch.contiguous_format)


def layout_fault(tensor: Tensor, layout: Layout, variant: Variant) -> str | None:
    """Why a kernel cannot take this q, k, v or the like as it is."""
    shape, strides, dtype = layout
    if 0 in shape:
        return None
    if strides[-1] != 1 and shape[-1] != 1:
        return f"has strides {strides}, but its last stride must be 1"
    past, step = tensor.data_ptr() % 16, 16 // ITEM_BYTES[dtype]
    if not past and not math.gcd(*strides[:-1]) % step:  # the usual case, in the fewest steps
        return None
    if not (alignment := variant.alignment(dtype)):  # only torch serves it, and torch takes any address
        return None
    if past % alignment:
        return f"starts {past} bytes past a multiple of 16, but must be aligned to {alignment} bytes"
    for axis in range(len(shape) - 1):
        if strides[axis] * ITEM_BYTES[dtype] % alignment and shape[axis] != 1:
            return f"has strides {strides}, but they must keep each head aligned to {alignment} bytes"
    return None


def empty(layout: Layout, device: torch.device) -> Maker:
    shape, strides, dtype = layout.shape, layout.strides, getattr(torch, layout.dtype)
    return lambda _: empty_strided(shape, strides, dtype=dtype, device=device)


def zeros(layout: Layout, device: torch.device) -> Maker:
    make = empty(layout, device)
    return lambda call: make(call).zero_()


@functools.cache
def _out_like(name: str) -> tuple[str, Maker]:
    """`empty_like` has no arguments to parse, which saves a microsecond."""
    return "out", lambda call: empty_like(call[name])


def _copies(checker: Checker, call: Call, variant: Variant) -> list[tuple[str, Maker]]:
    """Inputs that a kernel cannot take as they are go through a copy. A cache raises instead."""
    layouts, copies = checker.layouts, []
    cached = checker.options.entry not in (PLAIN, PLANNED) or "page_table" in layouts
    for field, layout in layouts.items():
        if field in _TOKENS:
            if not (fault := layout_fault(call[field], layout, variant)):
                continue
            if cached and field in ("k", "v"):
                name = checker.names[field]
                raise ValueError(f"{name} {fault}. A cache is never copied: allocate {name} with such a layout.")
        elif field not in _UNIT_STRIDE or layout.strides[-1] == 1 or layout.shape[-1] <= 1:
            continue
        layouts[field] = contiguous(layout.shape, layout.dtype)
        copies.append((field, copy_of(field)))
    return copies


def _lengths(checker: Checker) -> list[tuple[str, Maker]]:
    """Kernels take the lengths of cached keys as `seqused_k` alone."""
    layouts, filled, shape = checker.layouts, checker.options.cache_seqlen, (checker.batch,)
    if filled is not None:
        layouts["seqused_k"] = contiguous(shape, "int32")
        return [("seqused_k", lambda call: call["v"].new_full(shape, filled, dtype=torch.int32))]
    if "page_table" in layouts and layouts.pop("cu_seqlens_k", None) is not None and "seqused_k" not in layouts:
        layouts["seqused_k"] = contiguous(shape, "int32")
        return [("seqused_k", lambda call: call["cu_seqlens_k"].diff())]
    return []


def _broadcast(checker: Checker) -> None:
    """Descales and slopes are broadcast in their layouts alone, which costs a repeated call nothing."""
    layouts, problem = checker.layouts, checker.options
    for field in [field for field in layouts if field in _BROADCAST]:
        (shape, strides, dtype), is_descale = layouts.pop(field), field != "alibi_slopes"
        if not is_descale or layouts[checker.q if field == "q_descale" else "v"].dtype == FP8:
            strides = (0, 0, *(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)))[-2:]
            layouts[field] = Layout((checker.batch, problem.kv_heads if is_descale else problem.heads), strides, dtype)


def repeats(layout: Layout) -> bool:
    shape, strides, _ = layout
    return 0 in strides and 0 not in shape and any(n > 1 and not s for n, s in zip(shape, strides, strict=True))


def _lay_out_results(checker: Checker, call: Call, description: Description) -> None:
    layouts, makers, renamed = checker.layouts, description.makers, description.renamed[Op.FORWARD]
    fresh = contiguous(checker.out_shape, checker.out_dtype)
    if (given := layouts.get("out")) is None:
        layouts["out"], is_like_q = fresh, fresh == layouts["q"]
        makers.append(_out_like(renamed.get("q", "q")) if is_like_q else ("out", empty(fresh, checker.device)))
    elif 0 not in given.shape:
        if (given.strides[-1] != 1 and given.shape[-1] != 1) or repeats(given):
            raise ValueError(
                f"out has strides {given.strides}, but needs a last stride of 1 and none of 0. Use torch.empty."
            )
        if layout_fault(call["out"], given, description.problem.variant):
            layouts["out"], renamed["out"] = fresh, "staged_out"
            makers.append(("staged_out", copy_of("out")))  # not empty, since padding rows keep their contents
    if checker.options.return_softmax_lse and "lse" not in layouts:
        layouts["lse"] = contiguous(lse_shape(fresh.shape), "float32")
        makers.append(("lse", empty(layouts["lse"], checker.device)))


def lse_shape(out_shape: tuple[int, ...]) -> tuple[int, ...]:
    *batch, tokens, heads, _ = out_shape
    return (*batch, heads, tokens)


def _append(checker: Checker, description: Description) -> Problem:
    """Also gives attention the append's results in place of its lengths and queries."""
    layouts, problem, renamed = checker.layouts, description.problem, description.renamed
    for field in ("k", "v"):
        if repeats(layouts[field]):
            raise ValueError(
                f"{checker.names[field]} has strides {layouts[field].strides}, so its slots share memory and cannot be "
                "appended to. Use a cache that is not expanded."
            )
    renamed[Op.APPEND] = {"k": "k_new", "v": "v_new", "k_cache": "k", "v_cache": "v", "cache_seqlens": "seqused_k"}
    own = {name: layouts[source] for name, source in renamed[Op.APPEND].items()}
    own |= {name: layouts[name] for name in _OF_THE_APPEND if name in layouts}
    results = {"seqused_k": "new_seqlens"}
    if "rotary_cos" in layouts:
        own["q"], results["q"] = layouts["q"], "rotated_q"
    for name, result in results.items():
        own[result] = layouts[name] = contiguous(layouts[name].shape, layouts[name].dtype)
        description.makers.append((result, empty(own[result], checker.device)))
    renamed[Op.FORWARD] |= results
    for name in ("k_new", "v_new", *(name for name in _OF_THE_APPEND if Op.FORWARD not in OPTIONS[name].ops)):
        layouts.pop(name, None)
    variant = replace(problem.variant, head_dim=layouts["k"].shape[-1]) if problem.only_qv else problem.variant
    return problem.replace(op=Op.APPEND, variant=variant, layouts=Arguments(**own))


def _bounds(checker: Checker, appends: bool) -> tuple[int, int]:
    """A stated bound counts only where the lengths are on the device, and never beyond what the tensors can hold."""
    layouts, options = checker.layouts, checker.options
    queries, keys = layouts["out"].shape[-3], checker.capacity
    if options.max_seqlen_q is not None and "cu_seqlens_q" in layouts:
        queries = min(queries, options.max_seqlen_q or 1)
    if not appends:
        if options.cache_seqlen is not None:
            keys = options.cache_seqlen
        elif options.max_seqlen_k is not None and ("seqused_k" in layouts or "cu_seqlens_k" in layouts):
            keys = min(keys, options.max_seqlen_k)
    return queries, keys


def _without_qk(layouts: dict[str, Layout], description: Description) -> None:
    qv, v, head_dim = layouts["qv"], layouts["v"], description.problem.variant.head_dim
    shape = (*qv.shape[:-1], head_dim)
    layouts["q"] = contiguous(shape, qv.dtype)
    layouts["k"] = Layout((*v.shape[:-1], head_dim), v.strides, v.dtype)
    description.makers.append(("zero_q", lambda call: call["qv"].new_zeros(shape)))
    description.makers.append(("k_of_v", lambda call: call["v"][..., :head_dim]))
    description.renamed[Op.FORWARD] |= {"q": "zero_q", "k": "k_of_v"}
