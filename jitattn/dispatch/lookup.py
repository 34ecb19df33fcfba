"""The path of every call: look up what was prepared for its key, and run it."""

from collections.abc import Hashable
from contextvars import ContextVar
from typing import Any, NoReturn

from torch import Tensor, is_grad_enabled

from jitattn.core import settings
from jitattn.core.problem import Call
from jitattn.dispatch import autocast, autograd, bound_hooks
from jitattn.dispatch.describe import Describe, describe, needs_gradients
from jitattn.dispatch.prepared import PreparedCall, prepare, selection_for
from jitattn.dispatch.selection import Selection
from jitattn.runtime.launcher import ODD_TYPE, signature

# A server meets new shapes at every step. A full table is emptied, which costs each call in use one more miss.
MOST_PREPARED = 4096

# While this is set, a call raises `Explained` instead of running.
explaining: ContextVar[bool] = ContextVar("explaining", default=False)

_prepared: dict[Hashable, PreparedCall] = {}
# For the keys of calls that have needed gradients: which tensors to ask.
_differentiable: dict[Hashable, tuple[str, ...]] = {}


def _forget() -> None:
    _prepared.clear()
    _differentiable.clear()


settings.on_change(_forget)


class Explained(BaseException):
    """Not an Exception, so that it passes the handlers of whatever wraps the call."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection


def key_of(*arguments: Any) -> int | None:
    """Stands for every scalar, and each tensor's metadata and alignment. An odd type, such as str, gives None."""
    try:
        return signature(*arguments)
    except ODD_TYPE:
        return None


def recall(key: Hashable, call: Call) -> PreparedCall | None:
    """Gives None for a call that needs gradients, which has a key of its own."""
    prepared = _prepared.get(key)
    if prepared is not None and is_grad_enabled():
        for name in prepared.differentiable:
            if call[name].requires_grad:
                return None
    return prepared


def remember(key: Hashable, prepared: PreparedCall) -> PreparedCall:
    if len(_prepared) >= MOST_PREPARED:
        _forget()
    if key is not None:
        _prepared[key] = prepared
    return prepared


def prepare_under(key: Hashable, call: Call, describe: Describe = describe) -> PreparedCall:
    """For a call that `recall` did not find."""
    names = _differentiable and _differentiable.get(key)
    if names and (known := _prepared.get((key, needs_gradients(call, names)))):
        return known
    description = describe(call)
    if not description.problem.needs_gradients:
        return remember(key, prepare(description))
    if selection_for(description)[0].backward:
        prepared = autograd.prepare(run_bound, call, description)
    else:
        prepared = prepare(description)
    if key is not None:
        remember((key, needs_gradients(call, prepared.differentiable)), prepared)
        _differentiable[key] = prepared.differentiable
    return prepared


def run_described(call: Call, describe: Describe) -> None:
    """For work other than attention. Calls of one `describe` with as many arguments must have the same names."""
    number = key_of(*call.values())
    key = None if number is None else (describe, number)
    (recall(key, call) or prepare_under(key, call, describe)).run(call)


def missed(key: Hashable, call: Call, describe: Describe = describe) -> PreparedCall:
    """A float32 call is kept under a longer key, so that no other call pays for asking whether autocast is on."""
    if not autocast.may_apply(call):
        return prepare_under(key, call, describe)
    dtype = autocast.apply(call)
    key = key and (key, dtype)
    return recall(key, call) or prepare_under(key, call, describe)


def explain(call: Call, describe: Describe = describe) -> NoReturn:
    if autocast.may_apply(call):
        autocast.apply(call)
    raise Explained(selection_for(describe(call))[0])


def run_bound(call: Call, describe: Describe = describe) -> None:
    """For a call whose hooks are bound already."""
    key = key_of(*[value for name, value in call.items() if name != "hooks"])
    named = None if key is None else (key, tuple(call))
    (recall(named, call) or prepare_under(named, call, describe)).run(call)


def dispatch(call: Call, form: str | None = None, describe: Describe = describe) -> tuple[Tensor, Tensor | None]:
    """Takes over the dict, and returns out and lse. A `form` stands for its names in their order, and hashes faster."""
    hooks = bound_hooks.bind_into(call) if "hooks" in call else None
    try:
        key: Hashable = signature(*call.values()), form or tuple(call)
    except ODD_TYPE:
        key = None
    if hooks is not None:
        call["hooks"] = hooks
    if explaining.get():
        explain(call, describe)
    (recall(key, call) or missed(key, call, describe)).run(call)
    return call["out"], call.get("lse")


def select(call: Call) -> Selection:
    """Checks a call and chooses its backend, and no more."""
    return selection_for(describe(call))[0]
