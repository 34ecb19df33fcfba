"""Which backend serves a call, and why the others do not."""

import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import cast

from jitattn import settings
from jitattn.backends.protocol import Appender, Implementation
from jitattn.compiler.recipe import Recipe
from jitattn.errors import JitAttnError
from jitattn.problem import AppendProblem, Device, Problem
from jitattn.variant import Variant


class Backend(StrEnum):
    """The values of JITATTN_BACKEND. The first three are asked in their order, and the others only by name."""

    CUDA = "cuda"
    TRITON = "triton"
    TORCH = "torch"
    FLASH_ATTN = "flash_attn"
    FLASHINFER = "flashinfer"
    XFORMERS = "xformers"


BACKENDS = tuple(Backend)
COMPILED = (Backend.CUDA, Backend.TRITON)
PEERS = (Backend.FLASH_ATTN, Backend.FLASHINFER, Backend.XFORMERS)


@dataclass(frozen=True, slots=True)
class Selection:
    """The backend that serves a call. `reasons` says why each backend that was passed over does not."""

    backend: Backend
    reasons: Mapping[Backend, str]

    def __str__(self) -> str:
        return f"{self.backend} ({_listed(self.reasons)})" if self.reasons else str(self.backend)


def _listed(reasons: Mapping[Backend, str]) -> str:
    return "; ".join(f"{backend}: {reason}" for backend, reason in reasons.items())


@functools.cache
def implementation(backend: Backend) -> Implementation:
    package = "jitattn.backends.peers" if backend in PEERS else "jitattn.backends"
    return cast(Implementation, importlib.import_module(f"{package}.{backend}"))


def appender(backend: Backend) -> Appender:
    return cast(Appender, implementation(backend))


def forced_backend() -> Backend | None:
    name = settings.current().backend
    return None if name is None else Backend(name)


def select(problem: Problem, forced: Backend | None) -> Selection:
    """The first backend that serves the problem. One that is forced and cannot serve it raises."""
    if problem.needs_gradients:
        return _first(problem.variant, forced, lambda _: "the call needs gradients, and kernels have no backward pass")
    return _first_on(problem.device, problem.variant, forced, lambda backend: backend.refusal(problem))


def select_for_variant(variant: Variant, device: Device, forced: Backend | None) -> Selection:
    """As `select`, for a layer whose calls are not known yet."""
    return _first_on(device, variant, forced, lambda backend: backend.variant_refusal(variant, device.arch))


def select_for_append(problem: AppendProblem, attention: Backend) -> Selection:
    """Triton appends for every backend but torch."""
    if attention is Backend.TORCH:
        return Selection(Backend.TORCH, {})
    if reason := appender(Backend.TRITON).append_refusal(problem):
        return Selection(Backend.TORCH, {Backend.TRITON: reason})
    return Selection(Backend.TRITON, {})


def recipes_for(variant: Variant, arch: str) -> tuple[Recipe, ...]:
    """Every kernel that a call of this variant can need on the target.

    Each backend that serves the variant contributes, since an earlier one may refuse some of its calls.
    """
    recipes: list[Recipe] = []
    reasons: dict[Backend, str] = {}
    for backend in COMPILED:
        if reason := _head_size_refusal(variant) or implementation(backend).variant_refusal(variant, arch):
            reasons[backend] = reason
        else:
            recipes += implementation(backend).recipes(variant, arch)
    if not recipes:
        raise JitAttnError(f"No kernel serves {variant.name} on {arch} ({_listed(reasons)}).")
    if Backend.TRITON not in reasons:
        from jitattn.backends import triton

        recipes += (triton.states_recipe(variant, arch), *triton.append_recipes(variant, arch))
    return tuple(recipes)


def _head_size_refusal(variant: Variant) -> str | None:
    if variant.heads_are_aligned:
        return None
    return f"head sizes {variant.head_dim} and {variant.head_dim_v} are not both multiples of 8 (16 with fp8)"


def _first_on(
    device: Device, variant: Variant, forced: Backend | None, ask: Callable[[Implementation], str | None]
) -> Selection:
    reason = _head_size_refusal(variant)
    if not device.arch and forced is None:  # a backend that is forced judges for itself: Triton has an interpreter
        reason = f"the device ({device.kind}) is not an NVIDIA GPU"
    return _first(variant, forced, lambda backend: reason or ask(implementation(backend)))


def _first(variant: Variant, forced: Backend | None, refusal: Callable[[Backend], str | None]) -> Selection:
    """Torch serves everything, so it is never asked for a refusal."""
    if forced is not None:
        if forced is not Backend.TORCH and (reason := refusal(forced)):
            raise JitAttnError(
                f"The {forced} backend was asked for by name, but cannot serve {variant.name}: {reason}. "
                "Without JITATTN_BACKEND, jitattn's own functions choose a backend that can."
            )
        passed_over = (other for other in BACKENDS if other is not forced and other not in PEERS)
        return Selection(forced, dict.fromkeys(passed_over, f"{forced} was asked for by name"))
    reasons: dict[Backend, str] = {}
    for backend in COMPILED:
        if (reason := refusal(backend)) is None:
            return Selection(backend, reasons)
        reasons[backend] = reason
    return Selection(Backend.TORCH, reasons)
