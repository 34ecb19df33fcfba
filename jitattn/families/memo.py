"""Lets a family work out once for a layer what no size changes."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from jitattn.core.problem import Problem

_Function = TypeVar("_Function", bound=Callable[..., Any])


def for_any_sizes(function: _Function) -> _Function:
    """Keeps the result for a problem and further positional arguments. Callers share it, and must not change it.

    The function may read the variant, the device, the numbers of heads, the options but for `MOVING`, and which tensors
    there are, with their dtypes, strides and `byte_strides`. It must not read `batch`, a shape or the layout of `lse`.
    """

    @functools.wraps(function)
    def remembered(problem: Problem, *rest: Any) -> Any:
        if (memo := problem.memo) is None:
            return function(problem, *rest)
        if (result := memo.get(key := (function, rest))) is None:
            result = memo[key] = function(problem, *rest)
        return result

    return cast("_Function", remembered)
