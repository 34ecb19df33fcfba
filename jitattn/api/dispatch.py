"""The path of every call: look its plan up, and run it."""

from contextvars import ContextVar
from typing import Any, TypeVar

from torch import Tensor, is_grad_enabled

from jitattn import settings
from jitattn.api import extensions
from jitattn.api.call import Extension, Options, Tensors
from jitattn.api.describe import Description, describe
from jitattn.api.options import checked
from jitattn.api.plans import Plan, make_plan, selection_for
from jitattn.backends.selector import Selection
from jitattn.problem import Extras
from jitattn.runtime.launcher import signature

T = TypeVar("T")

# A server meets new shapes at every step. A full table is emptied, which costs each plan in use one more miss.
MOST_PLANS = 4096

_NO_EXTRAS = Extras()

# While this is set, a call raises `Explained` instead of running.
explaining: ContextVar[bool] = ContextVar("explaining", default=False)


class Explained(BaseException):
    """Not an Exception, so that it passes the handlers of whatever wraps the call."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection


@settings.remembered
def _plans() -> dict[int | None, Plan]:
    return {}


def remember(table: dict[int | None, T], key: int | None, value: T) -> None:
    if len(table) >= MOST_PLANS:
        table.clear()
    if key is not None:
        table[key] = value


def needs_gradients(tensors: tuple[Any, ...]) -> bool:
    if is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def key_of(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[int | None, bool]:
    """All that checks and plans depend on: every scalar, each tensor's metadata and alignment, and the need for
    gradients, which is also returned. An argument of an unusual type gives no key, and is left to the checks.
    """
    try:
        gradients = needs_gradients(tensors)
        return signature(*tensors, *options, gradients), gradients
    except (AttributeError, TypeError, RuntimeError):
        return None, needs_gradients(tuple(tensor for tensor in tensors if isinstance(tensor, Tensor)))


def dispatch(
    tensors: tuple[Any, ...], options: tuple[Any, ...], extension: Extension | None = None
) -> tuple[Tensor, Tensor | None]:
    """Takes the fields of `Tensors` and `Options`, unchecked, and returns out and lse."""
    if explaining.get():
        raise Explained(select(Tensors._make(tensors), Options._make(options), extension))
    if extension is None:
        extras = _NO_EXTRAS
        key, gradients = key_of(tensors, options)
    else:
        extras = extensions.extras_of(extension)
        key, gradients = key_of((*tensors, *extras.tensors), (*options, *extensions.scalars_of(extras)))
    plans = _plans()
    plan = plans.get(key)
    if plan is None:
        given, scalars = Tensors._make(tensors), checked(Options._make(options))
        plan = make_plan(_described(given, scalars, extras, gradients), scalars, given.v.device)
        remember(plans, key, plan)
    return plan(tensors, extras)


def select(tensors: Tensors, options: Options, extension: Extension | None = None) -> Selection:
    """Checks a call and chooses its backend, and no more."""
    extras = _NO_EXTRAS if extension is None else extensions.extras_of(extension)
    _, gradients = key_of((*tensors, *extras.tensors), options)
    return selection_for(_described(tensors, checked(options), extras, gradients), options)


def _described(tensors: Tensors, options: Options, extras: Extras, gradients: bool) -> Description:
    description = describe(tensors, options, gradients)
    if extras is _NO_EXTRAS:
        return description
    return description._replace(problem=extensions.extended(description.problem, extras, tensors.v.device))
