"""Reading and adding the nodes of a Dynamo graph. A read that finds something else raises `Mismatch`."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg


class Mismatch(Exception):
    pass


def require(condition: object) -> None:
    if not condition:
        raise Mismatch


def target(node: Any) -> Any:
    """A function, or the name of a method or an operator."""
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return None
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target._name
    return getattr(node.target, "_qualified_op_name", node.target)


def arguments(node: Any, called: Any, count: int) -> tuple[Any, ...]:
    require(target(node) == called and len(node.args) + len(node.kwargs) == count and node.kwargs.keys() <= {"dim"})
    return *node.args, *node.kwargs.values()


def before(node: Any, *skipped: Any) -> Any:
    while target(node) in skipped:
        node = node.args[0]
    return node


def value(node: Any) -> Any:
    require(isinstance(node, Node))
    return node.meta["example_value"]


def has_shape(node: Any, *shape: Any) -> bool:
    own = value(node).shape
    return len(own) == len(shape) and all(statically_known_true(a == b) for a, b in zip(own, shape, strict=True))


def call_method(node: Node, name: str, *given: Any) -> Node:
    """With the example value from which vLLM learns the sizes that pass between its pieces."""
    added = node.graph.call_method(name, (node, *given))
    added.meta["example_value"] = getattr(value(node), name)(*map_arg(given, value))
    return added
