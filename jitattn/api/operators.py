"""What torch.compile sees of a call: one opaque operator, inside which the plan is looked up as usual."""

from typing import Any

import torch
from torch import Tensor

from jitattn.api import written_views
from jitattn.api.call import Extension, Options, Tensors
from jitattn.api.describe import lse_shape
from jitattn.api.dispatch import dispatch, needs_gradients

_TENSORS, _OPTIONS = len(Tensors._fields), len(Options._fields)
_OPTION_TYPES = {"softmax_scale": "float?", "softcap": "float?"} | dict.fromkeys(
    ("causal", "wants_lse", "only_qv", "rotary_interleaved"), "bool"
)

# A compiler may copy whatever an operator writes, so only a call that appends declares that it writes the cache.
_WRITTEN = ("lse", "out", "k", "v")
_OPERATORS = {"run": _WRITTEN[:2], "append_and_run": _WRITTEN}

# Operators last only as long as their library.
_library: Any = torch.library.Library("jitattn", "DEF")  # type: ignore[no-untyped-call]


def _define(name: str, written: tuple[str, ...], *more: str) -> None:
    tensors = [f"Tensor({field}!)? {field}" if field in written else f"Tensor? {field}" for field in Tensors._fields]
    options = [f"{_OPTION_TYPES.get(field, 'SymInt?')} {field}" for field in Options._fields]
    _library.define(f"{name}({', '.join([*tensors, *options, *more])}) -> ()")


def _run(*arguments: Any) -> None:
    tensors, cuts = Tensors(*arguments[:_TENSORS]), zip(_WRITTEN, arguments[_TENSORS + _OPTIONS :], strict=False)
    views: dict[str, Any] = {field: written_views.recut(getattr(tensors, field), cut) for field, cut in cuts if cut}
    dispatch(tensors._replace(**views) if views else tensors, arguments[_TENSORS : _TENSORS + _OPTIONS])


def _lower(*arguments: Any) -> None:
    """As an operator that is decomposed, it sees the bases and symbols that Dynamo hides from traced code."""
    tensors = Tensors(*arguments[:_TENSORS])
    name = "run" if tensors.k_new is None else "append_and_run"
    bases: dict[str, Any] = {}
    cuts: dict[str, list[int]] = {}
    for field in _OPERATORS[name]:
        cuts[field] = []
        if (tensor := getattr(tensors, field)) is not None:
            bases[field], cuts[field] = written_views.uncut(tensor)
    originals = written_views.to_copy(arguments[-1], [base for field, base in bases.items() if field != "lse"])
    copies = {id(base): torch.ops.jitattn.private_copy.default(base) for base in originals}
    written = tensors._replace(**{field: copies.get(id(base), base) for field, base in bases.items()})
    getattr(torch.ops.jitattn, name).default(*written, *arguments[_TENSORS:-1], *cuts.values())
    for base in originals:
        base.copy_(copies[id(base)])


for _name, _written in _OPERATORS.items():
    _define(_name, _written, *(f"SymInt[] {field}_cut" for field in _written))
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    _library.impl(_name, lambda *_: None, "Meta")
_define("attend", _WRITTEN, "SymInt digest")
_library.impl("attend", _lower, "CompositeImplicitAutograd")
_library.define("private_copy(Tensor tensor) -> Tensor")  # an operator, or the compiler would drop the copy
_library.impl("private_copy", written_views.private_copy, "CompositeExplicitAutograd")
_library.define("guard_shared_inputs(Tensor?[] written) -> Tensor")
_library.impl("guard_shared_inputs", written_views.guard_shared_inputs, "CompositeImplicitAutograd")


def trace(
    given: tuple[Any, ...], scalars: tuple[Any, ...], extension: Extension | None = None
) -> tuple[Tensor, Tensor | None]:
    """As `dispatch`, in a form that torch.compile can follow. Arguments are checked when the graph runs."""
    if extension is not None:
        reason = "an operator cannot take score_mod, mask_mod, block_mask or softmax"
        return torch.compiler.disable(dispatch, reason=reason)(given, scalars, extension)  # type: ignore[no-any-return, no-untyped-call]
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
    operators, written = torch.ops.jitattn, [out] if tensors.k_new is None else [out, tensors.k, tensors.v]
    digest = operators.guard_shared_inputs.default(written).shape[-1]
    operators.attend.default(*tensors._replace(out=out, lse=lse), *options, digest)
    return out, lse
