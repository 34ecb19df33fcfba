"""A hook over a run of keys: one check of all its indices, and then loads that need none.

A checked load takes about eight instructions a score, which is more than the softmax does. One whose index goes up or
down with the key then takes a single one.
"""

from jitattn.hooks.codegen.captures import ITEM_BYTES
from jitattn.hooks.codegen.cuda_statements import CUDA_TYPES, CudaEmitter
from jitattn.hooks.codegen.emitter import Emitted, Function
from jitattn.hooks.ir import analysis
from jitattn.hooks.ir.graph import Hooks, Node

_BOTH_ENDS = frozenset(("least", "most"))


class RunEmitter(CudaEmitter):
    """Knows which loads a run's check covers."""

    def __init__(self, hooks: Hooks, result: int) -> None:
        super().__init__(hooks)
        self._ends: dict[int, frozenset[str]] = {}  # at which a node's span is bounded
        for index, node in enumerate(hooks.nodes):
            self._ends[index] = self._ends_of(node) if index in self._per_key else _BOTH_ENDS
        self._covered = [
            index
            for index in sorted(analysis.needed_for(hooks, [result]))
            if hooks.nodes[index].operation == "load"
            and all(self._ends[source] == _BOTH_ENDS for source in hooks.nodes[index].operands)
        ]
        self.saves_work = bool(self._per_key.intersection(self._covered))

    def _ends_of(self, node: Node) -> frozenset[str]:
        name, ends = node.operation, [self._ends[source] for source in node.operands]
        varies = [source in self._per_key for source in node.operands]
        if name == "kv_idx" or (name == "and" and not all(varies)):
            return _BOTH_ENDS
        if name in ("min", "max"):
            return (ends[0] & ends[1]) | ((ends[0] | ends[1]) & {"most" if name == "min" else "least"})
        if name == "where":
            return ends[1] & ends[2]
        keeps_ends = (
            (name in ("add", "sub", "neg", "abs") and sum(varies) == 1)
            or (name in ("shift_right", "floor_divide") and not varies[1])
            or analysis.widens(self._hooks, node)
        )
        return _BOTH_ENDS if keeps_ends and all(each == _BOTH_ENDS for each in ends) else frozenset()

    def _walks_last_axis(self, load: Node) -> bool:
        """Then a run's elements lie side by side, if that axis is dense."""
        *others, last = load.operands or (-1,)
        return last in self._slopes and not self._per_key.intersection(others)

    def _item_bytes(self, load: Node) -> int:
        return ITEM_BYTES[self._hooks.tensors[int(load.literal or 0)][0]]


class CheckEmitter(RunEmitter):
    def check(self) -> Function:
        """Whether the covered loads are inside their tensors, for all keys from `first_key` to `last_key`."""
        self._spans: dict[int, str] = {}
        self._emit_all(analysis.needed_for(self._hooks, self._covered) - self._per_key)
        flags = []
        for load in map(self._hooks.nodes.__getitem__, self._covered):
            for source, axis in self._axes(load):
                if source in self._per_key:
                    flags.append(self._of_spans("is_inside", self._span(source), self.parameter(axis.size.name)))
                else:
                    flags.append(self._is_inside(self._step(source, axis)))
            if self._walks_last_axis(load):
                flags.append(self._let(f"{self.parameter(axis.stride.name)} == {self._item_bytes(load)}"))
        return self._function(self._all(*flags) or "true")

    def _of_spans(self, name: str, *arguments: str) -> str:
        return self._let(self.helper(f"span::{name}", *arguments))

    def _span(self, index: int) -> str:
        if index not in self._spans:
            self._spans[index] = self._new_span(index)
        return self._spans[index]

    def _new_span(self, index: int) -> str:
        name, type, sources, _ = self._hooks.nodes[index]
        if index not in self._per_key:
            return self._of_spans("only", self._values[index].text)
        if not self._ends[index]:
            return self._of_spans(f"anything<{CUDA_TYPES[type]}>")
        if name == "kv_idx":
            return self._of_spans("between", "first_key", "last_key")
        if name in ("min", "max", "where"):
            return self._of_spans(name, *map(self._span, sources[-2:]))
        if name == "and":
            return self._of_spans("masked", *(self._values[each].text for each in sources if each not in self._per_key))
        operands = (self._span(each) if each in self._per_key else self._values[each].text for each in sources)
        return self._of_spans("widened" if name == "cast" else name, *operands)


class UncheckedEmitter(RunEmitter):
    """For a key of a run that has passed its check."""

    def _load(self, index: int) -> Emitted:
        if index not in self._covered:
            return super()._load(index)
        node = self._hooks.nodes[index]
        address, dtype = self._tensor(index)
        for source, axis in self._axes(node):
            if source in self._per_key and self._walks_last_axis(node):
                item_bytes = self._item_bytes(node)
                first = self._let(self.helper("advanced", address, self._at_first_key(source), str(item_bytes)))
                address = self._let(f"hook::opaque({first}) + i64(offset) * {self._slopes[source] * item_bytes}")
            else:
                place = self._values[source].text if source in self._per_key else self._step(source, axis).place
                address = self._let(self.helper("advanced", address, place, self.parameter(axis.stride.name)))
        sound = self._all(*(self._values[source].sound for source in node.operands))
        return Emitted(self._load_at(address, dtype), sound, sound)
