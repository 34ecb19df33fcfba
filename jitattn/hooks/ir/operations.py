"""The closed list of operations. A graph's format promises their names and meanings, so entries are only ever added.

Values have one of four types. torch's narrower ones travel in these, and the `as_` operations round or wrap to them.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Type: TypeAlias = Literal["bool", "int32", "int64", "float32"]

FLOAT: tuple[Type, ...] = ("float32",)
INTEGERS: tuple[Type, ...] = ("int32", "int64")
NUMBERS: tuple[Type, ...] = (*INTEGERS, *FLOAT)
BITS: tuple[Type, ...] = ("bool", *INTEGERS)
TYPES: tuple[Type, ...] = ("bool", *NUMBERS)

ARGUMENTS: dict[str, Type] = {"score": "float32", "b": "int32", "h": "int32", "q_idx": "int32", "kv_idx": "int32"}

# The type in which each dtype of torch travels.
CARRIERS: dict[str, Type] = {
    "bool": "bool",
    "uint8": "int32",
    "int8": "int32",
    "int16": "int32",
    "int32": "int32",
    "int64": "int64",
    "float16": "float32",
    "bfloat16": "float32",
    "float32": "float32",
}


@dataclass(frozen=True, slots=True)
class Operation:
    """Its operands are all of one type. The functions that its forms call are in templates/, in namespace `hook`."""

    arity: int
    types: tuple[Type, ...]
    cuda: str
    triton: str
    spellings: str = ""  # torch's functions and methods that are just this
    exact: tuple[str, str] | None = None  # slower CUDA and Triton forms, for a float whose last bit matters
    compares: bool = False  # the result is a bool
    jumps: bool = False  # the last bit of a float operand can change the result by much
    keeps_nan: bool = True  # a NaN among the operands gives NaN


def _comparison(sign: str, spellings: str) -> Operation:
    form = f"{{0}} {sign} {{1}}"
    return Operation(2, NUMBERS, form, f"hook_truth({form})", spellings, compares=True, jumps=True, keeps_nan=False)


def _rounding(name: str, spellings: str) -> Operation:
    return Operation(1, FLOAT, f"{name}f({{0}})", f'hook_library("{name}", {{0}})', spellings, jumps=True)


def _library(name: str, spellings: str = "", fast: tuple[str, str] | None = None) -> Operation:
    """A function of NVIDIA's libdevice, which torch's own GPU kernels call too."""
    exact = f"__nv_{name}f({{0}})", f'hook_library("{name}", {{0}})'
    return Operation(1, FLOAT, *(fast or exact), spellings or name, exact)


OPERATIONS: dict[str, Operation] = {
    "add": Operation(2, NUMBERS, "hook::add({0}, {1})", "{0} + {1}"),
    "sub": Operation(2, NUMBERS, "hook::sub({0}, {1})", "{0} - {1}"),
    "mul": Operation(
        2, NUMBERS, "hook::mul({0}, {1})", "{0} * {1}", exact=("__fmul_rn({0}, {1})", "hook_mul({0}, {1})")
    ),
    "div": Operation(2, FLOAT, "{0} / {1}", "{0} / {1}", exact=("hook::div({0}, {1})", "tl.div_rn({0}, {1})")),
    "neg": Operation(1, NUMBERS, "hook::neg({0})", "{0} * -1", "neg negative"),
    "abs": Operation(1, NUMBERS, "hook::abs({0})", "tl.abs({0})", "abs absolute"),
    "min": Operation(2, NUMBERS, "hook::min({0}, {1})", "tl.minimum({0}, {1}, tl.PropagateNan.ALL)"),
    "max": Operation(2, NUMBERS, "hook::max({0}, {1})", "tl.maximum({0}, {1}, tl.PropagateNan.ALL)"),
    "floor_divide": Operation(2, INTEGERS, "hook::floor_divide({0}, {1})", "hook_floor_divide({0}, {1})"),
    "trunc_divide": Operation(2, INTEGERS, "hook::trunc_divide({0}, {1})", "hook_trunc_divide({0}, {1})"),
    "fmod": Operation(2, FLOAT, "__nv_fmodf({0}, {1})", 'hook_library_of_two("fmod", {0}, {1})', jumps=True),
    "pow": Operation(2, FLOAT, "__nv_powf({0}, {1})", "hook_pow({0}, {1})", keeps_nan=False),
    "integer_pow": Operation(2, INTEGERS, "hook::integer_pow({0}, {1})", "hook_integer_pow({0}, {1})"),
    "eq": _comparison("==", "eq"),
    "ne": _comparison("!=", "ne not_equal"),
    "lt": _comparison("<", "lt less"),
    "le": _comparison("<=", "le less_equal"),
    "and": Operation(2, BITS, "hook::both({0}, {1})", "{0} & {1}", "and bitwise_and"),
    "or": Operation(2, BITS, "hook::either({0}, {1})", "{0} | {1}", "or bitwise_or"),
    "xor": Operation(2, BITS, "hook::just_one({0}, {1})", "{0} ^ {1}", "xor bitwise_xor"),
    "not": Operation(1, BITS, "hook::invert({0})", "~{0}", "invert bitwise_not"),
    "shift_left": Operation(
        2, INTEGERS, "hook::shift_left({0}, {1})", "hook_shift_left({0}, {1})", "lshift bitwise_left_shift"
    ),
    "shift_right": Operation(
        2, INTEGERS, "hook::shift_right({0}, {1})", "hook_shift_right({0}, {1})", "rshift bitwise_right_shift"
    ),
    "floor": _rounding("floor", "floor"),
    "ceil": _rounding("ceil", "ceil"),
    "trunc": _rounding("trunc", "trunc fix"),
    "round": _rounding("rint", "round"),
    "exp": _library("exp", fast=("__expf({0})", "tl.exp({0})")),
    "exp2": _library("exp2", fast=("exp2f({0})", "tl.exp2({0})")),
    "expm1": _library("expm1"),
    "log": _library("log", fast=("__logf({0})", "tl.log({0})")),
    "log2": _library("log2", fast=("__log2f({0})", "tl.log2({0})")),
    "log10": _library("log10"),
    "log1p": _library("log1p"),
    "sin": _library("sin", fast=("__sinf(hook::reduced({0}))", "tl.sin({0})")),
    "cos": _library("cos", fast=("__cosf(hook::reduced({0}))", "tl.cos({0})")),
    "erf": _library("erf"),
    "tanh": _library("tanh", fast=("tanh_approx({0})", "tanh({0})")),
    "sqrt": Operation(1, FLOAT, "sqrtf({0})", "tl.sqrt({0})", "sqrt", ("__fsqrt_rn({0})", "tl.sqrt_rn({0})")),
    "as_uint8": Operation(1, ("int32",), "{0} & 255", "{0} & 255"),
    "as_int8": Operation(1, ("int32",), "int(static_cast<signed char>({0}))", "{0}.to(tl.int8).to(tl.int32)"),
    "as_int16": Operation(1, ("int32",), "int(short({0}))", "{0}.to(tl.int16).to(tl.int32)"),
    "as_float16": Operation(1, FLOAT, "hook::as_float16({0})", "{0}.to(tl.float16).to(tl.float32)"),
    "as_bfloat16": Operation(1, FLOAT, "hook::as_bfloat16({0})", "hook_as_bfloat16({0})"),
    "detach": Operation(1, FLOAT, "{0}", "{0}"),
}
