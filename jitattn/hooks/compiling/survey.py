"""Which attributes hooks may read. Any name in their code counts, on any object, so that none is missed."""

import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from jitattn.hooks.compiling.dynamo import codes_in, contents_of
from jitattn.hooks.trace.calls import TORCH_FOLLOWED

# These are read where no code names them.
_IMPLICIT = (
    *("__call__", "__getitem__", "__len__", "__iter__", "__contains__", "__bool__", "__index__", "__float__"),
    *("forward", "_forward_hooks", "_forward_pre_hooks"),
)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_WRAPPERS = (MethodType, classmethod, staticmethod, property, functools.cached_property, functools.partial)
_WRAPPED = ("__func__", "__self__", "fget", "func", "args", "keywords")

# With these, code reads what it does not name.
_REFLECTION = frozenset(("getattr", "hasattr", "vars", "__dict__", "__wrapped__", "__import__", "modules"))

_IMMUTABLE_TYPE = 1 << 8  # of CPython's flags


def is_library(module: str) -> bool:
    """Its functions and classes hold nothing of the user's."""
    if module.startswith(TORCH_FOLLOWED):
        return module == torch.nn.Module.__module__
    package = module.partition(".")[0]
    return package in ("torch", "numpy") or package in sys.stdlib_module_names


def _members(owner: Any, names: set[str]) -> Iterator[Any]:
    """Each is kept alive by its owner, so asking again gives no new identity."""
    if isinstance(owner, FunctionType):
        if not is_library(str(owner.__globals__.get("__name__"))):
            code, cells, _, values, defaults, keyword_defaults = contents_of(owner)
            yield from (code, *cells, *values, defaults, keyword_defaults)
    elif isinstance(owner, type | ModuleType):
        for each in owner.__mro__ if isinstance(owner, type) else (owner,):
            if not is_library(each.__module__ if isinstance(each, type) else each.__name__):
                yield from (member for name, member in vars(each).items() if name in names)
    elif isinstance(owner, tuple | list | dict):
        yield from owner.values() if isinstance(owner, dict) else owner
    elif isinstance(owner, _WRAPPERS):
        yield from (getattr(owner, name, None) for name in _WRAPPED)
    else:
        yield type(owner)
        tables = [own := getattr(owner, "__dict__", {}), *(own.get(name, {}) for name in _MODULE_TABLES)]
        yield from (member for table in tables for name, member in table.items() if name in names)


def _names_in(code: CodeType) -> Iterator[str]:
    for each in codes_in(code):
        yield from each.co_names
        if dis.opmap["IMPORT_NAME"] in each.co_code[::2]:
            yield "__import__"


def names_read(shared: tuple[Any, ...], known: tuple[str, ...]) -> tuple[str, ...] | None:
    """Takes code, and the classes and modules that rebuilt hooks share with the originals.

    Gives None if a tensor can be reached through those, since a graph would not know that it is read.
    """
    names, seen, count = {*known, *_IMPLICIT}, {id(each): each for each in shared}, (0, 0)
    while count != (len(names), len(seen)):
        count = len(names), len(seen)
        for owner in [*seen.values()]:
            if isinstance(owner, Tensor):
                return None
            if isinstance(owner, CodeType):
                names.update(_names_in(owner))
            else:
                seen |= {id(each): each for each in _members(owner, names)}
    return None if names & _REFLECTION else tuple(sorted(names))


def attributes_among(kind: type, names: tuple[str, ...]) -> tuple[str, ...] | None:
    """Those that a copy of an instance may need. None if no copy can be made."""
    if kind is not SimpleNamespace and not all(_is_plain(base) for base in kind.__mro__[:-1]):
        return None
    members = {name: inspect.getattr_static(kind, name, None) for name in names if not name.startswith("__")}
    return tuple(name for name, member in members.items() if not (isinstance(member, property) or _is_torchs(member)))


def _is_plain(kind: type) -> bool:
    """Written in Python, and so with no state but its attributes."""
    return not kind.__flags__ & _IMMUTABLE_TYPE and "__new__" not in vars(kind)


def _is_torchs(member: Any) -> bool:
    return isinstance(member, FunctionType) and member.__module__ == torch.nn.Module.__module__
