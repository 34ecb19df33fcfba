"""A skeleton is a value without its tensors and numbers: nested tuples, each of which starts with its kind."""

import builtins
import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor
from torch.nn import Module

from jitattn.core.errors import JitAttnError

Skeleton: TypeAlias = tuple[Any, ...]


class Leaves(NamedTuple):
    """What a skeleton lacks. Its kinds of the same names hold indices into these."""

    tensors: Sequence[Tensor]
    integers: Sequence[int]
    reals: Sequence[float]


# Compiled graphs hold the keys, and may run at any time, so nothing is ever dropped.
_skeletons: dict[str, Skeleton] = {}


def is_named_tuple(kind: type) -> bool:
    return hasattr(kind, "_fields")


def key_for(skeleton: Skeleton) -> str:
    """A graph from another process must not find other hooks under its key, so keys are digests and not a count."""
    key = hashlib.sha256(re.sub(r" at 0x\w+", "", repr(skeleton)).encode()).hexdigest()[:16]
    while _skeletons.setdefault(key, skeleton) != skeleton:
        key += "+"
    return key


def rebuilt(key: str, leaves: Leaves) -> Any:
    """Its functions have the code of the originals, so they get the same trace and the same kernels."""
    if key not in _skeletons:
        raise JitAttnError("A graph with hooks was traced by another process, which alone has them. Compile it here.")
    root, described = _skeletons[key]
    objects = [kind.__new__(kind) for kind, _ in described]
    for each, (_, attributes) in zip(objects, described, strict=True):
        if isinstance(each, Module):
            Module.__init__(each)
        for name, value in attributes:
            object.__setattr__(each, name, _built(value, leaves, objects))
    return _built(root, leaves, objects)


def _built(skeleton: Skeleton, leaves: Leaves, objects: list[Any]) -> Any:
    kind, first, *rest = skeleton
    if kind == "constant":
        return first
    if kind == "object":
        return objects[first]
    if kind in Leaves._fields:
        return getattr(leaves, kind)[first]
    return _MAKERS[kind](first, *[_built(each, leaves, objects) for each in rest])


def _function(constants: Any, cells: Any, values: Any, defaults: Any, keyword_defaults: Any) -> FunctionType:
    code, home, names = constants
    namespace = {"__builtins__": builtins, "__name__": home, **dict(zip(names, values, strict=True))}
    function = FunctionType(code, namespace, None, defaults, tuple(map(CellType, cells)))
    function.__kwdefaults__ = keyword_defaults
    return function


_MAKERS: dict[str, Callable[..., Any]] = {
    "function": _function,
    "method": lambda _, function, owner: MethodType(function, owner),
    "partial": lambda _, function, args, keywords: functools.partial(function, *args, **keywords),
    "sequence": lambda kind, *items: kind(*items) if is_named_tuple(kind) else kind(items),
    "dict": lambda keys, *values: dict(zip(keys, values, strict=True)),
}
