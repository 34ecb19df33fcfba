"""Builds a graph: equal nodes are made once, and those that no result needs are dropped."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from jitattn.hooks.ir.graph import Hooks, Node, constant
from jitattn.hooks.ir.operations import ARGUMENTS, CARRIERS, INTEGERS, OPERATIONS, Type


def _operator(name: str, swapped: bool = False) -> Callable[["Value", "Value | float"], "Value"]:
    def method(self: "Value", other: "Value | float") -> "Value":
        return self.like(other).apply(name, self) if swapped else self.apply(name, other)

    return method


class Value:
    """A node. Its operators take a value of the same type, or a Python number."""

    def __init__(self, builder: "Builder", index: int) -> None:
        self.builder, self.index, self.node = builder, index, builder.nodes[index]
        self.type = self.node.type

    @property
    def known(self) -> float | None:
        """The value of a constant."""
        literal = self.node.literal if self.node.operation == "constant" else None
        return float(literal) if isinstance(literal, str) else literal

    def like(self, other: "Value | float") -> "Value":
        return other if isinstance(other, Value) else self.builder.add(constant(other, self.type))

    def apply(self, name: str, *others: "Value | float") -> "Value":
        operands = (self, *map(self.like, others))
        if self.type == "bool" and name in ("and", "or"):
            for neutral, other in (operands, operands[::-1]):
                if neutral.known == (name == "and"):
                    return other
        result = "bool" if OPERATIONS[name].compares else self.type
        return self.builder.add(Node(name, result, tuple(operand.index for operand in operands)))

    def cast(self, type: Type) -> "Value":
        if type == self.type:
            return self
        if self.known is not None and not (self.type == "float32" and type in INTEGERS):
            return self.builder.add(constant(self.known, type))
        return self.builder.add(Node("cast", type, (self.index,)))

    def select(self, chosen: "Value", otherwise: "Value | float") -> "Value":
        return self.builder.add(Node("where", chosen.type, (self.index, chosen.index, chosen.like(otherwise).index)))

    def detached(self) -> "Value":
        """Only what comes of the score has a derivative to stop."""
        sources = (self.builder.nodes[index] for index in self.builder.in_order([self.index]))
        follows_score = self.type == "float32" and any(node.operation == "score" for node in sources)
        return self.apply("detach") if follows_score else self

    def __neg__(self) -> "Value":
        return self.apply("neg")

    def __invert__(self) -> "Value":
        return self.apply("not")

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "div"))
    __and__, __or__, __xor__, __lt__, __le__ = map(_operator, ("and", "or", "xor", "lt", "le"))
    __rtruediv__, __gt__, __ge__ = (_operator(name, swapped=True) for name in ("div", "lt", "le"))


class Builder:
    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._indices = {node: index for index, node in enumerate(self.nodes)}
        self._tensors: dict[tuple[Hashable, tuple[str, int]], int] = {}
        self._numbers: dict[tuple[Hashable, Type], int] = {}

    def add(self, node: Node) -> Value:
        if node not in self._indices:
            self._indices[node] = len(self.nodes)
            self.nodes.append(node)
        return Value(self, self._indices[node])

    def argument(self, name: str) -> Value:
        return self.add(Node(name, ARGUMENTS[name]))

    def number(self, source: Hashable, type: Type) -> Value:
        return self.add(Node("number", type, (), self._numbers.setdefault((source, type), len(self._numbers))))

    def load(self, source: Hashable, dtype: str, indices: tuple[Value, ...]) -> Value:
        tensor = self._tensors.setdefault((source, (dtype, len(indices))), len(self._tensors))
        return self.add(Node("load", CARRIERS[dtype], tuple(index.index for index in indices), tensor))

    def include(self, hooks: Hooks) -> tuple[Value | None, Value | None]:
        """Adds a finished graph, and gives its score and its mask."""
        values: list[Value] = []
        for name, type, sources, literal in hooks.nodes:
            operands = tuple(values[source] for source in sources)
            if name == "load":
                values.append(self.load((hooks, literal), hooks.tensors[int(literal or 0)][0], operands))
            elif name == "number":
                values.append(self.number((hooks, literal), type))
            else:
                values.append(self.add(Node(name, type, tuple(operand.index for operand in operands), literal)))
        score, mask = (None if result is None else values[result] for result in (hooks.score, hooks.mask))
        return score, mask

    def in_order(self, waiting: list[int]) -> dict[int, int]:
        """Numbers the nodes depth first, so that the order of a hook's statements does not change its graph."""
        places: dict[int, int] = {}
        while waiting:
            if missing := [operand for operand in self.nodes[waiting[-1]].operands if operand not in places]:
                waiting.append(missing[0])
            else:
                places.setdefault(waiting.pop(), len(places))
        return places

    def finish(self, score: Value | None, mask: Value | None) -> tuple[Hooks, list[Any], list[Any]]:
        """Also returns the sources of the graph's tensors, and of its numbers."""
        places = self.in_order([result.index for result in (mask, score) if result is not None])
        used: dict[str, dict[Any, int]] = {"load": {}, "number": {}}
        nodes = []
        for name, type, operands, literal in map(self.nodes.__getitem__, places):
            if name in used:
                literal = used[name].setdefault(literal, len(used[name]))
            nodes.append(Node(name, type, tuple(places[operand] for operand in operands), literal))
        tensors = [list(self._tensors)[old] for old in used["load"]]
        numbers = [list(self._numbers)[old] for old in used["number"]]
        hooks = Hooks(
            tuple(kind for _, kind in tensors),
            tuple(type for _, type in numbers),
            tuple(nodes),
            None if score is None else places[score.index],
            None if mask is None else places[mask.index],
        )
        return hooks, [source for source, _ in tensors], [source for source, _ in numbers]
