"""From a call's hooks to their graph, and to the tensors and numbers that they capture at this moment."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from jitattn.hooks.ir.builder import Value
from jitattn.hooks.ir.graph import Hooks
from jitattn.hooks.ir.operations import ARGUMENTS
from jitattn.hooks.trace.calls import ComparesIdentity, Follower
from jitattn.hooks.trace.lowering import Scalar, converted, python_type
from jitattn.hooks.trace.proxies import Tracer
from jitattn.hooks.trace.reader import Reader, Untraceable

Hook: TypeAlias = Callable[..., Any]

# A full table is emptied, which costs each hook in use one more trace.
_MOST_KINDS, _MOST_TRACES_OF_A_KIND = 1024, 64


class Bound(NamedTuple):
    hooks: Hooks
    number: int  # equal only for equal graphs
    tensors: tuple[Tensor, ...]
    numbers: tuple[bool | int | float, ...]
    names: tuple[str, ...]  # of the tensors
    score_mod: Hook | None
    mask_mods: tuple[Hook, ...]


class _Trace(NamedTuple):
    read: Callable[..., Any]  # gives the tensors and the numbers, or None for hooks that would be traced differently
    hooks: Hooks
    number: int
    names: tuple[str, ...]


_traces: dict[tuple[int, ...], tuple[_Trace, ...]] = {}
_numbers: dict[Hooks, tuple[Hooks, int]] = {}
_issued = itertools.count()
_named = tuple.__new__


def _kind(hook: Any) -> int:
    """Shared by all closures of one function. It only shortens the search: readers check all that matters."""
    while type(hook) is functools.partial:
        hook = hook.func
    return id(None if hook is None else getattr(hook, "__code__", type(hook)))


def bind(score_mod: Hook | None, mask_mods: tuple[Hook, ...]) -> Bound:
    """Runs at every call. The masks are combined with `&`."""
    kinds = (_kind(score_mod), *map(_kind, mask_mods))
    known = _traces.get(kinds, ())
    for read, hooks, number, names in known:
        try:
            captured = read(score_mod, *mask_mods)
        except Exception:  # if the hook itself would meet this, so will a new trace
            continue
        if captured is not None:
            return _named(Bound, (hooks, number, *captured, names, score_mod, mask_mods))

    try:
        trace = _trace(score_mod, mask_mods, keeps_identity=False)
    except ComparesIdentity:
        trace = None
    trace = trace or _trace(score_mod, mask_mods, keeps_identity=True)
    if (captured := trace.read(score_mod, *mask_mods)) is None:
        which = _names_of(score_mod, mask_mods)
        raise TypeError(f"{which} depends on something that differs each time it is read. Read it outside the hook.")
    if len(_traces) >= _MOST_KINDS:
        _traces.clear()
    _traces[kinds] = (trace, *known)[:_MOST_TRACES_OF_A_KIND]
    return Bound(trace.hooks, trace.number, captured[0], captured[1], trace.names, score_mod, mask_mods)


def _names_of(score_mod: Hook | None, mask_mods: tuple[Hook, ...]) -> str:
    return " or ".join(["score_mod"] * (score_mod is not None) + ["mask_mod"] * bool(mask_mods))


def _trace(score_mod: Hook | None, mask_mods: tuple[Hook, ...], keeps_identity: bool) -> _Trace:
    reader, tracer = Reader((score_mod, *mask_mods)), Tracer()
    follower = Follower(reader, tracer, keeps_identity)
    follower.settle(f"{reader.constant(torch.get_default_dtype)}()")  # of an integer's product with a Python float
    score_variable, *mask_variables = reader.parameters
    if score_mod is None:
        follower.settle(score_variable)
    score = None if score_mod is None else _result_of("score_mod", score_variable, follower, tracer)
    masks = [_result_of("mask_mod", variable, follower, tracer) for variable in mask_variables]
    follower.finish()
    try:
        hooks, tensors, numbers = tracer.builder.finish(
            score, functools.reduce(Value.__and__, masks) if masks else None
        )
    except ValueError as error:
        raise ValueError(f"{_names_of(score_mod, mask_mods)} is too large for a kernel: {error}.") from None
    hooks, number = _numbers.setdefault(hooks, (hooks, next(_issued)))
    read = reader.compiled([variable for variable, _ in tensors], numbers)
    return _Trace(read, hooks, number, tuple(label for _, label in tensors))


def _result_of(name: str, variable: str, follower: Follower, tracer: Tracer) -> Value:
    arguments = [argument for argument in ARGUMENTS if name == "score_mod" or argument != "score"]
    _check_signature(name, follower.reader.read(variable)[1], arguments)
    try:
        result = tracer.scalar(follower.watch(variable, name)(*map(tracer.argument, arguments)), "return")
        kind = result.dtype if isinstance(result, Scalar) else python_type(result)
        if kind is None or (name == "mask_mod" and kind not in (torch.bool, bool)):
            wanted = "a bool, such as a comparison" if name == "mask_mod" else "the new score"
            raise Untraceable(f"returns {kind or repr(result)}, but must return {wanted}.")
        return converted(tracer.builder, result, torch.float32 if name == "score_mod" else torch.bool)
    except Untraceable as refusal:
        raise TypeError(f"{name} {refusal}").with_traceback(refusal.__traceback__) from None
    except Exception as error:
        error.add_note(f"This happened while {name} was traced.")
        raise


def _check_signature(name: str, hook: object, arguments: list[str]) -> None:
    wanted = f"must be a function of ({', '.join(arguments)})"
    if not callable(hook):
        raise TypeError(f"{name} has type {type(hook).__name__}, but {wanted}.")
    try:
        signature = inspect.signature(hook.forward if isinstance(hook, torch.nn.Module) else hook, follow_wrapped=False)
    except ValueError:  # it does not say
        return
    try:
        signature.bind(*arguments)
    except TypeError:
        raise TypeError(f"{name} takes ({', '.join(signature.parameters)}), but {wanted}.") from None
