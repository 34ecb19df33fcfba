"""A hook's graph as straight-line statements, in the language that a subclass spells.

Beside each value goes a flag that says whether it is sound: that it depends on no read outside a tensor, and on no
integer division by zero. A float that is read outside is NaN, and as long as arithmetic carries that to the result, no
flag is needed. Compilers drop the flags that nothing uses.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple, TypeAlias

from jitattn.backends import captures
from jitattn.hooks import analysis
from jitattn.hooks.graph import Hooks, Node, constant
from jitattn.hooks.operations import ARGUMENTS, OPERATIONS, Operation, Type

Flag: TypeAlias = str | None  # a variable, or None for one that is always true


class _Value(NamedTuple):
    text: str
    sound: Flag = None
    sound_or_nan: Flag = None


class Emitter(ABC):
    @abstractmethod
    def statement(self, variable: str, expression: str) -> str: ...

    @abstractmethod
    def parameter(self, name: str) -> str: ...

    @abstractmethod
    def constant(self, node: Node) -> str: ...

    @abstractmethod
    def form(self, operation: Operation, exact: bool) -> str: ...

    @abstractmethod
    def cast(self, value: str, type: Type) -> str:
        """To a type other than bool."""

    @abstractmethod
    def where(self, condition: str, chosen: str, otherwise: str) -> str: ...

    @abstractmethod
    def helper(self, name: str, *arguments: str) -> str:
        """A call of `wrapped`, `is_inside` or `advanced`, which each language's templates have."""

    @abstractmethod
    def load(self, address: str, dtype: str, is_inside: str) -> str:
        """Touches no memory unless `is_inside`, and then gives NaN or 0."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks, self._exact, self._never_negative = hooks, analysis.exact(hooks), analysis.never_negative(hooks)
        self._per_key = analysis.depending_on(hooks, "kv_idx")
        self._variables: dict[str, str] = {}
        self._values: dict[int, _Value] = {}

    def functions(self) -> dict[str, tuple[list[str], str]]:
        """For score_mod and mask_mod, where the graph has them: the statements, and the new score."""
        found = {}
        for name, result in (("score_mod", self._hooks.score), ("mask_mod", self._hooks.mask)):
            if result is None:
                continue
            self._variables, self._values = {}, {}
            for index in sorted(analysis.needed_for(self._hooks, [result])):
                self._values[index] = self._emit(index)
            score, _, sound = self._values[result]
            if name == "mask_mod":
                score = self._let(self.where(score, "score", self._literal(float("-inf"), "float32")))
            if sound:
                score = self._let(self.where(sound, score, self._literal(float("nan"), "float32")))
            found[name] = [self.statement(variable, text) for text, variable in self._variables.items()], score
        return found

    def _let(self, expression: str) -> str:
        return self._variables.setdefault(expression, f"x{len(self._variables)}")

    def _literal(self, value: float, type: Type) -> str:
        return self._let(self.constant(constant(value, type)))

    def _apply(self, name: str, *operands: str, exact: bool = False) -> str:
        return self._let(self.form(OPERATIONS[name], exact).format(*operands))

    def _all(self, *flags: Flag) -> Flag:
        result = None
        for flag in dict.fromkeys(filter(None, flags)):
            result = self._apply("and", result, flag) if result else flag
        return result

    def _chosen(self, condition: _Value, chosen: Flag, otherwise: Flag) -> Flag:
        if chosen != otherwise:
            true = self._literal(True, "bool")
            chosen = self._let(self.where(condition.text, chosen or true, otherwise or true))
        return self._all(condition.sound, chosen)

    def _emit(self, index: int) -> _Value:
        name, type, sources, literal = node = self._hooks.nodes[index]
        operands = [self._values[source] for source in sources]
        texts = [operand.text for operand in operands]
        if name in ARGUMENTS:
            return _Value(name)
        if name == "constant":
            return _Value(self._let(self.constant(node)))
        if name == "number":
            number = self.parameter(f"number{literal}")
            return _Value(self._apply("ne", number, self._literal(0, "int32")) if type == "bool" else number)
        if name == "load":
            return self._load(node)
        if name == "where":
            condition, chosen, otherwise = operands
            sound = self._chosen(condition, chosen.sound, otherwise.sound)
            sound_or_nan = self._chosen(condition, chosen.sound_or_nan, otherwise.sound_or_nan)
            return _Value(self._let(self.where(*texts)), sound, sound_or_nan)

        sound = self._all(*(operand.sound for operand in operands))
        if name == "cast" and type == "bool":
            return _Value(self._apply("ne", *texts, self._literal(0, self._hooks.nodes[sources[0]].type)), sound, sound)
        if name == "cast":
            return _Value(self._let(self.cast(texts[0], type)), sound, sound)
        result = self._apply(name, *texts, exact=type == "float32" and index in self._exact)
        if type == "float32" and OPERATIONS[name].keeps_nan:
            return _Value(result, sound, self._all(*(operand.sound_or_nan for operand in operands)))
        if name in ("floor_divide", "trunc_divide"):
            sound = self._all(sound, self._apply("ne", texts[1], self._literal(0, type)))
        if type == "bool" and name in ("and", "or") and sound:
            for operand in operands:  # a sound operand may decide alone
                decides = operand.text if name == "or" else self._apply("not", operand.text)
                sound = self._apply("or", sound, self._all(operand.sound, decides) or decides)
        return _Value(result, sound, sound)

    def _load(self, node: Node) -> _Value:
        tensor = int(node.literal or 0)
        address, is_inside = self.parameter(f"captured{tensor}"), None
        # What the key does not decide comes first, so that it is worked out once for a row.
        steps = zip(node.operands, captures.axes(self._hooks)[tensor], strict=True)
        for source, axis in sorted(steps, key=lambda step: step[0] in self._per_key):
            (place, sound, _), size = self._values[source], self.parameter(axis.size.name)
            if axis.size.kind == "i64" and self._hooks.nodes[source].type == "int32":
                place = self._let(self.cast(place, "int64"))
            if source not in self._never_negative:
                place = self._let(self.helper("wrapped", place, size))
            is_inside = self._all(is_inside, sound, self._let(self.helper("is_inside", place, size)))
            address = self._let(self.helper("advanced", address, place, self.parameter(axis.stride.name)))
        loaded = self.load(address, self._hooks.tensors[tensor][0], is_inside or self._literal(True, "bool"))
        return _Value(self._let(loaded), is_inside, None if node.type == "float32" else is_inside)
