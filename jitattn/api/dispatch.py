"""The path of every call: look its plan up, and run it."""

from contextvars import ContextVar
from typing import Any

from torch import Tensor, is_grad_enabled

from jitattn import settings
from jitattn.api.call import Options, Tensors
from jitattn.api.describe import describe
from jitattn.api.options import checked
from jitattn.api.plans import Plan, make_plan, selection_for
from jitattn.backends.selector import Selection
from jitattn.runtime.launcher import signature

# A server meets new shapes at every step. A full table is emptied, which costs each plan in use one more miss.
MOST_PLANS = 4096

# While this is set, a call raises `Explained` instead of running.
explaining: ContextVar[bool] = ContextVar("explaining", default=False)


class Explained(BaseException):
    """Not an Exception, so that it passes the handlers of whatever wraps the call."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection


@settings.remembered
def _plans() -> dict[int | None, Plan]:
    return {}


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


def dispatch(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Tensor, Tensor | None]:
    """Takes the fields of `Tensors` and `Options`, unchecked, and returns out and lse."""
    if explaining.get():
        raise Explained(select(Tensors._make(tensors), Options._make(options)))
    key, gradients = key_of(tensors, options)
    plans = _plans()
    plan = plans.get(key)
    if plan is None:
        given, scalars = Tensors._make(tensors), checked(Options._make(options))
        plan = make_plan(describe(given, scalars, gradients), scalars, given.v.device)
        if len(plans) >= MOST_PLANS:
            plans.clear()
        if key is not None:
            plans[key] = plan
    return plan(tensors)


def select(tensors: Tensors, options: Options) -> Selection:
    """Checks a call and chooses its backend, and no more."""
    _, gradients = key_of(tensors, options)
    return selection_for(describe(tensors, checked(options), gradients), options)
