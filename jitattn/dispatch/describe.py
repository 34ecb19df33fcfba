"""From a call's arguments to the problems that families see."""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor, empty_like, empty_strided  # the quickest of torch's allocators to call

from jitattn.core import devices, options, settings, targets
from jitattn.core.dtypes import FP8
from jitattn.core.options import ATTENTION, DESCALE, OPTIONS, Op
from jitattn.core.problem import Arguments, Call, Device, Layout, Problem
from jitattn.dispatch import bound_hooks, layers
from jitattn.dispatch.checks import Checker
from jitattn.dispatch.layers import Layer
from jitattn.dispatch.selection import Selections

Maker: TypeAlias = Callable[[Call], Tensor]

_strides_of = operator.attrgetter("strides")
_BROADCAST = frozenset((*options.names_of(DESCALE), "alibi_slopes"))
_OF_THE_APPEND = tuple(name for name, option in OPTIONS.items() if Op.APPEND in option.ops)
_ONLY_OF_THE_APPEND = ("k_new", "v_new", *(name for name in _OF_THE_APPEND if Op.FORWARD not in OPTIONS[name].ops))


@dataclass(slots=True)
class Description:
    problem: Problem
    device: torch.device
    differentiable: tuple[str, ...]  # the call's floating tensors
    makers: list[tuple[str, Maker]]  # of tensors that replace or join the call's, in their order
    renamed: dict[Op, dict[str, str]]  # where the call holds an operand under another name
    selections: Selections | None = None  # of its layer, unless hooks or gradients set the call apart
    append: Problem | None = None
    has_backward: bool = False  # the call needs gradients, and a backward pass can give all of them

    @property
    def is_empty(self) -> bool:
        problem = self.problem
        return problem.op in ATTENTION and (not problem.batch or 0 in problem.layouts.out.shape)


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
    followed: tuple[str, ...] = ()
    if torch.is_grad_enabled():
        for name in names:
            if call[name].requires_grad:
                followed += (name,)
    return followed


def has_backward(call: Call, followed: Iterable[str]) -> bool:
    """For any other call, autograd follows the operations of the torch backend."""
    is_plain = call.get("qv") is None and call.get("k_new") is None and call["v"].dtype != torch.float8_e4m3fn
    return is_plain and all(name in options.LEAVES for name in followed)


def describe(call: Call) -> Description:
    """Checks the call, and works out how its tensors become operands that keep the promises of `Problem`."""
    layer, checker = layers.check(call)
    layouts, problem = checker.layouts, checker.options
    problem.device = device_of(checker.device)
    makers: list[tuple[str, Maker]] = []
    for field in layer.copied:
        layouts[field] = contiguous(layouts[field].shape, layouts[field].dtype)
        makers.append((field, copy_of(field)))
    description = Description(problem, checker.device, layer.floats, makers, {Op.FORWARD: {}}, layer.selections)
    if problem.cache_seqlen is not None or "page_table" in layouts:
        makers += _lengths(checker)
    if not _BROADCAST.isdisjoint(layouts):
        _broadcast(checker)
    if "k_new" in layouts:
        description.append = _append(layer, checker, description)
    if problem.only_qv:
        _without_qk(layouts, description)
    _lay_out_result(checker, description, layer.stages_out)
    problem.memo = layer.memo_for(*map(_strides_of, layouts.values()))
    if problem.return_softmax_lse and "lse" not in layouts:  # after the memo, as its strides change with the sizes
        layouts["lse"] = contiguous(lse_shape(checker.out_shape), "float32")
        makers.append(("lse", empty(layouts["lse"], checker.device)))
    problem.max_seqlen_q, problem.max_seqlen_k = _bounds(checker, description.append is not None)
    problem.layouts = Arguments(**layouts)
    if "hooks" in call:
        bound_hooks.add_to(problem, call, checker.device)
        description.differentiable += tuple(vars(problem.layouts).keys() - layouts.keys())
        problem.memo = description.selections = None
    if followed := needs_gradients(call, description.differentiable):
        problem.needs_gradients = True
        description.has_backward, description.selections = has_backward(call, followed), None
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
    problem.op, problem.memo = Op.BACKWARD, None
    return replace(forward, differentiable=(), renamed={Op.BACKWARD: forward.renamed[Op.FORWARD]}, selections=None)


def contiguous(shape: tuple[int, ...], dtype: Any) -> Layout:
    return Layout(shape, _strides_over(shape[1:]), dtype)


@functools.lru_cache(maxsize=1024)
def _strides_over(inner_sizes: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for size in inner_sizes[::-1]:
        strides.append(strides[-1] * (size or 1))
    return tuple(strides[::-1])


def copy_of(name: str) -> Maker:
    """Unlike `contiguous`, also copies a tensor that is contiguous at a misaligned address."""
    return lambda call: call[name].clone(memory_format=torch.contiguous_format)


def empty(layout: Layout, device: torch.device) -> Maker:
    shape, strides, dtype = layout.shape, layout.strides, getattr(torch, layout.dtype)
    return lambda _: empty_strided(shape, strides, dtype=dtype, device=device)


def zeros(layout: Layout, device: torch.device) -> Maker:
    make = empty(layout, device)
    return lambda call: make(call).zero_()


# `empty_like` has no arguments to parse, which saves a microsecond.
OUT_LIKE_Q: tuple[str, Maker] = "out", lambda call: empty_like(call["q"])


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


def _lay_out_result(checker: Checker, description: Description, stages_out: bool) -> None:
    layouts, makers, renamed = checker.layouts, description.makers, description.renamed[Op.FORWARD]
    fresh = contiguous(checker.out_shape, checker.out_dtype)
    if (given := layouts.get("out")) is None:
        layouts["out"], is_like_q = fresh, fresh == layouts["q"] and "q" not in renamed
        makers.append(OUT_LIKE_Q if is_like_q else ("out", empty(fresh, checker.device)))
    elif 0 not in given.shape:
        if (given.strides[-1] != 1 and given.shape[-1] != 1) or repeats(given):
            raise ValueError(
                f"out has strides {given.strides}, but needs a last stride of 1 and none of 0. Use torch.empty."
            )
        if stages_out:
            layouts["out"], renamed["out"] = fresh, "staged_out"
            makers.append(("staged_out", copy_of("out")))  # not empty, since padding rows keep their contents


def lse_shape(out_shape: tuple[int, ...]) -> tuple[int, ...]:
    *batch, tokens, heads, _ = out_shape
    return (*batch, heads, tokens)


def _append(layer: Layer, checker: Checker, description: Description) -> Problem:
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
    for name in _ONLY_OF_THE_APPEND:
        layouts.pop(name, None)
    variant = replace(problem.variant, head_dim=layouts["k"].shape[-1]) if problem.only_qv else problem.variant
    append = problem.replace(op=Op.APPEND, variant=variant, layouts=Arguments(**own))
    append.memo = layer.memo_for(Op.APPEND, *map(_strides_of, own.values()))
    return append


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
