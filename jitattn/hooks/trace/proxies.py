"""torch.fx's proxies stand for a hook's arguments and tensors. Each operation on them is lowered as it happens, so that
a hook can ask for a dtype, and an error points to the hook's own line.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, fx

from jitattn.hooks.ir.builder import Builder, Value
from jitattn.hooks.ir.graph import MAX_NODES
from jitattn.hooks.ir.operations import CARRIERS
from jitattn.hooks.trace.lowering import NAMES, Scalar, converted, lowered, name_of, python_type
from jitattn.hooks.trace.reader import Untraceable
from jitattn.hooks.trace.stand_ins import Captured, Seen, Watcher

# These only look at a tensor in another way, so the host can do them anew at each call.
_VIEWS = frozenset(
    ("view", "reshape", "flatten", "squeeze", "unsqueeze", "expand", "permute", "transpose", "t", "detach")
)
_VIEW_ATTRIBUTES = frozenset(("T", "mT", "data"))


class Rows(NamedTuple):
    """A captured tensor, of which some axes are still to be indexed."""

    tensor: Captured
    indices: tuple[Value, ...]
    is_view: bool = True  # torch copies only for an index that is a tensor


class _SomeDevice(str):
    """A trace serves every device, so a hook may pass this on, but learn nothing from it."""

    def __eq__(self, other: object) -> NoReturn:
        raise Untraceable("depends on the device of a traced value. Decide outside the hook.")

    __ne__ = __getattr__ = __eq__


class Traced(fx.Proxy):
    tracer: "Tracer"

    def __init__(self, held: Scalar | Rows, tracer: "Tracer") -> None:
        self.held, self.tracer = held, tracer

    def __repr__(self) -> str:
        return f"Traced({self.dtype})"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(f"A tensor has no attribute {name!r}.")
        if name in _VIEW_ATTRIBUTES and (whole := _whole(self)) is not None:
            return getattr(whole, name)
        if not callable(getattr(Tensor, name)):
            raise Untraceable(f"uses {name} of a tensor, which kernels do not have. Take it outside the hook.")
        return lambda *args, **kwargs: self.tracer.create_proxy("call_method", name, (self, *args), kwargs)

    @property
    def dtype(self) -> torch.dtype:
        return self.held.dtype if isinstance(self.held, Scalar) else self.held.tensor._seen_.value.dtype

    @property
    def device(self) -> str:
        return _SomeDevice("cpu")

    @property
    def shape(self) -> Any:
        return () if isinstance(self.held, Scalar) else self.held.tensor.shape[len(self.held.indices) :]

    @property
    def ndim(self) -> int:
        return 0 if isinstance(self.held, Scalar) else self.held.tensor._seen_.value.ndim - len(self.held.indices)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> Any:
        return self.shape.numel() if self.ndim else 1

    def example(self, watcher: Watcher) -> Seen:
        """For questions about its class."""
        return Seen(watcher, *watcher.reader.read(f"{watcher.reader.constant(Tensor)}()"), "a tensor")

    def __iter__(self) -> Iterator[Any]:
        if not self.ndim:
            raise Untraceable("iterates over a scalar.")
        return iter([self.tracer.indexed(self, index) for index in range(self.shape[0])])

    def __bool__(self) -> NoReturn:
        raise Untraceable(
            "gives a traced value to if, and, or, not, min, max or a chain of comparisons, which kernels cannot do. "
            "Use torch.where, &, |, ~, torch.minimum or torch.maximum."
        )

    def __index__(self) -> NoReturn:
        raise Untraceable(
            "takes a traced value as a Python number, as int, float, range and a list's index do. "
            "Use .int() or .float(), and keep tables in tensors."
        )

    __int__ = __float__ = __index__

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise Untraceable("assigns to an element of a tensor, but a hook may only read. Use torch.where.")

    def __hash__(self) -> NoReturn:
        raise Untraceable("looks a traced value up in a dict or a set. Keep tables in tensors.")


def _whole(operand: object) -> Captured | None:
    """The captured tensor, if none of its axes is indexed yet."""
    held = operand.held if isinstance(operand, Traced) else None
    return held.tensor if isinstance(held, Rows) and not held.indices else None


def _viewed(name: str, tensor: Captured, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    watcher, variable, _, label = tensor._seen_
    if name == "to" and [type(each) for each in (*args, *kwargs.values())] == [_SomeDevice]:
        return watcher.watch(variable, label)  # a call's tensors are all on one device
    step = watcher.spelled_call(f"{variable}.{name}", args, kwargs) if name in _VIEWS else None
    return step and watcher.watch(step, label)


def _in_place(operation: Callable[[Any, Any], Any]) -> Callable[[Traced, object], Traced]:
    """As in torch, `score += bias` keeps the dtype, and changes the value under all its names."""

    def method(self: Traced, other: object) -> Traced:
        if isinstance(self.held, Rows) and self.held.is_view:
            raise Untraceable(f"changes {self.held.tensor._seen_.label} in place, but a hook may only read.")
        result = operation(self, other)
        if not torch.can_cast(result.dtype, self.dtype):
            raise Untraceable(f"puts {result.dtype} into {self.dtype} in place, which torch refuses.")
        self.held = Scalar(converted(self.tracer.builder, result.held, self.dtype), self.dtype)
        return self

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(Traced, f"__i{_name}__", _in_place(getattr(operator, f"__{_name}__")))


class Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self) -> None:
        super().__init__(fx.Graph())
        self.builder = Builder()

    def argument(self, name: str) -> Traced:
        value = self.builder.argument(name)
        return Traced(Scalar(value, getattr(torch, value.type)), self)

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> Any:
        is_method = kind == "call_method"
        name = target if is_method else target.__name__.rstrip("_" if target.__module__ == "_operator" else "")
        if len(self.builder.nodes) > 16 * MAX_NODES:
            raise Untraceable(f"has more operations than the limit of {MAX_NODES}. Put its values in a tensor.")
        if target is operator.getitem:
            return self.indexed(*args)
        if target is torch.nn.functional.embedding and not any((*args[3:4], kwargs.get("max_norm"))):
            return self.indexed(args[1], args[0])
        whole = _whole(args[0]) if args else None
        if whole is not None and (view := _viewed(name, whole, args[1:], kwargs)) is not None:
            return view
        if name in _VIEWS - NAMES:
            raise Untraceable(f"uses {name} on a traced value. It serves a captured tensor, before that is indexed.")
        if name.endswith("_") and name[:-1] in NAMES:
            raise Untraceable(f"uses {name}, which works in place. Use {name[:-1]}.")
        if name in ("item", "tolist"):
            raise Untraceable(f"uses {name}, which would wait for the GPU. Compute with the tensor's element as it is.")
        if (plain := name.removeprefix("special_")) not in NAMES:
            raise Untraceable(f"uses {name}, which kernels do not have. A hook is made of elementwise operations.")
        if plain in ("relu", "leaky_relu", "silu"):
            args, kwargs = _not_in_place(plain, args, kwargs)
        operands = tuple(self.scalar(argument, name) for argument in args)
        named = {key: self.scalar(argument, name) for key, argument in kwargs.items()}
        function = getattr(Tensor, name) if is_method else target
        return Traced(lowered(self.builder, plain, function, is_method, operands, named), self)

    def scalar(self, operand: Any, use: str) -> Any:
        """Reads the element of a tensor whose axes are all indexed. Passes on all that is not traced."""
        if not isinstance(operand, Traced) or isinstance(operand.held, Scalar):
            return operand.held if isinstance(operand, Traced) else operand
        _, variable, tensor, label = operand.held.tensor._seen_
        if operand.ndim:
            raise Untraceable(
                f"gives {label} to {use} with {operand.ndim} of its {tensor.ndim} axes not indexed. "
                "Index all of them first, or do this outside the hook."
            )
        if name_of(tensor.dtype) not in CARRIERS or tensor.layout != torch.strided:
            found = tensor.dtype if tensor.layout == torch.strided else tensor.layout
            raise Untraceable(f"reads {label}, which is {found}. Make it a dense tensor of {', '.join(CARRIERS)}.")
        return Scalar(self.builder.load((variable, label), name_of(tensor.dtype), operand.held.indices), tensor.dtype)

    def indexed(self, rows: Any, key: Any) -> Traced:
        if not isinstance(rows, Traced) or not isinstance(rows.held, Rows):
            raise Untraceable("indexes a scalar. A hook computes one pair at a time, and can index what it captures.")
        is_tuple = isinstance(key._seen_.value if type(key) is Captured else key, tuple)
        keys, label = tuple(key) if is_tuple else (key,), rows.held.tensor._seen_.label
        indices = tuple(self._index(label, self.scalar(index, f"the index of {label}")) for index in keys)
        if len(keys) > rows.ndim:
            raise Untraceable(f"gives {len(keys)} indices to {label}, which has {rows.ndim} axes to index.")
        is_view = rows.held.is_view and not any(isinstance(index, Traced) for index in keys)
        return Traced(Rows(rows.held.tensor, rows.held.indices + indices, is_view), self)

    def _index(self, label: str, index: Any) -> Value:
        if isinstance(index, Scalar) and index.dtype in (torch.int32, torch.int64):
            return index.value
        if python_type(index) is int:
            is_small = type(index) is int and abs(index) < 2**31
            return converted(self.builder, index, torch.int32 if is_small else torch.int64)
        found = index.dtype if isinstance(index, Scalar) else repr(index)
        raise Untraceable(f"indexes {label} with {found}, but an index must be an int, torch.int32 or torch.int64.")


def _not_in_place(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Modules pass `inplace`, by position or by name."""
    place = 2 if name == "leaky_relu" else 1
    if any(args[place:]) or kwargs.get("inplace"):
        raise Untraceable(f"uses {name} with inplace=True. Leave that out.")
    return args[:place], {key: value for key, value in kwargs.items() if key != "inplace"}
