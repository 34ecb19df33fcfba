"""A graph of hooks as CUDA functions. Each of `score_mod` and `mask_mod` comes as three:

- `score_mod(p, b, h, q_idx, first_key)` gives a function of `(score, offset)`, which gives the new score for the key
  `first_key + offset`, and is safe for any indices;
- `score_mod_is_inside(p, b, h, q_idx, first_key, last_key)` says whether that run of keys may use the third;
- `score_mod_inside(p, b, h, q_idx, first_key)` gives what the first does, in fewer instructions.
"""

import functools
import re

from jitattn.compiler.recipe import Parameter
from jitattn.hooks.codegen import captures
from jitattn.hooks.codegen.cuda_runs import CheckEmitter, UncheckedEmitter
from jitattn.hooks.codegen.cuda_statements import CudaEmitter
from jitattn.hooks.codegen.emitter import Function
from jitattn.hooks.ir.graph import Hooks

_RUN = "const Params& p, int b, int h, int q_idx, int first_key"
_NAMES = re.compile(r"\b(?:x\d+|score|offset)\b")


def parameters(hooks: Hooks) -> tuple[Parameter, ...]:
    return captures.parameters(hooks, "const char")


def _body(function: Function, indent: str) -> str:
    return "".join(f"{indent}{line}\n" for line in (*function.statements, f"return {function.result};"))


def _in_two_steps(function: Function) -> Function:
    """What a run's keys share comes first. NVRTC would find that itself, but takes seconds to merge all the copies."""
    varying, shared, each = {"score", "offset"}, [], []
    for statement in function.statements:
        variable, *used = _NAMES.findall(statement)
        if varying.isdisjoint(used):
            shared.append(statement)
        else:
            varying.add(variable)
            each.append(statement)
    body = _body(Function(each, function.result), "    ")
    return Function(shared, f"[=, &p](float score, int offset) __attribute__((always_inline)) -> float {{\n{body}  }}")


@functools.cache
def source(hooks: Hooks) -> str:
    text = '#include "common/hooks/loads.cuh"\n#include "common/hooks/spans.cuh"\n'
    for name, result in hooks.results.items():
        checker = CheckEmitter(hooks, result)
        check, unchecked = Function([], "false"), Function([], f"{name}(p, b, h, q_idx, first_key)")
        if checker.saves_work:
            check, unchecked = checker.check(), _in_two_steps(UncheckedEmitter(hooks, result).hook(result))
        for signature, function in (
            (f"auto {name}({_RUN})", _in_two_steps(CudaEmitter(hooks).hook(result))),
            (f"bool {name}_is_inside({_RUN}, int last_key)", check),
            (f"auto {name}_inside({_RUN})", unchecked),
        ):
            text += f"\nDEVICE {signature} {{\n{_body(function, '  ')}}}\n"
    return text
