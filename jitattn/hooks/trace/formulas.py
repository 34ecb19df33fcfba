"""torch's elementwise functions in terms of the graph's operations. Operands have the type of the computation."""

import math
from collections.abc import Callable
from typing import TypeAlias

from jitattn.hooks.ir.builder import Value
from jitattn.hooks.ir.operations import OPERATIONS

Formula: TypeAlias = Callable[..., Value]


def _shift_of(divisor: Value) -> int | None:
    known = divisor.known
    return known.bit_length() - 1 if isinstance(known, int) and known > 0 and not known & (known - 1) else None


def _opposes(rest: Value, divisor: Value) -> Value:
    return rest.apply("ne", 0) & ((rest < 0) ^ (divisor < 0))


def _floor_divide(input: Value, other: Value) -> Value:
    if input.type != "float32":
        shift = _shift_of(other)
        return input.apply("floor_divide", other) if shift is None else input.apply("shift_right", shift)
    # The floor of the rounded quotient would be one too high where that is rounded up to a whole number.
    rest = input.apply("fmod", other)
    quotient = (input - rest) / other
    quotient = _opposes(rest, other).select(quotient - 1, quotient)
    whole = quotient.apply("floor")
    return other.apply("eq", 0).select(input / other, (quotient - whole > 0.5).select(whole + 1, whole))


def _remainder(input: Value, other: Value) -> Value:
    if input.type == "float32":
        rest = input.apply("fmod", other)
        return _opposes(rest, other).select(rest + other, rest)
    shift = _shift_of(other)
    return input - _floor_divide(input, other) * other if shift is None else input & (1 << shift) - 1


def _fmod(input: Value, other: Value) -> Value:
    return input.apply("fmod", other) if input.type == "float32" else input - input.apply("trunc_divide", other) * other


def _divide(input: Value, other: Value, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return _floor_divide(input, other)
    if rounding_mode == "trunc":
        return (input / other).apply("trunc") if input.type == "float32" else input.apply("trunc_divide", other)
    return input / other


def _power(input: Value, exponent: Value) -> Value:
    if exponent.known in (1, 2, 3):
        return input if exponent.known == 1 else input * input if exponent.known == 2 else input * input * input
    if input.known == 2:
        return exponent.apply("exp2") if input.type == "float32" else input.like(1).apply("shift_left", exponent)
    if input.type == "float32" and exponent.known in (0.5, -0.5):
        return input.apply("sqrt") if exponent.known == 0.5 else 1 / input.apply("sqrt")
    return input.apply("pow" if input.type == "float32" else "integer_pow", exponent)


def _either(for_numbers: str, for_bools: str) -> Formula:
    return lambda input, other: input.apply(for_bools if input.type == "bool" else for_numbers, other)


_minimum, _maximum = _either("min", "and"), _either("max", "or")


def _clamp(input: Value, min: Value | None = None, max: Value | None = None) -> Value:
    input = input if min is None else _maximum(input, min)
    return input if max is None else _minimum(input, max)


def _sigmoid(input: Value) -> Value:
    return 1 / ((-input).apply("exp") + 1)


def _softplus(input: Value, beta: Value | float = 1, threshold: Value | float = 20) -> Value:
    return (input * beta > threshold).select(input, (input * beta).apply("exp").apply("log1p") / beta)


def _gelu(input: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return input * 0.5 * (((input + input * input * input * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh") + 1)
    return input * 0.5 * ((input * math.sqrt(0.5)).apply("erf") + 1)


def _sign(input: Value) -> Value:
    return input if input.type == "bool" else (input > 0).cast(input.type) - (input < 0).cast(input.type)


def _plain(name: str) -> Formula:
    """Rounding leaves an integer as it is."""
    if OPERATIONS[name].arity == 2:
        return lambda input, other: input.apply(name, other)
    return lambda input: input.apply(name) if input.type in OPERATIONS[name].types else input


def _is_infinite(input: Value) -> Value:
    return input.cast("float32").apply("abs").apply("eq", math.inf)


def _table(formulas: dict[str, Formula]) -> dict[str, Formula]:
    return {name: formula for names, formula in formulas.items() for name in names.split()}


# Computed in the result's dtype.
ARITHMETIC = _table(
    {operation.spellings: _plain(name) for name, operation in OPERATIONS.items() if not operation.compares}
    | {
        "add": _either("add", "or"),
        "sub subtract": _plain("sub"),
        "rsub": lambda input, other: other - input,
        "mul multiply": _either("mul", "and"),
        "div divide truediv true_divide": _divide,
        "floordiv floor_divide": _floor_divide,
        "mod remainder": _remainder,
        "fmod": _fmod,
        "pow": _power,
        "square": lambda input: input * input,
        "reciprocal": lambda input: 1 / input,
        "rsqrt": lambda input: 1 / input.apply("sqrt"),
        "pos positive clone contiguous": lambda input: input,
        "detach": lambda input: input.detached(),
        "sign sgn": _sign,
        "frac": lambda input: input - input.apply("trunc"),
        "minimum min": _minimum,
        "maximum max": _maximum,
        "clamp clip": _clamp,
        "clamp_min": lambda input, min: _maximum(input, min),
        "clamp_max": lambda input, max: _minimum(input, max),
        "relu": lambda input: input.apply("max", 0),
        "leaky_relu": lambda input, negative_slope=0.01: (input > 0).select(input, input * negative_slope),
        "sigmoid expit": _sigmoid,
        "log_sigmoid": lambda input: input.apply("min", 0) - (-input.apply("abs")).apply("exp").apply("log1p"),
        "silu": lambda input: input * _sigmoid(input),
        "softplus": _softplus,
        "gelu": _gelu,
    }
)

# Computed in the dtype that their operands promote to, with bools as integers.
COMPARISONS = _table(
    {operation.spellings: _plain(name) for name, operation in OPERATIONS.items() if operation.compares}
    | {
        "gt greater": lambda input, other: input > other,
        "ge greater_equal": lambda input, other: input >= other,
        "isnan": lambda input: input.apply("ne", input),
        "isinf": _is_infinite,
        "isfinite": lambda input: input.cast("float32").apply("abs") < math.inf,
    }
)

# Computed on bools.
LOGIC = {f"logical_{name}": _plain(name) for name in ("and", "or", "xor", "not")}
