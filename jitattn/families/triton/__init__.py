"""Triton kernels, which serve every argument on any NVIDIA GPU from the A100 on."""

import os
from dataclasses import replace
from importlib.util import find_spec

from jitattn.compiler.recipe import Recipe
from jitattn.core.dtypes import HALVES
from jitattn.core.options import Op
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant
from jitattn.families import states
from jitattn.families.family import APPEND, BACKWARD, FLASH_ATTENTION, HOOKS, ROPE, SPARSE, Family, Serves, up_to
from jitattn.families.scatter import dtype_limit, layout_limit
from jitattn.families.triton import append, attention, backward, merge, recipes, scatter, sparse
from jitattn.families.triton.tiles import GENERATIONS

_ARCHS = (*GENERATIONS, "")  # the last is the interpreter's
_HEAD_DIMS = [(up_to(512), up_to(512))]


def _interpreter_limit(_: Variant, arch: str) -> str | None:
    if arch:
        return None
    if os.environ.get("TRITON_INTERPRET", "").lower() not in ("1", "true", "on"):
        return "this is not an NVIDIA GPU, and CPU tensors need Triton's interpreter (TRITON_INTERPRET=1)"
    return None if find_spec("triton") else "its interpreter needs Triton, which is not installed"


def _device_limit(problem: Problem) -> str | None:
    if not problem.device.arch and problem.device.kind != "cpu":
        return f"the device ({problem.device.kind}) is neither an NVIDIA GPU nor the CPU"
    return None


def _generic(variant: Variant) -> Variant:
    """Without what the kernels take at launch, so that thousands of page sizes cost a warm-up few recipes."""
    return replace(variant, group_size=1, mask="full", page_size=min(variant.page_size, 1))


def _attention_recipes(variant: Variant, arch: str) -> tuple[Recipe, ...]:
    target = _generic(variant), arch
    return recipes.attention("prefill", *target), recipes.attention("decode", *target), recipes.merge_splits(*target)


def _sparse_recipes(variant: Variant, arch: str) -> tuple[Recipe, ...]:
    return sparse.recipe(_generic(variant), arch), sparse.merge_recipe(_generic(variant), arch)


FAMILIES = (
    Family(
        name="triton/sparse",
        archs=_ARCHS,
        serves=Serves(options=SPARSE, needs=frozenset({"indices"}), head_dims=[(up_to(576), up_to(512))]),
        variant_limit=lambda variant, arch: sparse.variant_limit(variant) or _interpreter_limit(variant, arch),
        limit=_device_limit,
        recipes=_sparse_recipes,
        steps=sparse.launches,
    ),
    Family(
        name="triton/attention",
        archs=_ARCHS,
        serves=Serves(
            options=FLASH_ATTENTION | HOOKS | ROPE | {"alibi_slopes", "qv", "block_mask", "dropout_p"},
            head_dims=_HEAD_DIMS,
            alignment=8,
        ),
        variant_limit=_interpreter_limit,
        limit=_device_limit,
        recipes=_attention_recipes,
        steps=attention.launches,
    ),
    Family(
        name="triton/backward",
        op=Op.BACKWARD,
        archs=_ARCHS,
        serves=Serves(
            options=BACKWARD | HOOKS | {"block_mask", "dropout_p"}, dtypes=HALVES, head_dims=[(up_to(256), up_to(256))]
        ),
        variant_limit=lambda variant, arch: backward.variant_limit(variant) or _interpreter_limit(variant, arch),
        limit=_device_limit,
        recipes=lambda variant, arch: backward.all_recipes(_generic(variant), arch),
        steps=backward.launches,
    ),
    Family(
        name="triton/append",
        op=Op.APPEND,
        archs=_ARCHS,
        serves=Serves(options=APPEND, head_dims=_HEAD_DIMS, alignment=8),
        variant_limit=_interpreter_limit,
        limit=_device_limit,
        recipes=lambda variant, arch: (recipes.append(_generic(variant), arch),),
        steps=append.launches,
    ),
    Family(
        name="triton/merge",
        op=Op.MERGE,
        archs=_ARCHS,
        serves=Serves(options=frozenset(), dtypes=HALVES),
        variant_limit=_interpreter_limit,
        limit=lambda problem: _device_limit(problem) or states.layout_limit(problem),
        recipes=lambda variant, arch: (recipes.states(variant.dtype, arch),),
        steps=merge.launches,
    ),
    Family(
        name="triton/scatter",
        op=Op.SCATTER,
        archs=_ARCHS,
        serves=Serves(options=frozenset()),
        variant_limit=lambda variant, arch: dtype_limit(variant, arch) or _interpreter_limit(variant, arch),
        limit=lambda problem: _device_limit(problem) or layout_limit(problem),
        recipes=lambda variant, arch: (recipes.scatter(variant.dtype, variant.kv_dtype, arch),),
        steps=scatter.launches,
    ),
)
