"""FlashAttention-3. It reads no length on the host, so a CUDA graph can capture it."""

import functools
from typing import Any

import torch

from jitattn.core.dtypes import FP8
from jitattn.core.problem import Arguments, Problem
from jitattn.core.targets import HOPPER
from jitattn.core.variant import Variant
from jitattn.families.family import DESCALES, FLASH_ATTENTION, Family, Serves, up_to
from jitattn.families.peers import flash_builds, limits, results
from jitattn.families.peers.flash_builds import Build

_CACHE_ONLY = ("page_table", "cache_batch_idx", "cache_leftpad")  # its varlen function lacks these, or drops them


def general_refusal(variant: Variant) -> str | None:
    """What no build serves."""
    dim, dim_v = variant.head_dim, variant.head_dim_v
    if variant.dtype != variant.kv_dtype:
        return "it takes an fp8 cache only with fp8 queries"
    if dim <= 64 and dim_v in (256, 512) and variant.dtype != FP8:
        return None
    if variant.qv:  # at other sizes, some builds drop qv in silence
        return "it takes qv only at 16 bits, with head sizes of at most 64 for keys and 256 or 512 for values"
    if dim == dim_v <= 256 or (128 < dim <= 192 and 96 < dim_v <= 128):
        return None
    return f"it has no kernels for head sizes {dim} and {dim_v}"


def _variant_limit(variant: Variant, _: str) -> str | None:
    if reason := general_refusal(variant):  # first, since finding a build can mean a download
        return reason
    return build if isinstance(build := flash_builds.find(), str) else build_refusal(build, variant)


def build_refusal(build: Build, variant: Variant) -> str | None:
    needs = {
        "FP16": variant.dtype == "float16" and "float16",
        "FP8": variant.dtype == FP8 and "fp8",
        "LOCAL": variant.mask == "local" and "windows and chunks",
        "PAGEDKV": variant.page_size > 0 and "pages",
        "SOFTCAP": variant.softcap and "soft caps",
        "HDIMDIFF64": variant.head_dim < variant.head_dim_v and "values that are wider than keys",
        "HDIMDIFF192": variant.head_dim > variant.head_dim_v and "values that are narrower than keys",
    }
    lacking = [what for flag, what in needs.items() if what and flag in build.disabled]
    return f"{build.name} was built without {lacking[0]}" if lacking else None


def _needs_varlen(problem: Problem) -> bool:
    return problem.layouts.cu_seqlens_k is not None or problem.layouts.seqused_q is not None


def _limit(problem: Problem) -> str | None:
    for name in _CACHE_ONLY:
        if getattr(problem.layouts, name) and _needs_varlen(problem):
            return f"it does not take {name} together with seqused_q or cu_seqlens_k"
    return limits.of_all(problem)


def _run(build: Any, problem: Problem, operands: Arguments) -> None:
    if not (problem.key_capacity and operands.k.numel()):  # it would give an lse of +inf
        results.deliver(operands, *results.without_keys(operands))
        return
    keywords = {
        "qv": operands.qv,
        "cu_seqlens_q": operands.cu_seqlens_q,
        "max_seqlen_q": operands.q.shape[-3],  # it drops what lies beyond a bound, so it gets only true ones
        "softmax_scale": problem.softmax_scale,
        "causal": problem.window_right == 0,
        "window_size": (problem.window_left, problem.window_right),
        "attention_chunk": problem.attention_chunk,
        "softcap": problem.softcap,
        "num_splits": int(problem.num_splits == 1 or "SPLIT" in build.disabled),
        "sm_margin": min(problem.sm_margin, problem.device.sms // 2),
    }
    for name in DESCALES:
        if layout := getattr(problem.layouts, name):
            keywords[name] = getattr(operands, name).as_strided(layout.shape, layout.strides)
    if _needs_varlen(problem):
        function = build.module.flash_attn_varlen_func
        keywords |= {name: getattr(operands, name) for name in ("cu_seqlens_k", "seqused_q", "seqused_k")}
        keywords |= {"max_seqlen_k": problem.key_capacity, build.varlen_lse_keyword: True}
    else:
        function = build.module.flash_attn_with_kvcache
        keywords |= {name: getattr(operands, name) for name in _CACHE_ONLY}
        if operands.page_table is not None:  # it loads whole tiles, so it follows entries left of a window
            keywords["page_table"] = operands.page_table.clamp(0, len(operands.k) - 1)
        if (lengths := operands.seqused_k) is None:  # SGLang's builds have only the kernels that read lengths
            lengths = operands.k.new_full((problem.batch,), problem.key_capacity, dtype=torch.int32)
        keywords |= {"cache_seqlens": lengths, "return_softmax_lse": True}
    out, lse, *_scratch = function(operands.q, operands.k, operands.v, **keywords)
    results.deliver(operands, out, lse.transpose(-1, -2))


FAMILIES = (
    Family(
        name="flash_attn",
        archs={HOPPER},
        serves=Serves(options=FLASH_ATTENTION | {"qv"}, head_dims=[(up_to(256), up_to(256)), (up_to(64), (512,))]),
        variant_limit=_variant_limit,
        limit=_limit,
        steps=lambda problem: (functools.partial(_run, flash_builds.find(), problem),),
    ),
)
