"""Which family serves a call, and why the backends before its own do not."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from jitattn.core import settings
from jitattn.core.errors import JitAttnError
from jitattn.core.options import Op
from jitattn.core.problem import Device, Problem
from jitattn.core.variant import Variant
from jitattn.families import registry
from jitattn.families.family import Family
from jitattn.families.registry import OWN, Backend

BACKENDS = tuple(Backend)
FIRST_THAT_SERVES = -1  # as the option `backend`, it overrules the setting


class Selection(NamedTuple):
    """The backend that serves a call. `reasons` says why each backend that was passed over does not."""

    backend: Backend
    reasons: Mapping[Backend, str]
    family: str = ""  # its family of kernels, such as "sm90/decode"
    backward: "Selection | None" = None  # of its backward pass, unless autograd follows the torch backend

    def __str__(self) -> str:
        return f"{self.backend} ({_listed(self.reasons)})" if self.reasons else str(self.backend)


def _listed(reasons: Mapping[Backend, str]) -> str:
    return "; ".join(f"{backend}: {reason}" for backend, reason in reasons.items())


def forced_backend(position: int | None = None) -> Backend | None:
    """That of a call's option `backend`, or else of the setting."""
    if position is not None:
        return None if position == FIRST_THAT_SERVES else BACKENDS[position]
    name = settings.current().backend
    return None if name is None else Backend(name)


def select(problem: Problem, forced: Backend | None) -> tuple[Selection, Family]:
    """The first backend that serves the problem. For attention, one that is forced and cannot serve it raises."""
    op, variant, device, asked = problem.op, problem.variant, problem.device, []

    def refusal(backend: Backend) -> str | None:
        for family in registry.candidates(backend, op, variant, device.arch):
            if family.suits(problem):
                asked.append(family)
                return family.refusal(problem)
        return f"it has no {op} kernel"

    if op is Op.FORWARD:
        backend, reasons = _first_or_forced(variant, device, forced, refusal)
    elif op is Op.BACKWARD:
        backend, reasons = _for_backward(problem, forced, refusal)
    else:  # few backends have these, so they do not hold a forced one to it
        first = forced if forced in OWN else OWN[0] if device.arch else Backend.TORCH
        backend, reasons = _first(variant, OWN[OWN.index(first) :], refusal)
    return Selection(backend, reasons, asked[-1].name), asked[-1]


class Selections:
    """`select` for the calls of one layer, whose sizes and scale only decide what `suits` and `limit` say."""

    def __init__(self) -> None:
        # The candidates of the backend that is asked first, and the answer for each that has served.
        self._known: dict[Op, dict[Family, tuple[Selection, Family] | None]] = {op: {} for op in Op}

    def recall(self, problem: Problem) -> tuple[Selection, Family] | None:
        for family, answer in self._known[problem.op].items():
            if family.suits(problem):
                return None if answer is None or family.limit(problem) else answer
        return None

    def select(self, problem: Problem, forced: Backend | None) -> tuple[Selection, Family]:
        """`forced` must be the same for all of the layer's calls."""
        selection, family = answer = select(problem, forced)
        if selection.backend is forced or not selection.reasons:
            candidates = registry.candidates(selection.backend, problem.op, problem.variant, problem.device.arch)
            self._known[problem.op] = dict.fromkeys(candidates) | self._known[problem.op] | {family: answer}
        return answer


def select_for_variant(variant: Variant, device: Device, forced: Backend | None) -> Selection:
    """As `select`, for a layer whose calls are not known yet."""
    return Selection(
        *_first_or_forced(variant, device, forced, lambda each: registry.layer_refusal(each, variant, device.arch))
    )


def _first_or_forced(
    variant: Variant, device: Device, forced: Backend | None, refusal: Callable[[Backend], str | None], what: str = ""
) -> tuple[Backend, dict[Backend, str]]:
    if forced is None and device.arch:
        return _first(variant, OWN, refusal)
    if forced is None:  # Triton's interpreter serves only when it is named
        no_gpu = f"the device ({device.kind}) is not an NVIDIA GPU"
        return _first(variant, OWN, lambda each: refusal(each) if each is Backend.TORCH else no_gpu)
    if reason := refusal(forced):
        raise JitAttnError(
            f"The {forced} backend was asked for by name, but cannot serve {what}{variant.name}: {reason}. "
            "Without JITATTN_BACKEND, jitattn's own functions choose a backend that can."
        )
    return forced, {other: f"{forced} was asked for by name" for other in OWN if other is not forced}


def _for_backward(
    problem: Problem, forced: Backend | None, refusal: Callable[[Backend], str | None]
) -> tuple[Backend, dict[Backend, str]]:
    """A forced `cuda` leaves to Triton what it has no backward kernel for. Without keys, no kernel is needed."""
    if 0 in problem.layouts.k.shape:
        forced = Backend.TORCH
    if forced is Backend.CUDA and (reason := refusal(forced)) and not refusal(Backend.TRITON):
        return Backend.TRITON, {forced: reason}
    return _first_or_forced(problem.variant, problem.device, forced, refusal, "the gradients of ")


def _first(
    variant: Variant, backends: tuple[Backend, ...], refusal: Callable[[Backend], str | None]
) -> tuple[Backend, dict[Backend, str]]:
    reasons: dict[Backend, str] = {}
    for backend in backends:
        if (reason := refusal(backend)) is None:
            return backend, reasons
        reasons[backend] = reason
    raise JitAttnError(f"No backend serves {variant.name} ({_listed(reasons)}).")
