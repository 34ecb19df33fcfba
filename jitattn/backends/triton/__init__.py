"""Triton kernels, which serve every argument on any NVIDIA GPU from the A100 on."""

from __future__ import annotations

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

from jitattn.backends.triton import catalog
from jitattn.backends.triton.tiles import FAMILIES
from jitattn.compiler.recipe import Recipe
from jitattn.problem import AppendProblem, Problem
from jitattn.variant import Variant

if TYPE_CHECKING:
    from jitattn.backends.protocol import AppendRunner, Runner


def _target_refusal(arch: str) -> str | None:
    if arch:
        return None if arch in FAMILIES else f"its targets are {', '.join(FAMILIES)}, but this is {arch}"
    if os.environ.get("TRITON_INTERPRET", "").lower() not in ("1", "true", "on"):
        return "this is not an NVIDIA GPU, and CPU tensors need Triton's interpreter (TRITON_INTERPRET=1)"
    return None if find_spec("triton") else "its interpreter needs Triton, which is not installed"


def variant_refusal(variant: Variant, arch: str) -> str | None:
    if reason := _target_refusal(arch):
        return reason
    if "float32" in (variant.dtype, variant.kv_dtype):
        return "it has no float32 kernels"
    dim, dim_v = variant.head_dim, variant.head_dim_v
    if max(dim, dim_v) > 256 and (dim > 64 or dim_v > 512):
        return f"its head sizes end at 256, or at 64 for keys with 512 for values, but these are {dim} and {dim_v}"
    return None


def recipes(variant: Variant, arch: str) -> tuple[Recipe, ...]:
    return (*(catalog.attention(role, variant, arch) for role in ("prefill", "decode")), catalog.merge(variant, arch))


def append_recipes(variant: Variant, arch: str) -> tuple[Recipe, ...]:
    return (catalog.append(variant, arch),)


def states_recipe(variant: Variant, arch: str) -> Recipe:
    """The kernel of `merge_state` and its kin, for the variant's outputs."""
    return catalog.states(variant.out_dtype, arch)


def refusal(problem: Problem | AppendProblem) -> str | None:
    if not problem.device.arch and problem.device.kind != "cpu":
        return f"the device ({problem.device.kind}) is neither an NVIDIA GPU nor the CPU"
    return variant_refusal(problem.variant, problem.device.arch)


append_refusal = refusal


def prepare(problem: Problem) -> Runner:
    from jitattn.backends.triton import attention

    return attention.prepare(problem)


def prepare_append(problem: AppendProblem) -> AppendRunner:
    from jitattn.backends.triton import append

    return append.prepare(problem)
