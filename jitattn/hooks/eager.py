"""Runs a hook as it was written, with torch's own functions, on many pairs at once.

The hook sees scalars, as under FlexAttention's vmap. vmap itself will not do, because it cannot say which pairs read
outside a tensor, and on a GPU such a read ends the process.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass

from jitattn.hooks.trace.stand_ins import number_type
from jitattn.hooks.trace.tracer import Bound

_METADATA = {"__get__", "size", "dim", "numel", "__len__", "__repr__", "__format__"}
_MAKERS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "new_tensor"}
_CONJUNCTIONS = {"and", "rand", "bitwise_and", "logical_and"}
_DISJUNCTIONS = {"or", "ror", "bitwise_or", "logical_or"}
_QUOTIENTS = {"floordiv", "rfloordiv", "floor_divide", "div", "divide"}
_REMAINDERS = {"mod", "rmod", "remainder", "fmod"}

# torch reports some of the augmented assignments under the name of a method.
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_METHODS = {"add": "add", "sub": "sub", "mul": "mul", "div": "truediv", "floor_divide": "floordiv", "remainder": "mod"}
_IN_PLACE = {f"__i{name}__": getattr(Tensor, f"__{name}__") for name in _OPERATORS}
_IN_PLACE |= {f"{method}_": _IN_PLACE[f"__i{name}__"] for method, name in (_METHODS | {"pow": "pow"}).items()}
_IN_PLACE["__idiv__"] = _IN_PLACE["__itruediv__"]


class _Pairs(Tensor):
    """To the hook, a scalar, or a tensor with some axes indexed. Its own contents mean nothing."""

    each: Tensor  # the value for each pair; or with `indexed`, the whole tensor
    outside: Tensor | None
    indexed: tuple[Any, ...]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunctionSubclass():
            return _apply(function, args, kwargs or {})

    def __iter__(self) -> Any:
        return iter([self[index] for index in range(len(self))])


def run(hook: Callable[..., Any], *arguments: Tensor) -> tuple[Tensor, Tensor | None]:
    """The arguments broadcast with each other, and so do the results.

    The second marks the pairs whose result depends on a read outside a tensor, or on an integer division by zero.
    """
    result = hook(*(_pairs(argument, None) for argument in arguments))
    if isinstance(result, _Pairs):
        return result.each, result.outside
    return _tensor(result, arguments[0].device), None


class TileHooks(NamedTuple):
    """The hooks on a tile of pairs. Where one reads outside a tensor for a visible pair, that pair's score is NaN."""

    bound: Bound
    indices: tuple[Tensor, ...]  # b, h, q_idx and kv_idx, which broadcast to the tile
    raises: bool  # for such a read, as on a CPU. Elsewhere that would take a wait.

    def narrowed(self, visible: Tensor) -> tuple[Tensor, Tensor | None]:
        """The pairs that the masks leave visible too. Also gives those for which one read outside a tensor."""
        spoilt = None
        for mask_mod in self.bound.mask_mods:
            kept, outside = run(mask_mod, *self.indices)
            visible, spoilt = visible & (kept if outside is None else kept | outside), _any((spoilt, outside))
        return visible, self._that_counts("mask_mod", spoilt, visible)

    def modified(self, scores: Tensor, visible: Tensor, spoilt: Tensor | None) -> Tensor:
        if self.bound.score_mod is not None:
            # Hidden pairs get a harmless score, or their NaN would reach the gradients.
            changed, outside = run(self.bound.score_mod, scores.where(visible, 1), *self.indices)
            scores = changed.float().expand_as(scores).clone()
            spoilt = _any((spoilt, self._that_counts("score_mod", outside, visible)))
        return scores if spoilt is None else scores.masked_fill_(spoilt, torch.nan)

    def _that_counts(self, name: str, outside: Tensor | None, visible: Tensor) -> Tensor | None:
        if outside is None:
            return None
        outside = outside & visible
        if self.raises and outside.any():
            outside, *indices = torch.broadcast_tensors(outside, *self.indices)  # type: ignore[no-untyped-call]
            b, h, q_idx, kv_idx = (int(index[outside][0]) for index in indices)
            raise IndexError(
                f"{name} reads outside a tensor at {b=}, {h=}, {q_idx=}, {kv_idx=}. Make the tensor cover every "
                "visible pair, or clamp the index. q_idx is the query's position among the keys."
            )
        return None if self.raises else outside


def _pairs(each: Tensor, outside: Tensor | None, indexed: tuple[Any, ...] = ()) -> _Pairs:
    shape = each.shape[len(indexed) :] if indexed else ()
    pairs = each.new_empty(()).expand(shape).as_subclass(_Pairs)
    # An operand with no axis would give way to the others' dtypes, as scalars among themselves do not.
    pairs.each, pairs.outside, pairs.indexed = each if each.ndim else each[None], outside, indexed
    return pairs


def _any(marks: Iterable[Tensor | None]) -> Tensor | None:
    present = [mark for mark in marks if mark is not None]
    return functools.reduce(torch.logical_or, present) if present else None


def _outside_of(operand: object) -> Tensor | None:
    return operand.outside if isinstance(operand, _Pairs) else None


def _each(operand: Any, device: torch.device) -> Any:
    if isinstance(operand, _Pairs):
        return operand.each
    if kind := number_type(operand):  # torch would take NumPy's bool for a float
        return kind(operand)
    return _tensor(operand, device) if isinstance(operand, Tensor) else operand


def _tensor(scalar: Any, device: torch.device) -> Tensor:
    """With one axis. A number is filled in, since a copy from the host cannot be captured in a CUDA graph."""
    if isinstance(scalar, _Pairs):
        return scalar.each
    if not isinstance(scalar, Tensor):
        return torch.full((1,), scalar, device=device)
    if scalar.device.type == "cpu" and device.type != "cpu":  # the hook has made it
        return torch.full((1,), scalar.item(), dtype=scalar.dtype, device=device)
    return torch.atleast_1d(scalar)  # type: ignore[no-any-return, no-untyped-call]


def _apply(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name: str = function.__name__
    if name in _METADATA:
        return function(*args, **kwargs)
    if name == "__getitem__":
        return _index(args[0], args[1] if isinstance(args[1], tuple) else (args[1],))
    if name == "embedding":
        return _index(args[1], (args[0],))
    if name in _IN_PLACE:
        return _in_place(_IN_PLACE[name], *args)

    operands = (*args, *kwargs.values())
    device = next(operand.each.device for operand in operands if isinstance(operand, _Pairs))
    each = [_each(argument, device) for argument in args]
    named = {key: device if key == "device" else _each(argument, device) for key, argument in kwargs.items()}
    if name == "to":
        each = [device if isinstance(argument, str | torch.device) else argument for argument in each]
    name = name.strip("_")
    if name in _QUOTIENTS | _REMAINDERS and (name not in ("div", "divide") or named.get("rounding_mode")):
        result, by_zero = _divide(function, name, each, named)
        return result if result is NotImplemented else _pairs(result, _any((*map(_outside_of, operands), by_zero)))
    compute: Any = _masked_fill if name == "masked_fill" else function
    if (result := compute(*each, **named)) is NotImplemented:
        return result
    return _pairs(result, _outside_after(function, name, args, kwargs, result))


def _masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    """torch's own takes one value for all elements."""
    return torch.where(mask, _tensor(value, input.device).to(input.dtype), input)


def _outside_after(function: Any, name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> Tensor | None:
    operands = (*args, *kwargs.values())
    if name in _MAKERS:
        return None
    if name in ("to", "type_as"):
        return _outside_of(args[0])
    if (outside := _any(map(_outside_of, operands))) is None:
        return None

    def truth(operand: Any) -> Tensor:
        return _tensor(operand, result.device).bool()

    def marks(operand: Any) -> Tensor:
        return truth(False) if (found := _outside_of(operand)) is None else found

    if name in ("where", "masked_fill"):
        order = ("condition", "input", "other") if function is torch.where else ("input", "condition", "other")
        given = dict(zip(order, args, strict=False))
        given |= {{"mask": "condition", "value": "other"}.get(key, key): value for key, value in kwargs.items()}
        keeps_input = truth(given["condition"]) ^ (name == "masked_fill")
        return marks(given["condition"]) | torch.where(keeps_input, marks(given["input"]), marks(given["other"]))
    if result.dtype == torch.bool and name in _CONJUNCTIONS | _DISJUNCTIONS:
        for operand in operands:  # one that is sound, and decides alone
            outside = outside & (marks(operand) | (truth(operand) == (name in _CONJUNCTIONS)))
    return outside


def _in_place(function: Any, changed: Tensor, other: Any) -> _Pairs:
    """The scalar changes, and the tensor that holds its values stays as it is."""
    result: _Pairs = _apply(function, (changed, other), {})
    if not isinstance(changed, _Pairs):
        return _pairs(result.each.to(changed.dtype), result.outside)
    changed.each, changed.outside = result.each.to(changed.dtype), result.outside
    return changed


def _divide(function: Any, name: str, each: list[Any], named: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    """Integers are never divided by 0, nor the least of them by -1: a CPU traps on both."""
    operands = [*each, *(named.pop(key) for key in ("input", "other") if key in named)]
    dividend, divisor = operands[::-1] if name in ("rfloordiv", "rmod") else operands
    dtype = torch.result_type(dividend, divisor)
    if dtype.is_floating_point or (not isinstance(divisor, Tensor) and 0 < divisor < 128):
        return function(*operands, **named), None
    device = (dividend if isinstance(dividend, Tensor) else divisor).device
    dividend, divisor = (_tensor(operand, device).to(dtype) for operand in (dividend, divisor))
    negates = (divisor == -1) & dtype.is_signed
    safe = torch.where(negates | (divisor == 0), 1, divisor)
    result = function(*((safe, dividend) if name in ("rfloordiv", "rmod") else (dividend, safe)), **named)
    return torch.where(negates, -result, result), divisor == 0


def _index(rows: Tensor, keys: tuple[Any, ...]) -> _Pairs:
    table, keys = (rows.each, rows.indexed + keys) if isinstance(rows, _Pairs) else (rows, keys)
    keys = tuple(_pairs(key.each, key.outside) if isinstance(key, _Pairs) else key for key in keys)  # it may yet change
    if len(keys) < table.ndim:
        return _pairs(table, None, keys)
    indices = [_tensor(key, table.device).long() for key in keys]
    beyond = [(index < -size) | (index >= size) for index, size in zip(indices, table.shape, strict=True)]
    outside = _any((*beyond, *map(_outside_of, keys)))
    if not table.numel():
        return _pairs(table.new_zeros(1), outside)
    return _pairs(
        table[tuple(index.masked_fill(mark, 0) for index, mark in zip(indices, beyond, strict=True))], outside
    )
