"""One call of a torch function, as nodes. torch itself says which dtype results, from a call on examples."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitattn.hooks.ir.builder import Builder, Value
from jitattn.hooks.ir.graph import constant
from jitattn.hooks.ir.operations import CARRIERS, OPERATIONS
from jitattn.hooks.trace.formulas import ARITHMETIC, COMPARISONS, LOGIC, Formula
from jitattn.hooks.trace.reader import Untraceable
from jitattn.hooks.trace.stand_ins import Captured, number_type

_CASTS = (
    "to",
    "type",
    "type_as",
    "float",
    "half",
    "bfloat16",
    "double",
    "long",
    "int",
    "short",
    "char",
    "byte",
    "bool",
)

# Each gives a scalar, whatever its other arguments hold. With their fill, or where to find it.
_MAKERS: dict[str, int | tuple[int, str]] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    **dict.fromkeys(("tensor", "as_tensor", "scalar_tensor"), (0, "data")),
    **dict.fromkeys(("full", "full_like"), (1, "fill_value")),
    "new_full": (2, "fill_value"),
    "new_tensor": (1, "data"),
}

# On a GPU, these take a Python number as float32 even beside a 16-bit operand.
_WIDE_NUMBERS = {ARITHMETIC[name] for name in ("add", "sub", "rsub", "mul", "div", "leaky_relu", "softplus")}

_SELECTIONS: dict[str, Callable[..., tuple[Any, Any, Any]]] = {
    "where": lambda condition, input, other: (condition, input, other),
    "Tensor.where": lambda input, condition, other: (condition, input, other),
    "masked_fill": lambda input, mask, value: (mask, value, input),
}

NAMES = frozenset((*ARITHMETIC, *COMPARISONS, *LOGIC, *_CASTS, *_MAKERS, "where", "masked_fill"))


class Scalar(NamedTuple):
    """A traced value. One of a narrow dtype has been rounded or wrapped to it."""

    value: Value
    dtype: torch.dtype


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def python_type(operand: object) -> type | None:
    return number_type(operand._seen_.value if type(operand) is Captured else operand)


def _narrowed(value: Value, dtype: torch.dtype) -> Value:
    return value.apply(name) if (name := f"as_{name_of(dtype)}") in OPERATIONS else value


def converted(builder: Builder, operand: Any, dtype: torch.dtype) -> Value:
    if name_of(dtype) not in CARRIERS:
        raise Untraceable(f"computes in {dtype}, which kernels do not have. Use torch.float32, or a type of integer.")
    carrier = CARRIERS[name_of(dtype)]
    if isinstance(operand, Scalar):
        return operand.value if operand.dtype == dtype else _narrowed(operand.value.cast(carrier), dtype)
    if (kind := python_type(operand)) is None:
        found = type(operand._seen_.value if type(operand) is Captured else operand).__name__
        raise Untraceable(f"has a {found} where a scalar belongs. Capture a tensor, and index it.")
    if type(operand) is Captured:
        _, variable, value, _ = operand._seen_
        number = builder.number(variable if type(value) is kind else f"{kind.__name__}({variable})", carrier)
        return _narrowed(number, dtype)
    if dtype in (torch.uint8, torch.int8, torch.int16):
        return builder.add(constant(torch.tensor(int(operand), device="cpu").to(dtype).item(), carrier))
    return _narrowed(builder.add(constant(kind(operand), carrier)), dtype)


def _stays_within(number: Any, least: int, most: int) -> bool:
    """The trace then holds only while a captured number does."""
    if type(number) is not Captured:
        return bool(least <= number <= most)
    watcher, variable, value, _ = number._seen_
    watcher.reader.require(f"{least} <= {variable} <= {most}")
    return bool(least <= value <= most)


def _fitting(builder: Builder, name: str, dtype: torch.dtype, operand: Any) -> Value:
    """torch would wrap an integer that is too large, and so make a window of sys.maxsize one of -1."""
    is_integer = python_type(operand) is int and not dtype.is_floating_point and dtype != torch.bool
    if is_integer and not _stays_within(operand, torch.iinfo(dtype).min, torch.iinfo(dtype).max):
        raise Untraceable(f"gives {operand} to {name}, which computes in {dtype}. Convert the tensor with .long().")
    return converted(builder, operand, dtype)


def _example(operand: Any) -> Any:
    """A captured number's example is 1, since the trace must serve all its values."""
    if isinstance(operand, Scalar):
        return torch.ones((), dtype=operand.dtype, device="cpu")
    if type(operand) is Captured:
        kind = python_type(operand)
        return converted(Builder(), operand, torch.float32) if kind is None else kind(1)
    if isinstance(operand, list | tuple) and operand:
        raise Untraceable("makes a tensor of several elements. Make it outside the hook, and index it.")
    return operand


def _result_dtype(name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> torch.dtype:
    if name == "to":  # all values live where the kernel runs
        args = tuple(argument for argument in args if not isinstance(argument, str | torch.device))
    named = {key: "cpu" if key == "device" else _example(value) for key, value in kwargs.items()}
    try:
        example = function(*map(_example, args), **named)
    except (RuntimeError, TypeError, ValueError, IndexError, OverflowError) as error:
        raise Untraceable(f"uses {name} in a way that torch refuses: {str(error).splitlines()[0]}") from None
    if not isinstance(example, Tensor) or example.ndim:
        raise Untraceable(f"uses {name} for something other than a scalar. A hook computes one pair at a time.")
    return example.dtype


def _bound(name: str, formula: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> inspect.BoundArguments:
    try:
        return inspect.signature(formula).bind(*args, **kwargs)
    except TypeError as error:
        raise Untraceable(f"uses {name} in a form that kernels do not have: {error}.") from None


def _applied(name: str, formula: Formula, convert: Callable[[Any], Value], args: Any, kwargs: Any) -> Value:
    given = _bound(name, formula, args, kwargs).arguments
    return formula(**{key: item if isinstance(item, str | None) else convert(item) for key, item in given.items()})


def lowered(
    builder: Builder, name: str, function: Callable[..., Any], is_method: bool, args: tuple[Any, ...], kwargs: Any
) -> Scalar:
    """`name` is one of NAMES."""
    dtype = _result_dtype(name, function, args, kwargs)
    to_result = functools.partial(_fitting, builder, name, dtype)
    if name in _CASTS:
        return Scalar(to_result(args[0]), dtype)
    if name in _MAKERS:
        fill = _MAKERS[name]
        if not isinstance(fill, int):
            fill = args[fill[0]] if fill[0] < len(args) else kwargs.get(fill[1])
        if isinstance(fill, Scalar):  # torch takes it as one Python number, for all pairs
            raise Untraceable(f"gives a traced value to {name}. It is a tensor already: convert it with .to(dtype).")
        return Scalar(to_result(fill), dtype)
    if name in _SELECTIONS:
        ordered = _SELECTIONS["Tensor.where" if is_method and name == "where" else name]
        condition, chosen, otherwise = ordered(**_bound(name, ordered, args, kwargs).arguments)
        return Scalar(converted(builder, condition, torch.bool).select(to_result(chosen), to_result(otherwise)), dtype)
    if name in LOGIC:
        return Scalar(_applied(name, LOGIC[name], to_result, args, kwargs), dtype)
    if name in COMPARISONS:
        examples = [_example(operand) for operand in (*args, *kwargs.values())]
        common = torch.result_type(examples[0], examples[-1])
        common = torch.int32 if common == torch.bool else common
        to_common = functools.partial(_fitting, builder, name, common)
        return Scalar(_applied(name, COMPARISONS[name], to_common, args, kwargs), dtype)

    formula = ARITHMETIC[name]
    if name in ("softplus", "leaky_relu") and any(isinstance(each, Scalar) for each in (*args[1:], *kwargs.values())):
        raise Untraceable(f"gives a traced value to {name} as a parameter, which must be a Python number.")
    if dtype in (torch.float16, torch.bfloat16) and (formula is ARITHMETIC["floordiv"] or kwargs.get("rounding_mode")):
        raise Untraceable(f"uses {name} on {dtype}, which torch rounds differently on each device. Use .float() first.")
    if name == "pow" and not dtype.is_floating_point:
        exponent = _bound(name, formula, args, kwargs).arguments["exponent"]
        if python_type(exponent) is int and not _stays_within(exponent, 0, torch.iinfo(torch.int64).max):
            raise Untraceable(f"raises an integer to the power of {exponent}, which torch refuses. Use .float() first.")

    def convert(operand: Any) -> Value:
        if dtype.is_floating_point and formula in _WIDE_NUMBERS and not isinstance(operand, Scalar):
            return converted(builder, operand, torch.float32)
        return to_result(operand)

    return Scalar(_narrowed(_applied(name, formula, convert, args, kwargs), dtype), dtype)
