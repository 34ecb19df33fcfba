"""Runs a recipe's rendered source on CPU tensors, in Triton's interpreter."""

import contextlib
import functools
import linecache
import threading
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.interpreter import InterpretedFunction, InterpreterOptions, TensorHandle, interpreter_builder

from jitattn.compiler import render
from jitattn.compiler.recipe import Parameter, Recipe
from jitattn.runtime.launch import Launch

_SCALAR_TYPES = {"i32": ("int32", tl.int32), "i64": ("int64", tl.int64), "f32": ("float32", tl.float32)}

# The interpreter works by patching `triton.language`, for the whole process.
_lock = threading.Lock()


@functools.cache
def _entry(recipe: Recipe) -> Any:
    source = render(recipe)
    filename = f"<{recipe.name} {source.key}>"
    linecache.cache[filename] = (len(source.text), None, source.text.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": recipe.name}
    with _lock, triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        exec(compile(source.text, filename, "exec"), namespace)
    # Calling a function of the kernel would patch the language once more, which takes longer than the call.
    entry = namespace[recipe.entry]
    namespace.update(
        {name: value.rewrite() for name, value in list(namespace.items()) if isinstance(value, InterpretedFunction)}
    )
    return entry


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    """`tl.max` and `tl.sum` are kernels themselves, interpreted only if TRITON_INTERPRET was set at Triton's import."""
    reductions: dict[str, Any] = {
        "max": lambda x, axis=None: tl.reduce(x, axis, tl.standard._elementwise_max),
        "sum": lambda x, axis=None: tl.reduce(x, axis, tl.standard._sum_combine),
    }
    options = InterpreterOptions(sanitize_overflow=False)  # a third of the time, for checks that are then dropped
    with (
        _lock,
        mock.patch.multiple(tl, **reductions),
        mock.patch.object(interpreter_builder, "options", options),
        np.errstate(all="ignore"),
    ):
        yield


def _argument(parameter: Parameter, value: Any) -> Any:
    """With the parameter's own type, as on a GPU. The interpreter would make any small integer a 32-bit one."""
    if parameter.kind == "pointer":
        storage, dtype = "uint64", tl.str_to_ty(f"*{parameter.element}", None)
        value = value.data_ptr() if isinstance(value, Tensor) else 0
    else:
        storage, dtype = _SCALAR_TYPES[parameter.kind]
    if parameter.multiple_of_16 and value % 16:
        raise AssertionError(f"{parameter.name} is {value}, but a GPU would need a multiple of 16")
    return tl.tensor(TensorHandle(np.array([value], storage), dtype), dtype)


def run(launch: Launch, tensors: Mapping[str, Tensor]) -> None:
    entry, named = _entry(launch.recipe), {**launch.values, **tensors}
    arguments = [_argument(parameter, named.get(parameter.name)) for parameter in launch.recipe.parameters]
    with _interpreting():
        entry[launch.grid](*arguments)
