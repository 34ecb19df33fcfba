"""From FlashInfer's scales to the kernels', and from the kernels' results to FlashInfer's."""

import math
from typing import Any, TypeAlias

import torch
from torch import Tensor

from jitattn.api.wrappers.arguments import FP8, one_of
from jitattn.api.wrappers.plan import Attention, Descales
from jitattn.core.scalars import real

Scale: TypeAlias = float | Tensor | None
Scales: TypeAlias = tuple[Scale, Scale, Scale]  # of q, k and v

LOG2_E = math.log2(math.e)


def by_position(attention: Attention, extras: tuple[Any, ...], by_keyword: Scales) -> Scales:
    """Three extra arguments of a run with fp8 queries are the scales of q, k and v."""
    if len(extras) != 3 or attention.sizes.q_dtype != FP8:
        raise NotImplementedError(
            f"run got {len(extras)} extra positional arguments, but jitattn serves only the three scales of fp8 q, k "
            "and v. Pass q_scale, k_scale, v_scale and sinks by keyword, and let score_mod capture a variant's tensors."
        )
    scales = []
    for name, scale, other in zip("qkv", extras, by_keyword, strict=True):
        if scale is not None and other is not None:
            raise TypeError(f"Got the scale of {name} both by position and as {name}_scale. Pass their product once.")
        has_heads = isinstance(scale, Tensor) and scale.ndim == 1  # by position, one axis is never the requests
        scales.append(scale[None] if has_heads else other if scale is None else scale)
    return scales[0], scales[1], scales[2]


def scales_of(attention: Attention, scales: Scales) -> tuple[float, Descales, float]:
    """The scale of the scores, the descales, and a factor for the output where the kernel has no place for it."""
    if attention.names.qv:
        return *_latent_scales(attention, *scales), 1.0
    sizes, (q_scale, k_scale, v_scale) = attention.sizes, scales
    q_factor, q_descale = _split("q_scale", q_scale, sizes.q_dtype, attention)
    k_factor, k_descale = _split("k_scale", k_scale, sizes.kv_dtype, attention)
    v_factor, v_descale = _split("v_scale", v_scale, sizes.kv_dtype, attention)
    if v_factor != 1 and sizes.kv_dtype == FP8:
        v_factor, v_descale = 1.0, _constant(v_factor, attention)
    return attention.scale * q_factor * k_factor, (q_descale, k_descale, v_descale), v_factor


def _latent_scales(attention: Attention, q_scale: Scale, kpe_scale: Scale, ckv_scale: Scale) -> tuple[float, Descales]:
    """Each cache has its share in the scores, so neither's scale can join the scale of both."""
    factor, q_descale = _split("q_scale", q_scale, attention.sizes.q_dtype, attention)
    descales = []
    for name, scale in (("kpe_scale", kpe_scale), ("ckv_scale", ckv_scale)):
        number, descale = _split(name, scale, attention.sizes.kv_dtype, attention)
        if number != 1 and attention.sizes.kv_dtype != FP8:
            raise NotImplementedError(f"{name} is {number}, but jitattn serves it only for an fp8 cache.")
        descales.append(descale if number == 1 else _constant(number, attention))
    return attention.scale * factor, (q_descale, descales[0], descales[1])


def _split(name: str, scale: Scale, dtype: torch.dtype, attention: Attention) -> tuple[float, Tensor | None]:
    """A scale as a number on the host, or as a descale on the device."""
    if not isinstance(scale, Tensor):
        return 1.0 if scale is None else real(name, scale), None
    # The kernels have descales for fp8 alone. Reading any other scale waits for the GPU, as it does in FlashInfer.
    if scale.numel() == 1 and (scale.is_cpu or not (dtype == FP8 or torch.cuda.is_current_stream_capturing())):
        return real(name, scale.item()), None
    if dtype != FP8:
        raise TypeError(
            f"{name} is a tensor of shape {tuple(scale.shape)} on {scale.device}, but what it scales is {dtype} and "
            "not fp8. So it must be one number, and during a graph's capture a float."
        )
    sizes = attention.sizes
    full = (len(attention.batch.keys), sizes.kv_heads)
    if name == "q_scale" and scale.shape[-1:] == (sizes.heads,):
        full = (full[0], sizes.heads)
    # One axis could mean the requests or the heads, and FlashInfer's kernels differ in that.
    if scale.numel() != 1 and (scale.ndim != 2 or any(n not in (1, m) for n, m in zip(scale.shape, full, strict=True))):
        raise ValueError(
            f"{name} has shape {tuple(scale.shape)}, but must be one number, or {full}: (requests, heads). "
            "Those are the KV heads, or for q_scale also the query heads."
        )
    if scale.dtype != torch.float32:
        raise TypeError(f"{name} has dtype {scale.dtype}, but must be torch.float32. Pass {name}.float().")
    return 1.0, scale


def _constant(value: float, attention: Attention) -> Tensor:
    memory = attention.memory
    return memory.constant(value, lambda: torch.full((1,), value, dtype=torch.float32, device=memory.device))


def check_lse(lse: Tensor | None, base: str, layout: str, q: object) -> None:
    """Before the kernel runs, so that a bad `lse` leaves `out` alone."""
    one_of("lse_base", base, ("log2", "ln"))
    one_of("lse_layout", layout, ("NH", "HN"))
    if lse is None or not isinstance(q, Tensor) or q.ndim != 3:  # the run will refuse such a q
        return
    shape = (q.shape[0], q.shape[1]) if layout == "NH" else (q.shape[1], q.shape[0])
    check_result("lse", lse, shape, torch.float32, q.device)


def check_tensor(name: str, given: object, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    if not isinstance(given, Tensor) or given.dtype != dtype:
        found = f"dtype {given.dtype}" if isinstance(given, Tensor) else f"type {type(given).__name__}"
        raise TypeError(f"{name} has {found}, but must be a tensor of {dtype}.")
    if given.shape != shape or given.device != device:
        raise ValueError(f"{name} has shape {tuple(given.shape)} on {given.device}, but must be {shape} on {device}.")


def check_result(name: str, given: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    check_tensor(name, given, shape, dtype, device)
    reach = 1
    for stride, size in sorted(zip(given.stride(), shape, strict=True)):
        if size > 1 and stride < reach and 0 not in shape:
            raise ValueError(f"{name} has strides {given.stride()}, so its entries share memory. Use torch.empty.")
        reach += stride * (size - 1)


def converted_lse(natural: Tensor, target: Tensor | None, base: str, layout: str) -> Tensor:
    """Takes the kernels' natural logarithms, as (heads, tokens), and makes at most one pass over them."""
    source, factor = natural.T if layout == "NH" else natural, LOG2_E if base == "log2" else 1.0
    if target is None:
        if source is natural and factor == 1:
            return natural
        target = natural.new_empty(source.shape)
    if natural.requires_grad or torch.compiler.is_compiling():  # neither takes a strided `out=`
        return target.copy_(source * factor)
    return torch.mul(source, factor, out=target)
