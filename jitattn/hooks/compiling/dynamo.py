"""What traced code can learn only from Dynamo's own state. Each function also works when it is not traced."""

import builtins
import dis
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch._dynamo.comptime import comptime
from torch._dynamo.variables import ConstantVariable, NestedUserFunctionVariable


class Contents(NamedTuple):
    """All that a function's result may depend on, beside its arguments."""

    code: CodeType
    cells: tuple[Any, ...]
    names: tuple[str, ...]  # of the globals that it reads
    values: tuple[Any, ...]  # of those
    defaults: tuple[Any, ...] | None
    keyword_defaults: dict[str, Any] | None


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def globals_read(code: CodeType, namespace: dict[str, Any]) -> tuple[str, ...]:
    steps = (step for each in codes_in(code) for step in dis.get_instructions(each))
    return tuple(sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & namespace.keys()))


def _variable(context: Any, name: str) -> Any:
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()


def _answer(context: Any, *values: Any) -> None:
    """Fills the traced function's list `answers`."""
    _variable(context, "answers").items.extend(values)


def _reading(code: CodeType, names: tuple[str, ...]) -> CodeType:
    """Has the cells of `code`, and gives their values and those of the globals."""
    cells, others = ("".join(f"{name}, " for name in each) for each in (code.co_freevars, names))
    source = builtins.compile(f"lambda {cells}: lambda: (({cells}), ({others}))", code.co_filename, "eval")
    return [*codes_in(source)][-1]


def _code_and_globals(function: Any) -> tuple[CodeType, dict[str, Any]]:
    if isinstance(function, NestedUserFunctionVariable):
        return function.get_code(), function.f_globals
    return function.as_python_constant().__code__, function.as_python_constant().__globals__


def _tell_home(context: Any) -> None:
    code, namespace = _code_and_globals(_variable(context, "function"))
    _answer(context, *map(ConstantVariable.create, (str(namespace.get("__name__")), code.co_qualname)))


def home_of(function: FunctionType) -> tuple[str, str]:
    """The module that holds its code, and its qualified name there."""
    answers: list[str] = []
    comptime(_tell_home)
    if answers:
        return answers[0], answers[1]
    return str(function.__globals__.get("__name__")), function.__code__.co_qualname


def _tell_contents(context: Any) -> None:
    """A function that traced code has made has no `__closure__` or `__globals__`. But it can be given other code."""
    code, namespace = _code_and_globals(function := _variable(context, "function"))
    names, none = globals_read(code, namespace), ConstantVariable.create(None)
    _answer(context, ConstantVariable.create(code), ConstantVariable.create(names))
    if isinstance(function, NestedUserFunctionVariable):
        read = function.clone(code=ConstantVariable.create(_reading(code, names)), defaults=None, kwdefaults=None)
        _answer(context, read, *(none if each is None else each for each in (function.defaults, function.kwdefaults)))


def contents_of(function: FunctionType) -> Contents:
    answers: list[Any] = []
    comptime(_tell_contents)
    code, names, *made = answers or (function.__code__, globals_read(function.__code__, function.__globals__))
    if made:
        cells, values = made[0]()
        return Contents(code, cells, names, values, made[1], made[2])
    cells = tuple([function.__closure__[index].cell_contents for index in range(len(code.co_freevars))])  # type: ignore[index]
    values = tuple([function.__globals__[name] for name in names])
    return Contents(code, cells, names, values, function.__defaults__, function.__kwdefaults__)


def _tell_whether_whole(context: Any) -> None:
    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.root_tx
    _answer(context, ConstantVariable.create(bool(translator.one_graph or translator.error_on_graph_break)))


def forbids_breaks() -> bool:
    """As under `fullgraph=True`."""
    answers: list[bool] = []
    comptime(_tell_whether_whole)
    return any(answers)
