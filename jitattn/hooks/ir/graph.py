"""The traced score_mod and mask_mods of a call, as a checked graph that can be stored."""

import hashlib
import json
import math
import reprlib
import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jitattn.core.errors import InputError
from jitattn.hooks.ir.operations import ARGUMENTS, CARRIERS, INTEGERS, OPERATIONS, TYPES, Type

FORMAT = 1

# Kernels inline every node many times, and all their arguments must fit into 4 KB.
MAX_NODES, MAX_TENSORS, MAX_RANK, MAX_NUMBERS = 1024, 16, 6, 64

_WITH_LITERAL = ("constant", "number", "load")


class Node(NamedTuple):
    operation: str  # one of ARGUMENTS or OPERATIONS, or constant, number, load, cast or where
    type: Type
    operands: tuple[int, ...] = ()  # earlier nodes
    literal: int | str | None = None  # a constant's spelling, or which captured number or tensor is read


def convert(value: float, type: Type) -> float:
    """A Python number as torch makes it an operand: integers wrap, and floats round."""
    if type == "bool":
        return int(bool(value))
    if type in INTEGERS:
        half = 2**31 if type == "int32" else 2**63
        return (int(value) + half) % (2 * half) - half
    try:
        return float(struct.unpack("<f", struct.pack("<f", value))[0])
    except OverflowError:
        return math.copysign(math.inf, value)


def constant(value: float, type: Type) -> Node:
    """Floats are spelled as strings: JSON has no infinity, and neither NaN nor -0.0 compares as a key must."""
    value = convert(value, type)
    return Node("constant", type, (), repr(value) if type == "float32" else int(value))


@dataclass(frozen=True, order=True, repr=False)
class Hooks:
    """Holds no size, stride or value of anything captured. No instance exists that has not been checked."""

    tensors: tuple[tuple[str, int], ...] = field(compare=False)  # the dtype and rank of each captured tensor
    numbers: tuple[Type, ...] = field(compare=False)  # the type in which each captured number is passed
    nodes: tuple[Node, ...] = field(compare=False)
    score: int | None = field(compare=False)  # the node that is the new score
    mask: int | None = field(compare=False)  # the node that says whether a key is visible
    _json: str = field(init=False)

    def __post_init__(self) -> None:
        _check(self)
        nodes = [
            [name, type, *([literal] * (name in _WITH_LITERAL)), *rest] for name, type, rest, literal in self.nodes
        ]
        document = {"format": FORMAT, "tensors": self.tensors, "numbers": self.numbers, "nodes": nodes}
        text = json.dumps(document | {"score": self.score, "mask": self.mask}, separators=(",", ":"))
        object.__setattr__(self, "_json", text)

    def __repr__(self) -> str:
        return f"Hooks({self.digest})"

    @property
    def results(self) -> dict[str, int]:
        """The last node of each hook that is there."""
        both = {"score_mod": self.score, "mask_mod": self.mask}
        return {name: node for name, node in both.items() if node is not None}

    @property
    def digest(self) -> str:
        return hashlib.sha256(self._json.encode()).hexdigest()[:12]

    def reads(self, argument: str) -> bool:
        return any(node.operation == argument for node in self.nodes)

    def to_json(self) -> str:
        return self._json

    @staticmethod
    def from_json(text: str, origin: str = "The graph") -> "Hooks":
        try:
            return _parse(json.loads(text), origin)
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise InputError(f"{origin} is not a valid graph of hooks: {error}.") from None


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def _is_index(value: object, count: int) -> bool:
    return type(value) is int and 0 <= value < count


def _parse(document: Any, origin: str) -> Hooks:
    _require(isinstance(document, dict), "it is no JSON object")
    found = document.get("format")
    _require(type(found) is int and found >= 1, f"its format is {reprlib.repr(found)}")
    if found > FORMAT:
        raise InputError(f"{origin} has format {found}, but this release reads up to {FORMAT}. Upgrade jitattn.")
    keys = ["format", "tensors", "numbers", "nodes", "score", "mask"]
    _require(set(document) == set(keys), f"its keys must be {', '.join(keys)}")
    _, tensors, numbers, rows, score, mask = map(document.get, keys)
    _require(all(isinstance(part, list) for part in (tensors, numbers, rows)), "tensors, numbers and nodes are lists")
    _require(all(isinstance(row, list) and len(row) == 2 for row in tensors), "a tensor is a dtype and a rank")
    nodes = []
    for row in rows:
        _require(isinstance(row, list) and len(row) >= 2, "a node starts with its operation and its type")
        literal = row.pop(2) if row[0] in _WITH_LITERAL and len(row) > 2 else None
        nodes.append(Node(row[0], row[1], tuple(row[2:]), literal))
    return Hooks(tuple(map(tuple, tensors)), tuple(numbers), tuple(nodes), score, mask)


def _is_constant(node: Node) -> bool:
    if node.type != "float32":
        return type(node.literal) is int and node == constant(node.literal, node.type)
    try:
        return isinstance(node.literal, str) and node == constant(float(node.literal), node.type)
    except ValueError:
        return False


def _is_well_typed(node: Node, operands: list[Type], hooks: Hooks) -> bool:
    name, result, _, literal = node
    if name in ARGUMENTS:
        return not operands and result == ARGUMENTS[name]
    if name == "constant":
        return _is_constant(node)
    if name == "number":
        return not operands and _is_index(literal, len(hooks.numbers)) and result == hooks.numbers[int(literal or 0)]
    if name == "load":
        if not _is_index(literal, len(hooks.tensors)):
            return False
        dtype, rank = hooks.tensors[int(literal or 0)]
        return result == CARRIERS[dtype] and len(operands) == rank and set(operands) <= set(INTEGERS)
    if name == "cast":
        return len(operands) == 1 and operands != [result]
    if name == "where":
        return operands == ["bool", result, result]
    operation = OPERATIONS[name]
    takes = any(operands == [type] * operation.arity for type in operation.types)
    return takes and result == ("bool" if operation.compares else operands[0])


def _check(hooks: Hooks) -> None:
    for name, limit in (("nodes", MAX_NODES), ("tensors", MAX_TENSORS), ("numbers", MAX_NUMBERS)):
        count = len(getattr(hooks, name))
        _require(count <= limit, f"it has {count} {name}, and the limit is {limit}")
    for dtype, rank in hooks.tensors:
        _require(dtype in tuple(CARRIERS), f"a tensor has the dtype {reprlib.repr(dtype)}")
        _require(_is_index(rank, MAX_RANK + 1), f"a tensor has {reprlib.repr(rank)} axes, and the limit is {MAX_RANK}")
    _require(all(type in TYPES for type in hooks.numbers), f"a number's type is one of {', '.join(TYPES)}")

    known = (*ARGUMENTS, *OPERATIONS, *_WITH_LITERAL, "cast", "where")
    sees_score: list[bool] = []
    for index, node in enumerate(hooks.nodes):
        if node.operation not in known:
            raise ValueError(f"node {index} has the unknown operation {reprlib.repr(node.operation)}")
        _require(all(_is_index(operand, index) for operand in node.operands), f"node {index} names no earlier node")
        operands = [hooks.nodes[operand].type for operand in node.operands]
        _require(
            node.type in TYPES and _is_well_typed(node, operands, hooks),
            f"the type or the operands of node {index} do not suit {node.operation}",
        )
        sees_score.append(node.operation == "score" or any(sees_score[operand] for operand in node.operands))

    _require(hooks.results, "it has neither a score nor a mask")
    for name, result, type in (("score", hooks.score, "float32"), ("mask", hooks.mask, "bool")):
        if result is not None:
            fits = _is_index(result, len(hooks.nodes)) and hooks.nodes[result].type == type
            _require(fits, f"its {name} must name a node of type {type}")
    _require(hooks.mask is None or not sees_score[hooks.mask], "its mask reads the score")
