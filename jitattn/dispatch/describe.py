"""From a call's arguments to the problems that families see."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor, empty_like, empty_strided  # the quickest of torch's allocators to call

from jitattn.core import devices, options, settings, targets
from jitattn.core.dtypes import FP8
from jitattn.core.options import ATTENTION, DESCALE, OPTIONS, Op
from jitattn.core.problem import Arguments, Call, Device, Layout, Problem
from jitattn.dispatch import bound_hooks, layers
from jitattn.dispatch.checks import Checker
from jitattn.dispatch.layers import Layer

Maker: TypeAlias = Callable[[Call], Tensor]

_BROADCAST = frozenset((*options.names_of(DESCALE), "alibi_slopes"))
_OF_THE_APPEND = tuple(name for name, option in OPTIONS.items() if Op.APPEND in option.ops)
_ONLY_OF_THE_APPEND = ("k_new", "v_new", *(name for name in _OF_THE_APPEND if Op.FORWARD not in OPTIONS[name].ops))
_APPEND_SOURCES = {"k": "k_new", "v": "v_new", "k_cache": "k", "v_cache": "v", "cache_seqlens": "seqused_k"}


@dataclass(slots=True)
class Description:
    problem: Problem
    device: torch.device
    differentiable: tuple[str, ...]  # the call's floating tensors
    makers: list[tuple[str, Maker]]  # of tensors that replace or join the call's, in their order
    renamed: dict[Op, dict[str, str]]  # where the call holds an operand under another name. A layer's is shared.
    layer: Layer | None = None  # unless hooks or gradients set the call apart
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
    layer, checker = layers.check(call, _complete)
    layouts, problem = checker.layouts, checker.options
    description = Description(problem, checker.device, layer.floats, [], layer.renamed, layer)
    for adapt in layer.adapters:
        adapt(checker, description)
    problem.memo = layer.memo_for(layouts)
    if problem.return_softmax_lse and "lse" not in layouts:  # after the memo, as its strides change with the sizes
        layouts["lse"] = contiguous(lse_shape(checker.out_shape), "float32")
        description.makers.append(("lse", empty(layouts["lse"], checker.device)))
    problem.max_seqlen_q, problem.max_seqlen_k = _bounds(checker, description.append is not None)
    if "hooks" in call:
        known = len(layouts)
        bound_hooks.add_to(problem, call, checker.device)
        description.differentiable += tuple(layouts)[known:]
        problem.memo = description.layer = None
    if followed := needs_gradients(call, description.differentiable):
        problem.needs_gradients = True
        description.has_backward, description.layer = has_backward(call, followed), None
    return description


def _complete(layer: Layer) -> None:
    """Chooses the adapters that the layer's calls need. Each changes a checker's layouts, and adds makers."""
    checker = layer.checker
    layouts, problem = checker.layouts, checker.options
    problem.device = device_of(checker.device)
    adapters: list[Callable[[Checker, Description], None]] = [functools.partial(_copy, name) for name in layer.copied]
    renamed = layer.renamed[Op.FORWARD] = {}
    # Kernels take the lengths of cached keys as `seqused_k` alone.
    if problem.cache_seqlen is not None:
        adapters.append(_fill_lengths)
    elif "page_table" in layouts and "cu_seqlens_k" in layouts:
        adapters.append(_drop_key_offsets)
    if broadcast := [name for name in layouts if name in _BROADCAST]:
        adapters.append(functools.partial(_broadcast, broadcast))
    if "k_new" in layouts:
        sources = _APPEND_SOURCES | {name: name for name in _OF_THE_APPEND if name in layouts}
        results = {"seqused_k": "new_seqlens"}
        if "rotary_cos" in layouts:
            sources["q"], results["q"] = "q", "rotated_q"
        adapters.append(functools.partial(_append, sources, results))
        layer.renamed[Op.APPEND] = _APPEND_SOURCES
        renamed |= results
    if problem.only_qv:
        adapters.append(_without_qk)
        renamed |= {"q": "zero_q", "k": "k_of_v"}
    if "out" in layouts:
        adapters.append(_check_out)
    elif "q" not in renamed and (layouts["q"].shape, layouts["q"].dtype) == (checker.out_shape, checker.out_dtype):
        adapters.append(_make_out_like_q)
    else:
        adapters.append(_make_out)
    if layer.stages_out:
        adapters.append(_stage_out)
        renamed["out"] = "staged_out"
    layer.adapters = adapters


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
    return replace(forward, differentiable=(), renamed={Op.BACKWARD: forward.renamed[Op.FORWARD]}, layer=None)


def contiguous(shape: tuple[int, ...], dtype: Any) -> Layout:
    return tuple.__new__(Layout, (shape, _strides_over(shape[1:]), dtype))  # takes half as long as `Layout`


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


def _copy(field: str, checker: Checker, description: Description) -> None:
    shape, _, dtype = checker.layouts[field]
    checker.layouts[field] = contiguous(shape, dtype)
    description.makers.append((field, copy_of(field)))


def _fill_lengths(checker: Checker, description: Description) -> None:
    filled, shape = checker.options.cache_seqlen, (checker.batch,)
    checker.layouts["seqused_k"] = contiguous(shape, "int32")
    description.makers.append(("seqused_k", lambda call: call["v"].new_full(shape, filled, dtype=torch.int32)))


def _drop_key_offsets(checker: Checker, description: Description) -> None:
    del checker.layouts["cu_seqlens_k"]
    if "seqused_k" not in checker.layouts:
        checker.layouts["seqused_k"] = contiguous((checker.batch,), "int32")
        description.makers.append(("seqused_k", lambda call: call["cu_seqlens_k"].diff()))


def _broadcast(fields: Iterable[str], checker: Checker, _: Description) -> None:
    """Descales and slopes are broadcast in their layouts alone, which costs a repeated call nothing."""
    layouts, problem = checker.layouts, checker.options
    for field in fields:
        (shape, strides, dtype), is_descale = layouts.pop(field), field != "alibi_slopes"
        if not is_descale or layouts[checker.q if field == "q_descale" else "v"].dtype == FP8:
            strides = (0, 0, *(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)))[-2:]
            layouts[field] = Layout((checker.batch, problem.kv_heads if is_descale else problem.heads), strides, dtype)


def repeats(layout: Layout) -> bool:
    shape, strides, _ = layout
    return 0 in strides and 0 not in shape and any(n > 1 and not s for n, s in zip(shape, strides, strict=True))


def _make_out(checker: Checker, description: Description) -> None:
    out = checker.layouts["out"] = contiguous(checker.out_shape, checker.out_dtype)
    description.makers.append(("out", empty(out, checker.device)))


def _make_out_like_q(checker: Checker, description: Description) -> None:
    shape, strides, _ = q = checker.layouts["q"]
    if strides == _strides_over(shape[1:]):
        checker.layouts["out"] = q
        description.makers.append(OUT_LIKE_Q)
    else:
        _make_out(checker, description)


def _check_out(checker: Checker, _: Description) -> None:
    shape, strides, _dtype = out = checker.layouts["out"]
    if (strides[-1] != 1 and shape[-1] != 1 and 0 not in shape) or repeats(out):
        raise ValueError(f"out has strides {strides}, but needs a last stride of 1 and none of 0. Use torch.empty.")


def _stage_out(checker: Checker, description: Description) -> None:
    checker.layouts["out"] = contiguous(checker.out_shape, checker.out_dtype)
    description.makers.append(("staged_out", copy_of("out")))  # not empty, since padding rows keep their contents


def lse_shape(out_shape: tuple[int, ...]) -> tuple[int, ...]:
    *batch, tokens, heads, _ = out_shape
    return (*batch, heads, tokens)


def _append(sources: dict[str, str], results: dict[str, str], checker: Checker, description: Description) -> None:
    """Also gives attention the append's results in place of its lengths and queries."""
    layouts, problem, arguments = checker.layouts, description.problem, Arguments()
    for field in ("k", "v"):
        if repeats(layouts[field]):
            raise ValueError(
                f"{checker.names[field]} has strides {layouts[field].strides}, so its slots share memory and cannot be "
                "appended to. Use a cache that is not expanded."
            )
    own = vars(arguments)
    for name, source in sources.items():
        own[name] = layouts[source]
    for name, result in results.items():
        own[result] = layouts[name] = contiguous(layouts[name].shape, layouts[name].dtype)
        description.makers.append((result, empty(own[result], checker.device)))
    for name in _ONLY_OF_THE_APPEND:
        layouts.pop(name, None)
    variant = replace(problem.variant, head_dim=layouts["k"].shape[-1]) if problem.only_qv else problem.variant
    description.append = problem.replace(op=Op.APPEND, variant=variant, layouts=arguments)
    description.append.memo = cast("Layer", description.layer).memo_for(own, Op.APPEND)


def _bounds(checker: Checker, appends: bool) -> tuple[int, int]:
    """A stated bound counts only where the lengths are on the device, and never beyond what the tensors can hold."""
    layouts, options = checker.layouts, checker.options
    queries, keys = layouts["out"].shape[-3], checker.capacity
    most_queries, most_keys, filled = options.max_seqlen_q, options.max_seqlen_k, options.cache_seqlen
    if most_queries is not None and most_queries < queries and "cu_seqlens_q" in layouts:
        queries = most_queries or 1
    if appends:
        return queries, keys
    if filled is not None:
        keys = filled
    elif most_keys is not None and most_keys < keys and ("seqused_k" in layouts or "cu_seqlens_k" in layouts):
        keys = most_keys
    return queries, keys


def _without_qk(checker: Checker, description: Description) -> None:
    layouts = checker.layouts
    qv, v, head_dim = layouts["qv"], layouts["v"], description.problem.variant.head_dim
    shape = (*qv.shape[:-1], head_dim)
    layouts["q"] = contiguous(shape, qv.dtype)
    layouts["k"] = Layout((*v.shape[:-1], head_dim), v.strides, v.dtype)
    description.makers.append(("zero_q", lambda call: call["qv"].new_zeros(shape)))
    description.makers.append(("k_of_v", lambda call: call["v"][..., :head_dim]))
