"""Triton kernels, which serve every argument on any NVIDIA GPU from the A100 on."""

from __future__ import annotations

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

from jitattn.backends.triton import catalog
from jitattn.backends.triton.tiles import FAMILIES, padded
from jitattn.compiler.recipe import Recipe
from jitattn.problem import AppendProblem, Problem
from jitattn.variant import Variant

if TYPE_CHECKING:
    from jitattn.backends.protocol import AppendRunner, Runner


def _variant_refusal(variant: Variant) -> str | None:
    if "float32" in (variant.dtype, variant.kv_dtype):
        return "it has no float32 kernels"
    dim, dim_v = variant.head_dim, variant.head_dim_v
    if max(dim, dim_v) > 256 and (padded(dim) > 64 or dim_v > 512):
        return f"its head sizes end at 256, or at 64 for keys with 512 for values, but these are {dim} and {dim_v}"
    return None


def variant_refusal(variant: Variant, arch: str) -> str | None:
    if arch not in FAMILIES:
        return f"its targets are {', '.join(FAMILIES)}, but this is {arch or 'not an NVIDIA GPU'}"
    return _variant_refusal(variant)


def recipes(variant: Variant, arch: str) -> tuple[Recipe, ...]:
    return (*(catalog.attention(role, variant, arch) for role in ("prefill", "decode")), catalog.merge(variant, arch))


def append_recipes(variant: Variant, arch: str) -> tuple[Recipe, ...]:
    return (catalog.append(variant, arch),)


def refusal(problem: Problem | AppendProblem) -> str | None:
    if problem.device.kind != "cpu":
        return variant_refusal(problem.variant, problem.device.arch)
    if os.environ.get("TRITON_INTERPRET", "").lower() not in ("1", "true", "on"):
        return "it takes CPU tensors only in Triton's interpreter, under TRITON_INTERPRET=1"
    if find_spec("triton") is None:
        return "its interpreter needs Triton, which is not installed"
    return _variant_refusal(problem.variant)


append_refusal = refusal


def prepare(problem: Problem) -> Runner:
    from jitattn.backends.triton import attention

    return attention.prepare(problem)


def prepare_append(problem: AppendProblem) -> AppendRunner:
    from jitattn.backends.triton import append

    return append.prepare(problem)
