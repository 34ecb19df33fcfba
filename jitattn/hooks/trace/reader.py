"""A straight-line program that reads again all that a hook read while it was traced."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any


class Untraceable(BaseException):
    """Its text follows the hook's name. Not an Exception, so that it passes the hook's own handlers."""


def _raises(step: Callable[[], object], expected: type) -> bool:
    try:
        step()
    except Exception as error:
        return type(error) is expected
    return False


class Reader:
    """Each step is evaluated as it is recorded, so the trace and the program cannot disagree about its meaning.

    The text holds only variables, attribute names and operators. Every other value is referred to by a variable.
    """

    def __init__(self, arguments: Sequence[object]) -> None:
        self.parameters = [f"hook{index}" for index in range(len(arguments))]
        self._values: dict[str, Any] = dict(zip(self.parameters, arguments, strict=True))
        self._constants: dict[int, tuple[str, object]] = {}
        self._variables = {name: name for name in self.parameters}
        self._lines: dict[str, None] = {}  # in order, and each once
        self._count = itertools.count()

    def constant(self, value: object) -> str:
        """The program keeps `value` alive, so it is never a tensor, nor an object that may hold one."""
        name, _ = self._constants.setdefault(id(value), (f"c{len(self._constants)}", value))
        self._values[name] = value
        return name

    def read(self, expression: str) -> tuple[str, Any]:
        """The variable that holds the expression's value, and that value."""
        if (name := self._variables.get(expression)) is None:
            try:
                value = eval(expression, self._values)
            except Exception as error:  # the hook may catch it, and then its path depends on it
                self.require(f"{self.constant(_raises)}(lambda: {expression}, {self.constant(type(error))})")
                raise
            name = self._variables[expression] = f"v{next(self._count)}"
            self._values[name] = value
            self._lines[f"{name} = {expression}"] = None
        return name, self._values[name]

    def require(self, condition: str) -> None:
        self._lines[f"if not ({condition}): return None"] = None

    def compiled(self, *results: Sequence[str]) -> Callable[..., Any]:
        """The program takes the hooks, and returns a tuple for each of `results`, or None if a requirement fails."""
        returned = "".join(f"({''.join(f'{item}, ' for item in result)}), " for result in results)
        lines = [f"def read({', '.join(self.parameters)}):", *self._lines, f"return {returned}"]
        namespace: dict[str, Any] = dict(self._constants.values())
        exec(compile("\n    ".join(lines), "<what the hooks capture>", "exec"), namespace)
        return namespace["read"]  # type: ignore[no-any-return]
