"""Facts about a graph's nodes that spare kernels work."""

import math
from collections.abc import Iterable

from jitattn.hooks.ir.graph import Hooks, Node
from jitattn.hooks.ir.operations import INTEGERS, OPERATIONS

_APPROXIMATE = [name for name, operation in OPERATIONS.items() if operation.exact and name not in ("mul", "div")]


def needed_for(hooks: Hooks, results: Iterable[int]) -> set[int]:
    needed = set(results)
    for index in reversed(range(len(hooks.nodes))):
        if index in needed:
            needed.update(hooks.nodes[index].operands)
    return needed


def depending_on(hooks: Hooks, *arguments: str) -> set[int]:
    found: set[int] = set()
    for index, node in enumerate(hooks.nodes):
        if node.operation in arguments or found.intersection(node.operands):
            found.add(index)
    return found


def per_key(hooks: Hooks) -> set[int]:
    """The nodes that may differ among the keys of one row."""
    return depending_on(hooks, "kv_idx", "score")


def widens(hooks: Hooks, node: Node) -> bool:
    return node[:2] == ("cast", "int64") and hooks.nodes[node.operands[0]].type == "int32"


def slopes(hooks: Hooks) -> dict[int, int]:
    """1 or -1 for the nodes that are kv_idx or its negative, plus something that is the same for all keys."""
    varies, found = per_key(hooks), {}
    for index, node in enumerate(hooks.nodes):
        varying = [operand for operand in node.operands if operand in varies]
        is_linear = node.operation in ("add", "sub", "neg") or widens(hooks, node)
        if node.operation == "kv_idx":
            found[index] = 1
        elif is_linear and len(varying) == 1 and varying[0] in found:
            mirrors = node.operation in ("sub", "neg") and varying[0] == node.operands[-1]
            found[index] = -found[varying[0]] if mirrors else found[varying[0]]
    return found


def exact(hooks: Hooks) -> set[int]:
    """The nodes whose last bit matters: those that are later rounded or compared, like a T5 bucket's logarithm, and
    quotients of exact numbers. The last bit of a score or of a function such as `exp` is noise already.
    """
    noisy = depending_on(hooks, "score", *_APPROXIMATE)
    quotients = {
        index
        for index, node in enumerate(hooks.nodes)
        if node.operation == "div" and index not in noisy and not _has_exact_inverse(hooks.nodes[node.operands[1]])
    }
    jumping = (
        node
        for node in hooks.nodes
        if node.operation == "cast" or (node.operation in OPERATIONS and OPERATIONS[node.operation].jumps)
    )
    return quotients | needed_for(hooks, (operand for node in jumping for operand in node.operands))


def _has_exact_inverse(node: Node) -> bool:
    fraction, exponent = math.frexp(float(node.literal or 0)) if node.operation == "constant" else (0, 0)
    return abs(fraction) == 0.5 and abs(exponent) < 126


def never_negative(hooks: Hooks) -> set[int]:
    """For real pairs. q_idx is negative where a request has more queries than keys, and any sum may wrap."""
    found: set[int] = set()
    for index, (name, type, operands, literal) in enumerate(hooks.nodes):
        known = [operand in found for operand in operands]
        if type in INTEGERS and (
            name in ("b", "h", "kv_idx", "as_uint8")
            or (name == "constant" and int(literal or 0) >= 0)
            or (name == "load" and hooks.tensors[int(literal or 0)][0] == "uint8")
            or (name in ("max", "and") and any(known))
            or (name in ("min", "or", "xor", "floor_divide", "trunc_divide") and all(known))
            or (name == "shift_right" and known[0])
            or (name == "where" and all(known[1:]))
            or (name == "cast" and (hooks.nodes[operands[0]].type == "bool" or (type == "int64" and known[0])))
        ):
            found.add(index)
    return found
