"""Stand-ins for all that a hook captures. What it does with them on the host becomes the steps of a `Reader`.

So arithmetic on captured numbers is done anew at each call, and its result is a launch argument. Only where Python
itself needs a value, as `if` and `range` do, does the trace come to depend on it.
"""

import keyword
import math
import numbers
import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sized
from types import EllipsisType, NoneType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.fx import Proxy

from jitattn.hooks.trace.reader import Reader, Untraceable

# Values of these types cannot change, and can be no launch argument. The hook gets the value itself.
_SETTLED = (NoneType, EllipsisType, str, bytes, torch.dtype, torch.device)
_LITERALS = (*_SETTLED, bool, int, float, range)


class Seen(NamedTuple):
    watcher: "Watcher"
    variable: str  # of the reader
    value: Any
    label: str  # what the user calls it


class Captured:
    """It has no attribute of its own but `_seen_`, since any name may be one of the value's."""

    __slots__ = ("_seen_",)
    _seen_: Seen

    def __init__(self, seen: Seen) -> None:
        object.__setattr__(self, "_seen_", seen)

    def __getattribute__(self, name: str) -> Any:
        seen = object.__getattribute__(self, "_seen_")
        if name == "_seen_":
            return seen
        watcher, variable, value, label = seen
        # `isinstance` asks for it, and must not be told the value's. A hook must, and only its globals are no dict.
        if name == "__class__" and type(sys._getframe(1).f_globals) is dict:
            return Captured
        plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        step = f"{variable}.{name}" if plain else f"getattr({variable}, {watcher.reader.constant(name)})"
        if (value is math or value is torch) and isinstance(getattr(value, name, None), float):
            return watcher.settle(step)
        return watcher.watch(step, f"{label}.{name}")

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise Untraceable(f"changes {self._seen_.label}, but a hook may only read. Change it before the call.")

    __setitem__ = __setattr__

    def __getitem__(self, key: object) -> Any:
        watcher, variable, value, label = self._seen_
        if (spelled := watcher.spelled(key)) is not None:
            return watcher.watch(f"{variable}[{spelled}]", f"{label}[{_label_of(key)}]")
        if not hasattr(type(value).__getitem__, "__code__"):
            raise Untraceable(f"indexes {label}, a {type(value).__name__}, with a traced value. Make it a tensor.")
        return self.__getitem__(key)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._seen_.watcher.call(self, args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        watcher, variable, value, label = self._seen_
        if not isinstance(value, Sized):
            raise Untraceable(f"iterates over {label}, a {type(value).__name__}. Make it a list.")
        items, _ = watcher.reader.read(f"tuple({variable})")
        count = watcher.settle(f"len({items})")
        return iter([watcher.watch(f"{items}[{index}]", f"{label}[{index}]") for index in range(count)])

    def __contains__(self, item: object) -> bool:
        watcher, variable, _, label = self._seen_
        if (spelled := watcher.spelled(item)) is None:
            raise Untraceable(f"looks for a traced value in {label}. Compare with ==, and combine with |.")
        return bool(watcher.settle(f"{spelled} in {variable}"))


def _label_of(value: object) -> str:
    return value._seen_.label if type(value) is Captured else repr(value)


def _settling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Python takes only a real value from these methods."""

    def method(self: Captured, *rest: str) -> Any:
        watcher, variable, _, _ = self._seen_
        arguments = ", ".join((variable, *map(watcher.reader.constant, rest)))
        return watcher.settle(f"{watcher.reader.constant(function)}({arguments})")

    return method


def _computing(form: str) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        watcher, _, _, label = operands[0]._seen_
        if isinstance(operands[-1], Proxy):
            return NotImplemented  # the traced one takes it from here
        spelled = [watcher.spelled(operand) for operand in operands]
        if None in spelled:  # Python would fall back on identity for ==, and find them unequal
            other = type(operands[-1]).__name__
            raise Untraceable(f"combines {label} with a {other} that it has made. Make that outside the hook.")
        return watcher.watch(form.format(*spelled), form.format(*map(_label_of, operands)))

    return method


for _function in (bool, int, float, len, hash, str, repr, format, operator.index):
    setattr(Captured, f"__{_function.__name__}__", _settling(_function))
for _name, _form in {"neg": "-{}", "pos": "+{}", "invert": "~{}", "abs": "abs({})"}.items():
    setattr(Captured, f"__{_name}__", _computing(_form))
for _name, _sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    setattr(Captured, f"__{_name}__", _computing(f"{{0}} {_sign} {{1}}"))
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
for _name, _sign in (_ARITHMETIC | {"and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"}).items():
    setattr(Captured, f"__{_name}__", _computing(f"{{0}} {_sign} {{1}}"))
    setattr(Captured, f"__r{_name}__", _computing(f"{{1}} {_sign} {{0}}"))


def number_type(value: object) -> type | None:
    """bool, int or float. NumPy's scalars count."""
    if isinstance(value, bool) or (type(value).__module__ == "numpy" and type(value).__name__ in ("bool", "bool_")):
        return bool
    return int if isinstance(value, numbers.Integral) else float if isinstance(value, numbers.Real) else None


class Watcher(ABC):
    """`is` cannot be overloaded. With `keeps_identity`, stand-ins are identical exactly where their values are."""

    def __init__(self, reader: Reader, keeps_identity: bool, traced: Callable[[Captured], Proxy]) -> None:
        self.reader, self.keeps_identity, self._traced = reader, keeps_identity, traced
        self._stand_ins: dict[str, Any] = {}
        self._first_variables: dict[int, str] = {}

    @abstractmethod
    def call(self, callee: Captured, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def watch(self, expression: str, label: str) -> Any:
        """What the hook gets in place of the expression's value."""
        variable, value = self.reader.read(expression)
        is_error = isinstance(value, type) and issubclass(value, BaseException)  # `except` takes no stand-in
        if type(value) in _SETTLED or is_error or (self.keeps_identity and type(value) is bool):
            return self.settle(expression)
        if self.keeps_identity and type(value) not in (int, float):
            if (first := self._first_variables.setdefault(id(value), variable)) != variable:
                self.reader.require(f"{variable} is {first}")
            variable = first
        if variable not in self._stand_ins:
            self._stand_ins[variable] = self._stand_in(Seen(self, variable, value, label))
        return self._stand_ins[variable]

    def _stand_in(self, seen: Seen) -> Any:
        _, variable, value, _ = seen
        if not isinstance(value, Tensor):
            self.reader.require(f"type({variable}) is {self.reader.constant(type(value))}")
            return Captured(seen)
        tensor, dtype = self.reader.constant(Tensor), self.reader.constant(value.dtype)
        self.reader.require(f"isinstance({variable}, {tensor}) and {variable}.dtype is {dtype}")
        self.reader.require(f"{variable}.ndim == {value.ndim}")
        return self._traced(Captured(seen))

    def settle(self, expression: str) -> Any:
        """The value itself. The trace then holds only while it stays the same."""
        variable, value = self.reader.read(expression)
        if isinstance(value, float):  # NaN equals nothing, and -0.0 equals 0.0
            self.reader.require(f"{variable}.hex() == {self.reader.constant(value.hex())}")
        elif type(value) in (int, str, bytes, torch.device):
            constant = self.reader.constant(value)
            self.reader.require(f"type({variable}) is {self.reader.constant(type(value))} and {variable} == {constant}")
        else:
            self.reader.require(f"{variable} is {self.reader.constant(value)}")
        return value

    def finish(self) -> None:
        if self._first_variables:
            identities = ", ".join(f"id({variable})" for variable in self._first_variables.values())
            self.reader.require(f"len({{{identities}}}) == {len(self._first_variables)}")

    def spelled(self, value: Any) -> str | None:
        """The reader's expression for a value of the hook's, or None if the host cannot have it."""
        if type(value) is Captured:
            return value._seen_.variable
        if type(value) in _LITERALS:
            return self.reader.constant(value)
        if type(value) is slice:
            return self.spelled_call("slice", (value.start, value.stop, value.step), {})
        if type(value) in (tuple, list) and (items := self.spelled_call("", value, {})):
            return items if type(value) is tuple else f"list({items})"
        return None

    def spelled_call(self, function: str, args: Any, kwargs: dict[str, Any]) -> str | None:
        spelled = [self.spelled(argument) for argument in (*args, *kwargs.values())]
        if None in spelled:
            return None
        names = map(self.reader.constant, kwargs)
        spelled[len(args) :] = [f"**{{{name}: {item}}}" for name, item in zip(names, spelled[len(args) :], strict=True)]
        return f"{function}({''.join(f'{item}, ' for item in spelled)})"
