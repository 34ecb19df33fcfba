"""The path of a call whose arguments come in a tuple, so that a repeated call builds no dict."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor, empty_like, is_grad_enabled

from jitattn.core import settings
from jitattn.core.problem import Call
from jitattn.dispatch import lookup
from jitattn.dispatch.describe import OUT_LIKE_Q
from jitattn.dispatch.lookup import explaining
from jitattn.dispatch.prepared import PreparedCall
from jitattn.runtime import launcher
from jitattn.runtime.launcher import ODD_TYPE, SERIAL_BITS

# The names of a call's arguments, in their order. They start with q, k, v and out.
Form: TypeAlias = tuple[str, ...]

# Their makers read nothing of the call, but for OUT_LIKE_Q.
_ALLOCATED = frozenset(("out", "lse", "partials", "new_seqlens", "rotated_q"))


@dataclass(frozen=True, slots=True)
class _Positions:
    """In place of a prepared call's names. The tensors that it allocates follow the arguments."""

    form: Form
    differentiable: Sequence[int]
    launched: bytes  # the place of each tensor of the launches
    out: int | None  # among those that it allocates, like `lse`
    lse: int | None


# A prepared call that only allocates and launches: its positions, its allocators, which are given q, and its launches.
_Direct: TypeAlias = tuple[_Positions, Sequence[Callable[[Any], Tensor]], bytes]

_direct: dict[int, _Direct] = {}
settings.on_change(_direct.clear)


def dispatch_positional(form: Form, values: tuple[Any, ...]) -> tuple[Tensor, Tensor | None]:
    """As `lookup.dispatch`, for a call without hooks."""
    try:
        ticket = launcher.note(*values)
    except ODD_TYPE:
        return lookup.dispatch(dict(zip(form, values, strict=True)))
    if (direct := _direct.get(number := ticket >> SERIAL_BITS)) is None:
        return _dispatch_by_name(number, form, values)
    positions, allocators, launches = direct
    if (positions.form is not form and positions.form != form) or explaining.get():
        return _dispatch_by_name(number, form, values)
    if is_grad_enabled():
        for position in positions.differentiable:
            if values[position].requires_grad:
                return _dispatch_by_name(number, form, values)
    made: tuple[Tensor, ...] = ()
    for allocate in allocators:
        made += (allocate(values[0]),)
    # An allocation can run any code, such as a finalizer that makes a call of its own and so replaces the note.
    if not launcher.relaunch(ticket, launches, positions.launched, *(made or values[:1])):
        return _dispatch_by_name(number, form, values)
    out, lse = positions.out, positions.lse
    return values[3] if out is None else made[out], None if lse is None else made[lse]


def _dispatch_by_name(number: int, form: Form, values: tuple[Any, ...]) -> tuple[Tensor, Tensor | None]:
    """A call is made direct when it comes again, so that a shape that comes only once does not pay for that."""
    call, key = dict(zip(form, values)), (number, form)  # noqa: B905, as a keyword makes `zip` slower
    if explaining.get():
        lookup.explain(call)
    if (prepared := lookup.recall(key, call)) is None:
        prepared = lookup.missed(key, call)
    elif prepared.launches and (direct := _as_direct(prepared, form)):
        if len(_direct) >= lookup.MOST_PREPARED:
            _direct.clear()
        _direct[number] = direct
    prepared.run(call)
    return call["out"], call.get("lse")


def _as_direct(prepared: PreparedCall, form: Form) -> _Direct | None:
    makers = dict(prepared.makers)
    if prepared.before or prepared.after or not _ALLOCATED.issuperset(makers):
        return None
    if OUT_LIKE_Q in prepared.makers:
        makers["out"] = empty_like  # type: ignore[assignment]
    positions = _positions(form, tuple(makers), prepared.differentiable, prepared.pick)
    return positions, tuple(makers.values()), launcher.held(prepared.launches)


@functools.lru_cache(maxsize=1024)
def _positions(
    form: Form, made: tuple[str, ...], differentiable: tuple[str, ...], pick: Callable[[Call], Sequence[Any]]
) -> _Positions:
    places = {name: place for place, name in enumerate(form + made)}
    followed = tuple([places[name] for name in differentiable])
    out, lse = (made.index(name) if name in made else None for name in ("out", "lse"))
    return _Positions(form, followed, launcher.held(bytes(pick(places))), out, lse)
