"""A graph of hooks as CUDA functions. templates/cuda/hooks/ has what they call."""

import functools
import math
import struct

from jitattn.backends import captures
from jitattn.backends.emitting import Emitter
from jitattn.compiler.recipe import Parameter
from jitattn.hooks.graph import Hooks, Node
from jitattn.hooks.operations import Operation, Type

_TYPES: dict[Type, str] = {"bool": "bool", "int32": "int", "int64": "i64", "float32": "float"}
_SIGNATURE = "(const Params& p, float score, int b, int h, int q_idx, int kv_idx)"


class _CudaEmitter(Emitter):
    def statement(self, variable: str, expression: str) -> str:
        return f"[[maybe_unused]] const auto {variable} = {expression};"

    def parameter(self, name: str) -> str:
        return f"p.{name}"

    def constant(self, node: Node) -> str:
        if node.type != "float32":  # C++ has no literal for the least integer
            value = int(node.literal or 0)
            return f"{_TYPES[node.type]}({value})" if value > -(2**63) else f"i64({value + 1}) - 1"
        if math.isfinite(float(node.literal or 0)):
            return f"{node.literal}f"
        return f"__uint_as_float({struct.unpack('I', struct.pack('f', float(node.literal or 0)))[0]:#x})"

    def form(self, operation: Operation, exact: bool) -> str:
        return operation.exact[0] if exact and operation.exact else operation.cuda

    def cast(self, value: str, type: Type) -> str:
        return f"{_TYPES[type]}({value})"

    def where(self, condition: str, chosen: str, otherwise: str) -> str:
        return f"{condition} ? {chosen} : {otherwise}"

    def helper(self, name: str, *arguments: str) -> str:
        return f"hook::{name}({', '.join(arguments)})"

    def load(self, address: str, dtype: str, is_inside: str) -> str:
        return self.helper(f"load_{dtype}", address, is_inside)


def parameters(hooks: Hooks) -> tuple[Parameter, ...]:
    return captures.parameters(hooks, "const char")


@functools.cache
def source(hooks: Hooks) -> str:
    lines = ['#include "hooks/loads.cuh"', '#include "hooks/operations.cuh"']
    for name, (statements, score) in _CudaEmitter(hooks).functions().items():
        body = (f"  {statement}" for statement in (*statements, f"return {score};"))
        lines += ["", f"DEVICE float {name}{_SIGNATURE} {{", *body, "}"]
    return "\n".join([*lines, ""])
