"""A graph of hooks as Triton functions. templates/triton/hook_operations.py has what they call."""

import functools
import math
import struct

from jitattn.compiler.recipe import Parameter
from jitattn.hooks.codegen import captures
from jitattn.hooks.codegen.emitter import Emitter, Flag, Step
from jitattn.hooks.ir.graph import Hooks, Node
from jitattn.hooks.ir.operations import ARGUMENTS, Type


def _dtype(name: str) -> str:
    return "tl.int1" if name == "bool" else f"tl.{name}"


class _TritonEmitter(Emitter):
    language = 1
    statement = "{} = {}".format
    parameter = "{}".format
    where = "tl.where({}, {}, {})".format
    helper_prefix = "hook_"

    def constant(self, node: Node) -> str:
        """A bare number would take the other operand's type, and `tl.full` drops the sign of -0.0."""
        if node.type == "float32" and (node.literal == "-0.0" or not math.isfinite(float(node.literal or 0))):
            (bits,) = struct.unpack("i", struct.pack("f", float(node.literal or 0)))
            return f"tl.full([], {bits}, tl.int32).to(tl.float32, bitcast=True)"
        return f"tl.full([], {node.literal}, {_dtype(node.type)})"

    def cast(self, value: str, type: Type) -> str:
        return f"{value}.to({_dtype(type)})"

    def load(self, index: int, steps: list[Step], is_inside: Flag) -> str:
        tensor, dtype = self._tensor(index)
        address = " + ".join((tensor, *(f"{place}.to(tl.int64) * {stride}" for place, _, stride in steps)))
        return self.helper("load", address, is_inside or self._literal(True, "bool"), _dtype(dtype))


def parameters(hooks: Hooks) -> tuple[Parameter, ...]:
    return captures.parameters(hooks, "u8")


@functools.cache
def source(hooks: Hooks, suffix: str = "") -> str:
    signature = ", ".join((*ARGUMENTS, *(parameter.name for parameter in parameters(hooks))))
    lines = []
    for name, result in hooks.results.items():
        statements, score = _TritonEmitter(hooks).hook(result)
        body = (f"    {statement}" for statement in (*statements, f"return tl.broadcast({score}, score)[0]"))
        lines += ["", "", "@triton.jit", f"def {name}{suffix}({signature}):", *body]
    return "\n".join([*lines, ""])
