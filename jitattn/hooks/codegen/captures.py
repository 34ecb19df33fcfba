"""How the tensors and numbers that hooks capture reach a kernel."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from jitattn.compiler.recipe import Kind, Parameter
from jitattn.core.problem import Layout
from jitattn.hooks.ir import analysis
from jitattn.hooks.ir.graph import Hooks, convert
from jitattn.hooks.ir.operations import Type

_KINDS: dict[Type, Kind] = {"bool": "i32", "int32": "i32", "int64": "i64", "float32": "f32"}
ITEM_BYTES = {
    **dict.fromkeys(("bool", "uint8", "int8"), 1),
    **dict.fromkeys(("int16", "float16", "bfloat16"), 2),
    **dict.fromkeys(("int32", "float32"), 4),
    "int64": 8,
}


class Axis(NamedTuple):
    size: Parameter  # as wide as the widest index
    stride: Parameter  # in bytes. Where the key decides the index it has 32 bits, for an address in one instruction.


@functools.cache
def axes(hooks: Hooks) -> tuple[tuple[Axis, ...], ...]:
    """Those of each tensor."""
    per_key = analysis.per_key(hooks)

    def axis(tensor: int, place: int) -> Axis:
        indices = [node.operands[place] for node in hooks.nodes if (node.operation, node.literal) == ("load", tensor)]
        is_wide = any(hooks.nodes[index].type == "int64" for index in indices)
        return Axis(
            Parameter(f"captured{tensor}_size{place}", "i64" if is_wide else "i32"),
            Parameter(f"captured{tensor}_stride{place}", "i32" if per_key.intersection(indices) else "i64"),
        )

    return tuple(tuple(axis(tensor, place) for place in range(rank)) for tensor, (_, rank) in enumerate(hooks.tensors))


def parameters(hooks: Hooks, byte_type: str) -> tuple[Parameter, ...]:
    """Tensors are passed as pointers to bytes, whose type is spelled in the kernel's language."""
    return (
        *(Parameter(f"captured{tensor}", "pointer", byte_type) for tensor in range(len(hooks.tensors))),
        *(parameter for tensor in axes(hooks) for axis in tensor for parameter in axis),
        *(Parameter(f"number{index}", _KINDS[type]) for index, type in enumerate(hooks.numbers)),
    )


def values(hooks: Hooks, layouts: Sequence[Layout], numbers: Sequence[float]) -> dict[str, int | float]:
    """Of every parameter but the pointers."""
    found = {f"number{index}": convert(*each) for index, each in enumerate(zip(numbers, hooks.numbers, strict=True))}
    for tensor, (shape, strides, dtype) in zip(axes(hooks), layouts, strict=True):
        for place, (axis, size, stride) in enumerate(zip(tensor, shape, strides, strict=True)):
            stride = stride * ITEM_BYTES[dtype] if size > 1 and 0 not in shape else 0
            if size >= 2**31 and axis.size.kind == "i32":
                raise ValueError(
                    f"A hook indexes axis {place} of a tensor of shape {shape} with torch.int32, which cannot reach "
                    "its end. Convert the index with .long()."
                )
            if stride >= 2**31 and axis.stride.kind == "i32":
                raise ValueError(
                    f"A hook indexes axis {place} of a tensor of shape {shape} by kv_idx, but that axis has a stride "
                    f"of {stride} bytes, and the limit is 2 GiB. Make it the last axis."
                )
            found[axis.size.name], found[axis.stride.name] = size, stride
    return found
