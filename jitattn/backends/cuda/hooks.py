"""A graph of hooks as CUDA functions. Each of `score_mod` and `mask_mod` comes as three:

- `score_mod(p, score, b, h, q_idx, first_key, offset = 0)` gives the new score for the key `first_key + offset`, and
  is safe for any indices;
- `score_mod_is_inside(p, b, h, q_idx, first_key, last_key)` says whether that run of keys may use the third;
- `score_mod_inside(p, score, b, h, q_idx, first_key, offset)` gives what the first does, in fewer instructions.
"""

import functools

from jitattn.backends import captures
from jitattn.backends.cuda.hook_runs import CheckEmitter, UncheckedEmitter
from jitattn.backends.cuda.hook_statements import CudaEmitter
from jitattn.backends.emitting import Function
from jitattn.compiler.recipe import Parameter
from jitattn.hooks.graph import Hooks

_RUN = "int b, int h, int q_idx, int first_key"


def parameters(hooks: Hooks) -> tuple[Parameter, ...]:
    return captures.parameters(hooks, "const char")


def _definition(signature: str, function: Function) -> str:
    body = "".join(f"  {statement}\n" for statement in function.statements)
    return f"\nDEVICE {signature} {{\n{body}  return {function.result};\n}}\n"


@functools.cache
def source(hooks: Hooks) -> str:
    text = '#include "hooks/loads.cuh"\n#include "hooks/spans.cuh"\n'
    for name, result in hooks.results.items():
        checker = CheckEmitter(hooks, result)
        check, unchecked = Function([], "false"), Function([], f"{name}(p, score, b, h, q_idx, first_key, offset)")
        if checker.saves_work:
            check, unchecked = checker.check(), UncheckedEmitter(hooks, result).hook(result)
        checked = CudaEmitter(hooks).hook(result)
        text += _definition(f"float {name}(const Params& p, float score, {_RUN}, int offset = 0)", checked)
        text += _definition(f"bool {name}_is_inside(const Params& p, {_RUN}, int last_key)", check)
        text += _definition(f"float {name}_inside(const Params& p, float score, {_RUN}, int offset)", unchecked)
    return text
