"""Follows a hook's calls. Python functions run as copies that see only stand-ins; of all else, a known few may run.

Nothing that a trace depends on can therefore be read behind the reader's back.
"""

import builtins
import contextlib
import dis
import functools
import itertools
import sys
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from jitattn.hooks.trace.proxies import Rows, Traced, Tracer
from jitattn.hooks.trace.reader import Reader, Untraceable
from jitattn.hooks.trace.stand_ins import Captured, Watcher

# Their results depend on their arguments alone, so the reader can call them.
_PURE = (
    *(abs, bool, divmod, float, int, len, max, min, pow, round, str),
    *(callable, getattr, hasattr, isinstance, issubclass, super, type),
    *(torch.device, torch.finfo, torch.iinfo),
)
_PURE_METHODS = ("get", "keys", "values", "items", "index", "count", "bit_length", "is_integer", "numel", "item")
_PURE_OWNERS = (dict, list, tuple, int, float)

# They do no more than call methods of their arguments, so they can be given stand-ins.
_TRANSPARENT = (
    *(all, any, dict, enumerate, filter, iter, list, map, next, print, range, reversed, slice, sorted, sum, tuple, zip),
    *(functools.partial, functools.reduce, itertools.pairwise, itertools.product),
)

_TORCH_OPERATIONS = ("torch", "torch._C._nn", "torch._C._special", "torch.functional", "torch.nn.functional")
TORCH_FOLLOWED = ("torch.nn.modules.", "torch.nn.attention.")


class ComparesIdentity(BaseException):
    """The trace must start again, with a watcher that keeps identity."""


class Follower(Watcher):
    def __init__(self, reader: Reader, tracer: Tracer, keeps_identity: bool) -> None:
        super().__init__(reader, keeps_identity, lambda tensor: Traced(Rows(tensor, ()), tracer))
        self._tracer = tracer

    def call(self, callee: Captured, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _, variable, function, label = callee._seen_
        module = _home_of(function)
        if isinstance(function, MethodType):
            return callee.__func__(self.watch(f"{variable}.__self__", "self"), *args, **kwargs)
        if type(function) is functools.partial:
            keywords = {
                name: self.watch(f"{variable}.keywords[{self.spelled(name)}]", name) for name in callee.keywords
            }
            return callee.func(*callee.args, *args, **keywords | kwargs)
        if isinstance(function, torch.nn.Module) and type(function).__call__ is torch.nn.Module.__call__:
            if callee._forward_hooks or callee._forward_pre_hooks:
                raise Untraceable(f"calls {label}, a module with forward hooks. Call its forward, or remove them.")
            return callee.forward(*args, **kwargs)
        if module == "torch.utils._contextlib":  # decorated with no_grad or the like, which changes no value
            result = callee.__wrapped__(*args, **kwargs)
            return tree_map(_detached, result) if _stops_gradients(function) else result
        if module.partition(".")[0] != "torch" or module.startswith(TORCH_FOLLOWED):
            if isinstance(function, FunctionType):
                return self._copy_of(callee)(*args, **kwargs)
            if isinstance(type(function).__call__, FunctionType):
                return self.watch(f"type({variable}).__call__", label)(callee, *args, **kwargs)
        if _is_pure_method(function):
            self.settle(f"{variable}.__qualname__")
            if step := self.spelled_call(variable, args, kwargs):
                return self.watch(step, f"{label}(...)")
        return self._call_opaque(self.settle(variable), module, label, args, kwargs)

    def _call_opaque(self, function: Any, module: str, label: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is super and not args:
            args = _arguments_of_super()
        if function is torch.is_tensor:
            function, args = isinstance, (*args, self.watch(self.reader.constant(torch.Tensor), "torch.Tensor"))
        if function in (isinstance, type, hasattr, callable) and args and isinstance(args[0], Traced):
            args = (Captured(args[0].example(self)), *args[1:])
        if function is isinstance and len(args) == 2 and self.spelled(args[0]) is None:  # the hook has made it
            classes = args[1] if type(args[1]) is tuple else (args[1],)
            return isinstance(args[0], tuple(self.settle(each._seen_.variable) for each in classes))
        if function is len and len(args) == 1 and isinstance(args[0], Traced):
            return args[0].shape[0]
        is_numpy = type(function).__name__ == "ufunc" and len(args) == function.nin and not kwargs
        if function in _PURE or module == "math" or is_numpy:
            leaves = tree_leaves((args, kwargs))
            step = self.spelled_call(self.reader.constant(function), args, kwargs)
            if step and (function in (type, getattr) or is_numpy or Captured in map(type, leaves)):
                return self.watch(step, f"{label}(...)")
            if (module == "math" or is_numpy) and any(isinstance(leaf, Traced) for leaf in leaves):
                raise Untraceable(f"gives a traced value to {label}. Use torch's function in its place.")
            return function(*args, **kwargs)
        if function in _TRANSPARENT or _is_pure_operator(function, module):
            return function(*args, **kwargs)
        if module in _TORCH_OPERATIONS:
            return self._tracer.create_proxy("call_function", function, args, kwargs)
        raise Untraceable(f"calls {label}, which kernels cannot do. Call it outside the hook, and capture the result.")

    def _copy_of(self, callee: Captured) -> FunctionType:
        _, variable, function, _ = callee._seen_
        code: CodeType = self.settle(f"{variable}.__code__")
        if _inspect(code, frozenset(code.co_freevars)) and not self.keeps_identity:
            raise ComparesIdentity
        cells = tuple(CellType() for _ in code.co_freevars)
        for index, name in enumerate(code.co_freevars):
            with contextlib.suppress(ValueError):  # not assigned yet
                cells[index].cell_contents = self.watch(f"{variable}.__closure__[{index}].cell_contents", name)
        copy = FunctionType(code, _Globals(self, f"{variable}.__globals__"), closure=cells)
        if callee.__defaults__ is not None:
            names = code.co_varnames[code.co_argcount - len(callee.__defaults__) : code.co_argcount]
            steps = ((f"{variable}.__defaults__[{index}]", name) for index, name in enumerate(names))
            copy.__defaults__ = tuple(self.watch(*step) for step in steps)
        if code.co_kwonlyargcount and callee.__kwdefaults__ is not None:
            steps = ((f"{variable}.__kwdefaults__[{self.spelled(name)}]", name) for name in callee.__kwdefaults__)
            copy.__kwdefaults__ = {name: self.watch(step, name) for step, name in steps}
        copy.__qualname__ = function.__qualname__
        return copy


class _Globals(dict[str, Any]):
    def __init__(self, watcher: Watcher, expression: str) -> None:
        super().__init__(__builtins__={"__import__": self._import})
        self._watcher, self._expression = watcher, expression

    def __missing__(self, name: str) -> Any:
        watcher, reader = self._watcher, self._watcher.reader
        variable, namespace = reader.read(self._expression)
        if name in namespace:
            return watcher.watch(f"{variable}[{reader.constant(name)}]", name)
        reader.require(f"{reader.constant(name)} not in {variable}")
        return watcher.watch(reader.constant(vars(builtins)[name]), name)

    def _import(self, name: str, _globals: object, _locals: object, names: object, level: int) -> Any:
        spelled = self._watcher.spelled
        step = f"__import__({spelled(name)}, {self._expression}, None, {spelled(names)}, {level})"
        return self._watcher.watch(step, name)


def _home_of(function: object) -> str:
    """The module that holds its code. `functools.wraps` gives a wrapper the `__module__` of what it wraps."""
    if isinstance(function, FunctionType):
        return str(function.__globals__.get("__name__"))
    return str(getattr(function, "__module__", ""))


def _is_pure_method(function: object) -> bool:
    if not isinstance(function, BuiltinFunctionType) or isinstance(function.__self__, ModuleType):
        return False
    return isinstance(function.__self__, _PURE_OWNERS) and function.__name__ in _PURE_METHODS


def _is_pure_operator(function: Any, module: str) -> bool:
    return module == "_operator" and isinstance(function, BuiltinFunctionType) and function.__name__[:3] != "is_"


def _arguments_of_super() -> tuple[Any, Any]:
    frame: Any = sys._getframe()
    while not isinstance(frame.f_globals, _Globals):
        frame = frame.f_back
    return frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]


def _inspect(code: CodeType, outer: frozenset[str]) -> bool:
    """Refuses what stand-ins would not notice, and says whether `is` compares anything but None."""
    compares = False
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        if step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and step.argval in outer):
            raise Untraceable(f"changes {step.argval}, but a hook may only read. Change it before the call.")
        if step.opname in ("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"):
            raise Untraceable(f"matches a pattern in {code.co_name}, which cannot be traced. Use if.")
        compares |= step.opname == "IS_OP" and (before.opname, before.argval) != ("LOAD_CONST", None)
    nested = [
        _inspect(inner, outer & set(inner.co_freevars)) for inner in code.co_consts if isinstance(inner, CodeType)
    ]
    return compares or any(nested)


def _stops_gradients(decorated: Any) -> bool:
    contexts = [cell.cell_contents for cell in decorated.__closure__]
    return any(isinstance(getattr(each, "__self__", None), (torch.no_grad, torch.inference_mode)) for each in contexts)


def _detached(result: Any) -> Any:
    return result.detach() if isinstance(result, Traced) and not result.ndim else result
