"""Takes hooks apart. Dynamo traces this, so what they capture becomes inputs of its graph, and all else is guarded."""

import functools
from collections import OrderedDict
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import assume_constant_result

from jitattn.hooks.compiling import dynamo, skeletons, survey
from jitattn.hooks.compiling.skeletons import Leaves, Skeleton

_MOST_DEPTH = 24  # a function that calls itself has no end
_CONSTANTS = (bool, str, bytes, torch.dtype, torch.device, Enum, BuiltinFunctionType)

_attributes_among = assume_constant_result(survey.attributes_among)  # type: ignore[no-untyped-call]
_is_library = assume_constant_result(survey.is_library)  # type: ignore[no-untyped-call]
_is_named_tuple = assume_constant_result(skeletons.is_named_tuple)  # type: ignore[no-untyped-call]
_key_for = assume_constant_result(skeletons.key_for)  # type: ignore[no-untyped-call]
_names_read = assume_constant_result(survey.names_read)  # type: ignore[no-untyped-call]


def take_apart(value: Any, names: tuple[str, ...]) -> tuple[str, Leaves] | None:
    """Gives what `skeletons.rebuilt` takes, or None if that would not do. The host reads the attributes `names`."""
    parts = _Parts(names)
    root = parts.add(value, 0)
    while parts.is_whole and parts.add_attributes():
        pass
    if not parts.is_whole:
        return None
    objects = tuple([(type(each), tuple(attributes.items())) for each, attributes in parts.objects])
    return _key_for((root, objects)), Leaves(parts.tensors, parts.integers, parts.reals)


def _appended(kind: str, leaves: list[Any], leaf: Any) -> Skeleton:
    leaves.append(leaf)
    return kind, len(leaves) - 1


def _is_its_own(owner: Any, name: str) -> bool:
    """A copy gets its methods from its class."""
    if not hasattr(owner, name):
        return False
    value = getattr(owner, name)
    return not (type(value) is MethodType and value.__func__ is getattr(type(owner), name, None))


class _Parts:
    def __init__(self, names: tuple[str, ...]) -> None:
        self.names, self.is_whole = names, True
        self.tensors: list[Tensor] = []
        self.integers: list[int] = []
        self.reals: list[float] = []
        self.objects: list[tuple[Any, dict[str, Skeleton]]] = []
        self.shared: list[Any] = []

    def add(self, value: Any, depth: int) -> Skeleton:
        if value is None or isinstance(value, _CONSTANTS):
            return "constant", value
        if isinstance(value, Tensor):
            return _appended("tensors", self.tensors, value)
        if isinstance(value, int):
            return _appended("integers", self.integers, value)
        if isinstance(value, float):
            return _appended("reals", self.reals, value)
        if isinstance(value, (type, ModuleType)):
            self.shared.append(value)
            return "constant", value
        if depth > _MOST_DEPTH or not self.is_whole:
            self.is_whole = False
            return ()
        kind = type(value)
        if kind is FunctionType:
            return self._function(value, depth)
        if kind is MethodType:
            return self._holding("method", None, (value.__func__, value.__self__), depth)
        if kind is functools.partial:
            return self._holding("partial", None, (value.func, value.args, value.keywords), depth)
        if kind in (tuple, list, torch.Size) or (isinstance(value, tuple) and _is_named_tuple(kind)):
            self.shared.append(kind)
            return self._holding("sequence", kind, value, depth)
        if kind in (dict, OrderedDict):
            return self._holding("dict", tuple(value), value.values(), depth)
        for index, (other, _) in enumerate(self.objects):
            if type(other) is kind and other is value:
                return "object", index
        self.shared.append(kind)
        return _appended("object", self.objects, (value, {}))

    def _holding(self, kind: str, constant: Any, values: Any, depth: int) -> Skeleton:
        return kind, constant, *[self.add(each, depth + 1) for each in values]

    def _function(self, function: FunctionType, depth: int) -> Skeleton:
        home, _ = dynamo.home_of(function)
        if _is_library(home):
            self.is_whole &= home != "torch.utils._contextlib"  # a user's function under no_grad or the like
            return "constant", function
        code, cells, names, values, defaults, keyword_defaults = dynamo.contents_of(function)
        self.shared.append(code)
        return self._holding("function", (code, home, names), (cells, values, defaults, keyword_defaults), depth)

    def add_attributes(self) -> bool:
        """Says whether there were any more, whose own code may read further ones."""
        names, found = _names_read(tuple(self.shared), self.names), False
        self.is_whole = names is not None
        for each, attributes in self.objects[:] if self.is_whole else ():
            wanted = _attributes_among(type(each), names)
            self.is_whole &= wanted is not None
            for name in wanted or ():
                if name not in attributes and _is_its_own(each, name):
                    attributes[name], found = self.add(getattr(each, name), 0), True
        return found
