"""FlashAttention-3. It reads no length on the host, so a CUDA graph can capture it."""

import functools
from typing import Any

import torch
from torch import Tensor

from jitattn.backends.peers import flash_builds, limits, results
from jitattn.backends.peers.flash_builds import Build
from jitattn.backends.protocol import Runner
from jitattn.compiler.recipe import Recipe
from jitattn.problem import Extras, Operands, Problem
from jitattn.variant import Variant

_DESCALES = ("q_descale", "k_descale", "v_descale")
_CACHE_ONLY = ("page_table", "cache_batch_idx", "cache_leftpad")  # its varlen function lacks these, or drops them
_TAKES = ("softcap", "chunk", "qv", "cache_leftpad", *_DESCALES)


def _head_size_refusal(variant: Variant) -> str | None:
    dim, dim_v = variant.head_dim, variant.head_dim_v
    if dim <= 64 and dim_v in (256, 512) and variant.dtype != "float8_e4m3fn":
        return None
    if variant.qv:  # at other sizes, some builds drop qv in silence
        return "it takes qv only at 16 bits, with head sizes of at most 64 for keys and 256 or 512 for values"
    if dim == dim_v <= 256 or (128 < dim <= 192 and 96 < dim_v <= 128):
        return None
    return f"it has no kernels for head sizes {dim} and {dim_v}"


def variant_refusal(variant: Variant, arch: str) -> str | None:
    if reason := general_refusal(variant, arch):  # first, since finding a build can mean a download
        return reason
    return build if isinstance(build := flash_builds.find(), str) else build_refusal(build, variant)


def general_refusal(variant: Variant, arch: str) -> str | None:
    """What no build serves."""
    if arch != "sm_90a":
        return f"it needs a Hopper GPU, but this is {arch or 'not an NVIDIA GPU'}"
    if reason := limits.variant_refusal(variant, _TAKES) or _head_size_refusal(variant):
        return reason
    if variant.dtype != variant.kv_dtype:
        return "it takes an fp8 cache only with fp8 queries"
    return None


def build_refusal(build: Build, variant: Variant) -> str | None:
    needs = {
        "FP16": variant.dtype == "float16" and "float16",
        "FP8": variant.dtype == "float8_e4m3fn" and "fp8",
        "LOCAL": variant.mask == "local" and "windows and chunks",
        "PAGEDKV": variant.page_size > 0 and "pages",
        "SOFTCAP": variant.softcap and "soft caps",
        "HDIMDIFF64": variant.head_dim < variant.head_dim_v and "values that are wider than keys",
        "HDIMDIFF192": variant.head_dim > variant.head_dim_v and "values that are narrower than keys",
    }
    lacking = [what for flag, what in needs.items() if what and flag in build.disabled]
    return f"{build.name} was built without {lacking[0]}" if lacking else None


def recipes(variant: Variant, arch: str) -> tuple[Recipe, ...]:
    return ()


def _needs_varlen(problem: Problem) -> bool:
    return problem.layouts.cu_seqlens_k is not None or problem.layouts.seqused_q is not None


def refusal(problem: Problem) -> str | None:
    if reason := general_refusal(problem.variant, problem.device.arch) or limits.refusal(problem, _TAKES):
        return reason
    for name in _CACHE_ONLY:
        if getattr(problem.layouts, name) and _needs_varlen(problem):
            return f"it does not take {name} together with seqused_q or cu_seqlens_k"
    return variant_refusal(problem.variant, problem.device.arch)


def prepare(problem: Problem) -> Runner:
    build = flash_builds.find()
    assert isinstance(build, Build)
    return functools.partial(_run, build, problem)


def _run(build: Build, problem: Problem, operands: Operands[Tensor], _: Extras) -> None:
    if not (problem.key_capacity and operands.k.numel()):  # it would give an lse of +inf
        results.deliver(operands, *results.without_keys(operands))
        return
    keywords = {
        "qv": operands.qv,
        "cu_seqlens_q": operands.cu_seqlens_q,
        "max_seqlen_q": operands.q.shape[-3],  # it drops what lies beyond a bound, so it gets only true ones
        "softmax_scale": problem.scale,
        "causal": problem.window_right == 0,
        "window_size": (problem.window_left, problem.window_right),
        "attention_chunk": problem.chunk,
        "softcap": problem.softcap,
        "num_splits": int(problem.num_splits == 1 or "SPLIT" in build.disabled),
        "sm_margin": min(problem.sm_margin, problem.device.multiprocessors // 2),
    }
    for name in _DESCALES:
        if layout := getattr(problem.layouts, name):
            keywords[name] = getattr(operands, name).as_strided(layout.shape, layout.strides)
    out, lse, *_scratch = (_varlen if _needs_varlen(problem) else _with_cache)(build, problem, operands, keywords)
    results.deliver(operands, out, lse.transpose(-1, -2))


def _varlen(build: Build, problem: Problem, operands: Operands[Tensor], keywords: dict[str, Any]) -> Any:
    return build.module.flash_attn_varlen_func(
        operands.q,
        operands.k,
        operands.v,
        cu_seqlens_k=operands.cu_seqlens_k,
        max_seqlen_k=problem.key_capacity,
        seqused_q=operands.seqused_q,
        seqused_k=operands.seqused_k,
        **{build.varlen_lse_keyword: True},
        **keywords,
    )


def _with_cache(build: Build, problem: Problem, operands: Operands[Tensor], keywords: dict[str, Any]) -> Any:
    table, lengths = operands.page_table, operands.seqused_k
    if table is not None:
        table = table.clamp(0, len(operands.k) - 1)  # it loads whole tiles, so it follows entries left of a window
    if lengths is None:  # SGLang's builds have only the kernels that read lengths
        lengths = torch.full((problem.batch,), problem.key_capacity, dtype=torch.int32, device=operands.k.device)
    return build.module.flash_attn_with_kvcache(
        operands.q,
        operands.k,
        operands.v,
        cache_seqlens=lengths,
        cache_batch_idx=operands.cache_batch_idx,
        cache_leftpad=operands.cache_leftpad,
        page_table=table,
        return_softmax_lse=True,
        **keywords,
    )
