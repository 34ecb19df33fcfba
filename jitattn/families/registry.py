"""Every family of kernels, by backend. Only the other libraries' adapters import torch."""

import functools
import importlib
from dataclasses import replace
from enum import StrEnum

from jitattn.compiler.recipe import Recipe
from jitattn.core.errors import JitAttnError
from jitattn.core.options import ATTENTION, Op
from jitattn.core.targets import target_of
from jitattn.core.variant import Variant
from jitattn.families.family import Family, any_work, no_limit


class Backend(StrEnum):
    """The values of JITATTN_BACKEND. The first three are asked in their order, and the others only by name."""

    CUDA = "cuda"
    TRITON = "triton"
    TORCH = "torch"
    FLASH_ATTN = "flash_attn"
    FLASHINFER = "flashinfer"
    XFORMERS = "xformers"


COMPILED = (Backend.CUDA, Backend.TRITON)
OWN = (*COMPILED, Backend.TORCH)

# Each module has `FAMILIES`, in the order in which they are asked.
_MODULES = {
    Backend.CUDA: ("sm90", "sm80", "cuda.append", "cuda.merge", "cuda.scatter", "cuda.rotate"),
    Backend.TRITON: ("triton",),
    Backend.TORCH: ("torch",),
    **{backend: (f"peers.{backend}",) for backend in Backend if backend not in OWN},
}


def families_of(backend: Backend) -> tuple[Family, ...]:
    modules = (importlib.import_module(f"jitattn.families.{name}") for name in _MODULES[backend])
    return tuple(family for module in modules for family in module.FAMILIES)


@functools.lru_cache(maxsize=1024)
def candidates(backend: Backend, op: Op, variant: Variant, arch: str) -> tuple[Family, ...]:
    """Those that may get the variant's calls. Where none is for the target, the last is left to say so."""
    found = [each for each in families_of(backend) if each.op is op and each.serves.needs <= variant.options]
    found = [each for each in found if each.is_for(variant)]
    return tuple([each for each in found if not each.archs or arch in each.archs] or found[-1:])


def variant_refusal(backend: Backend, variant: Variant, arch: str) -> str | None:
    """Why the backend serves no call of the variant, or None if it serves some."""
    reasons = [each.variant_refusal(variant, arch) for each in candidates(backend, Op.FORWARD, variant, arch)]
    return reasons[0] if all(reasons) else None


def layer_refusal(backend: Backend, variant: Variant, arch: str) -> str | None:
    """Why the backend cannot take a whole layer: the family that gets whatever work is left does not serve it."""
    last = next(each for each in candidates(backend, Op.FORWARD, variant, arch) if each.suits is any_work)
    return last.variant_refusal(variant, arch)


def _takes_every_call(families: tuple[Family, ...], variant: Variant, arch: str) -> bool:
    """Whether no later backend is ever asked. Outside attention, all kernels for one job have the same limits."""
    is_served = bool(families) and not any(each.variant_refusal(variant, arch) for each in families)
    return is_served and all(each.limit is no_limit or each.op not in ATTENTION for each in families)


def recipes_for(
    variant: Variant,
    build: str,
    backends: tuple[Backend, ...] = COMPILED,
    *,
    all_backends: bool = False,
    train: bool = False,
) -> tuple[Recipe, ...]:
    """Every kernel that a call of this variant can need on the target. With `all_backends`, whichever is forced.

    `train` adds its backward pass. Each family that serves the variant contributes, since an earlier one may refuse
    some of its calls.
    """
    arch = target_of(build)
    reasons = [f"{backend}: {reason}" for backend in backends if (reason := variant_refusal(backend, variant, arch))]
    if len(reasons) == len(backends):
        raise JitAttnError(f"No kernel serves {variant.name} on {arch} ({'; '.join(reasons)}).")
    recipes: list[Recipe] = []
    ops = [op for op in Op if train or op is not Op.BACKWARD]
    for op in [Op.FORWARD] if variant.indices else ops:  # a model fills a sparse layer's cache itself
        own = replace(variant, dtype=variant.out_dtype, kv_dtype=variant.out_dtype) if op is Op.MERGE else variant
        for families in (candidates(backend, op, own, arch) for backend in backends):
            for family in families:
                recipes += () if family.variant_refusal(own, arch) else family.recipes(own, arch)
            if not all_backends and _takes_every_call(families, own, arch):
                break
    return tuple(each if build == arch else replace(each, arch=build) for each in dict.fromkeys(recipes))
