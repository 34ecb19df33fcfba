"""A hook's graph as straight-line statements, in the language that a subclass spells.

Beside each value goes a flag that says whether it is sound: that it depends on no read outside a tensor, and on no
integer division by zero. A float that is read outside is NaN, and as long as arithmetic carries that to the result, no
flag is needed. Compilers drop the flags that nothing uses.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from jitattn.hooks.codegen import captures
from jitattn.hooks.ir import analysis
from jitattn.hooks.ir.graph import Hooks, Node, constant
from jitattn.hooks.ir.operations import ARGUMENTS, OPERATIONS, Type

Flag: TypeAlias = str | None  # a variable, or None for one that is always true


class Emitted(NamedTuple):
    text: str
    sound: Flag = None
    sound_or_nan: Flag = None


class Step(NamedTuple):
    """Along one axis of a tensor."""

    place: str
    size: str
    stride: str


class Function(NamedTuple):
    statements: list[str]
    result: str


class Emitter(ABC):
    """Each instance writes one function."""

    language: int  # its place among an operation's forms: CUDA's come first
    statement: Callable[[str, str], str]  # of a variable and an expression
    parameter: Callable[[str], str]
    where: Callable[[str, str, str], str]  # of a condition, and the values for true and for false
    helper_prefix: str

    @abstractmethod
    def constant(self, node: Node) -> str: ...

    @abstractmethod
    def cast(self, value: str, type: Type) -> str:
        """To a type other than bool."""

    @abstractmethod
    def load(self, index: int, steps: list[Step], is_inside: Flag) -> str:
        """The value of that node. It never faults. Unless `is_inside`, a float is NaN."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks, self._exact, self._never_negative = hooks, analysis.exact(hooks), analysis.never_negative(hooks)
        self._per_key = analysis.per_key(hooks)
        self._variables: dict[str, str] = {}
        self._values: dict[int, Emitted] = {}

    def hook(self, result: int) -> Function:
        """The function that gives the new score: that of `result`, or if it is a mask, the old one or -inf."""
        self._emit_all(analysis.needed_for(self._hooks, [result]))
        score, _, sound = self._values[result]
        if self._hooks.nodes[result].type == "bool":
            score = self._let(self.where(score, "score", self._literal(float("-inf"), "float32")))
        return self._function(self._or_nan(score, sound))

    def helper(self, name: str, *arguments: str) -> str:
        """A call of a function of the language's templates. All have `wrapped` and `is_inside`."""
        return f"{self.helper_prefix}{name}({', '.join(arguments)})"

    def _function(self, result: str) -> Function:
        return Function([self.statement(variable, text) for text, variable in self._variables.items()], result)

    def _emit_all(self, nodes: set[int]) -> None:
        for index in sorted(nodes):
            self._values[index] = self._emit(index)

    def _or_nan(self, value: str, sound: Flag) -> str:
        return self._let(self.where(sound, value, self._literal(float("nan"), "float32"))) if sound else value

    def _let(self, expression: str) -> str:
        return self._variables.setdefault(expression, f"x{len(self._variables)}")

    def _literal(self, value: float, type: Type) -> str:
        return self._let(self.constant(constant(value, type)))

    def _apply(self, name: str, *operands: str, exact: bool = False) -> str:
        operation = OPERATIONS[name]
        forms = operation.exact if exact and operation.exact else (operation.cuda, operation.triton)
        return self._let(forms[self.language].format(*operands))

    def _all(self, *flags: Flag) -> Flag:
        result = None
        for flag in dict.fromkeys(filter(None, flags)):
            result = self._apply("and", result, flag) if result else flag
        return result

    def _chosen(self, condition: Emitted, chosen: Flag, otherwise: Flag) -> Flag:
        if chosen != otherwise:
            true = self._literal(True, "bool")
            chosen = self._let(self.where(condition.text, chosen or true, otherwise or true))
        return self._all(condition.sound, chosen)

    def _emit(self, index: int) -> Emitted:
        name, type, sources, literal = node = self._hooks.nodes[index]
        operands = [self._values[source] for source in sources]
        texts = [operand.text for operand in operands]
        if name in ARGUMENTS:
            return Emitted(name)
        if name == "constant":
            return Emitted(self._let(self.constant(node)))
        if name == "number":
            number = self.parameter(f"number{literal}")
            return Emitted(self._apply("ne", number, self._literal(0, "int32")) if type == "bool" else number)
        if name == "load":
            return self._load(index)
        if name == "where":
            condition, chosen, otherwise = operands
            sound = self._chosen(condition, chosen.sound, otherwise.sound)
            sound_or_nan = self._chosen(condition, chosen.sound_or_nan, otherwise.sound_or_nan)
            return Emitted(self._let(self.where(*texts)), sound, sound_or_nan)

        sound = self._all(*(operand.sound for operand in operands))
        if name == "cast" and type == "bool":
            return Emitted(
                self._apply("ne", *texts, self._literal(0, self._hooks.nodes[sources[0]].type)), sound, sound
            )
        if name == "cast":
            return Emitted(self._let(self.cast(texts[0], type)), sound, sound)
        result = self._apply(name, *texts, exact=type == "float32" and index in self._exact)
        if type == "float32" and OPERATIONS[name].keeps_nan:
            return Emitted(result, sound, self._all(*(operand.sound_or_nan for operand in operands)))
        if name in ("floor_divide", "trunc_divide"):
            sound = self._all(sound, self._apply("ne", texts[1], self._literal(0, type)))
        if type == "bool" and name in ("and", "or") and sound:
            for operand in operands:  # a sound operand may decide alone
                decides = operand.text if name == "or" else self._apply("not", operand.text)
                sound = self._apply("or", sound, self._all(operand.sound, decides) or decides)
        return Emitted(result, sound, sound)

    def _tensor(self, load: int) -> tuple[str, str]:
        """Its address and its dtype."""
        tensor = int(self._hooks.nodes[load].literal or 0)
        return self.parameter(f"captured{tensor}"), self._hooks.tensors[tensor][0]

    def _axes(self, load: Node) -> list[tuple[int, captures.Axis]]:
        """With the node of each one's index. Those that the key decides come last, so a row shares the rest."""
        axes = zip(load.operands, captures.axes(self._hooks)[int(load.literal or 0)], strict=True)
        return sorted(axes, key=lambda pair: pair[0] in self._per_key)

    def _step(self, source: int, axis: captures.Axis) -> Step:
        place, size = self._values[source].text, self.parameter(axis.size.name)
        if axis.size.kind == "i64" and self._hooks.nodes[source].type == "int32":
            place = self._let(self.cast(place, "int64"))
        if source not in self._never_negative:
            place = self._let(self.helper("wrapped", place, size))
        return Step(place, size, self.parameter(axis.stride.name))

    def _is_inside(self, step: Step) -> str:
        return self._let(self.helper("is_inside", step.place, step.size))

    def _load(self, index: int) -> Emitted:
        node = self._hooks.nodes[index]
        steps = [self._step(source, axis) for source, axis in self._axes(node)]
        sound = self._all(*(self._values[source].sound for source in node.operands), *map(self._is_inside, steps))
        loaded = self._let(self.load(index, steps, sound))
        return Emitted(loaded, sound, None if node.type == "float32" else sound)
