"""What torch.compile sees of a call: one opaque operator, inside which the plan is looked up as usual."""

from typing import Any

import torch
from torch import Tensor

from jitattn.api.call import Options, Tensors
from jitattn.api.describe import lse_shape
from jitattn.api.dispatch import dispatch, needs_gradients

_TENSORS = len(Tensors._fields)
_OPTION_TYPES = {"softmax_scale": "float?", "softcap": "float?"} | dict.fromkeys(
    ("causal", "wants_lse", "only_qv", "rotary_interleaved"), "bool"
)

# Operators last only as long as their library.
_library: Any = torch.library.Library("jitattn", "DEF")  # type: ignore[no-untyped-call]


def _run(*arguments: Any) -> None:
    dispatch(arguments[:_TENSORS], arguments[_TENSORS:])


def _define(name: str, written: tuple[str, ...]) -> None:
    tensors = [f"Tensor({field}!)? {field}" if field in written else f"Tensor? {field}" for field in Tensors._fields]
    options = [f"{_OPTION_TYPES.get(field, 'SymInt?')} {field}" for field in Options._fields]
    _library.define(f"{name}({', '.join(tensors + options)}) -> ()")
    _library.impl(name, _run, "CompositeExplicitAutograd")
    _library.impl(name, lambda *_: None, "Meta")


# A compiler may copy whatever an operator writes, so only a call that appends declares that it writes the cache.
_define("attend", written=("out", "lse"))
_define("append_and_attend", written=("k", "v", "out", "lse"))


def _with_known_offset(tensor: Tensor) -> Tensor:
    """When an operator writes a view whose offset is an expression of dynamic sizes, Inductor (as of torch 2.13) passes
    it the view at offset 0: `cache[:, 1]` becomes `cache[:, 0]`. So the graph is specialised to the offset's value.
    """
    offset = tensor.storage_offset()
    if isinstance(offset, int) or offset.node.expr.is_Atom:
        return tensor
    return tensor.as_strided(tensor.shape, tensor.stride(), int(offset))


# As an operator that is decomposed, it sees the symbols that Dynamo hides from traced code.
_library.define("with_known_offset(Tensor(a) tensor) -> Tensor(a)")
_library.impl("with_known_offset", _with_known_offset, "CompositeImplicitAutograd")


def trace(given: tuple[Any, ...], scalars: tuple[Any, ...]) -> tuple[Tensor, Tensor | None]:
    """As `dispatch`, in a form that torch.compile can follow. Arguments are checked when the graph runs."""
    if needs_gradients(given):
        # The operators have no derivative, so the graph breaks here and autograd follows the torch backend.
        return torch.compiler.disable(dispatch, reason="jitattn's operators have no gradients")(given, scalars)  # type: ignore[no-any-return, no-untyped-call]
    tensors, options = Tensors(*given), Options(*scalars)
    q = tensors.qv if tensors.q is None else tensors.q
    shape = (*q.shape[:-1], tensors.v.shape[-1])
    out, lse = tensors.out, None
    if out is None:
        out = q.new_empty(shape, dtype=torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype)
    if options.wants_lse:
        lse = q.new_empty(lse_shape(shape), dtype=torch.float32)
    operators = torch.ops.jitattn
    known = operators.with_known_offset.default
    tensors = tensors._replace(out=known(out), lse=lse)
    if tensors.k_new is None:
        operators.attend.default(*tensors, *options)
    else:
        operators.append_and_attend.default(*tensors._replace(k=known(tensors.k), v=known(tensors.v)), *options)
    return out, lse
