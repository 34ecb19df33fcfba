"""What torch.compile sees of a call: one opaque operator, inside which the call is looked up as usual."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from jitattn.core.options import GRADIENTS, OPTIONS, SPARSE
from jitattn.core.problem import Call
from jitattn.dispatch import written_views
from jitattn.dispatch.describe import lse_shape, needs_gradients
from jitattn.dispatch.lookup import dispatch
from jitattn.dispatch.sparse import dispatch_sparse

# The operators' arguments, and their defaults.
_DEFAULTS = {
    name: option.default for name, option in OPTIONS.items() if option.kind.schema and option not in SPARSE + GRADIENTS
}
_NAMES = tuple(_DEFAULTS)
_SHARED = ("entry", "q", "k", "out", "softmax_scale", "sinks", "num_splits", "return_softmax_lse")
_SPARSE_NAMES = (*_SHARED, *(option.name for option in SPARSE))

# A compiler may copy whatever an operator writes, so only a call that appends declares that it writes the cache.
_WRITTEN = ("lse", "out", "k", "v")
_OPERATORS = {"run": _WRITTEN[:2], "append_and_run": _WRITTEN}

# Operators last only as long as their library.
_library: Any = torch.library.Library("jitattn", "DEF")  # type: ignore[no-untyped-call]


def _define(name: str, names: Iterable[str], written: tuple[str, ...], *more: str, returns: str = "()") -> None:
    arguments = [
        f"Tensor({each}!)? {each}" if each in written else f"{OPTIONS[each].kind.schema} {each}" for each in names
    ]
    _library.define(f"{name}({', '.join([*arguments, *more])}) -> {returns}")


def _run(*arguments: Any) -> None:
    call = {name: value for name, value in zip(_NAMES, arguments, strict=False) if value is not None}
    for name, cut in zip(_WRITTEN, arguments[len(_NAMES) :], strict=False):
        if cut:
            call[name] = written_views.recut(call[name], cut)
    dispatch(call)


def _run_sparse(*arguments: Any) -> tuple[Tensor, Tensor]:
    """Gives the LSE and the largest logits. One that the call does not ask for is empty."""
    call = dict(zip(_SPARSE_NAMES, arguments, strict=False))
    if cut := arguments[-1]:
        call["out"] = written_views.recut(call["out"], cut)
    dispatch_sparse(call, "sparse operator")
    lse = call["lse"] if call["return_softmax_lse"] else _statistic(call["q"], False)
    return lse, call["max_logits"] if call["return_max_logits"] else _statistic(call["q"], False)


def _statistic(q: Tensor, is_wanted: bool) -> Tensor:
    return q.new_empty(q.shape[:-1] if is_wanted else (0,), dtype=torch.float32)


def _sparse_statistics(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = dict(zip(_SPARSE_NAMES, arguments, strict=False))
    return _statistic(call["q"], call["return_softmax_lse"]), _statistic(call["q"], call["return_max_logits"])


def _lower(*arguments: Any) -> None:
    """As an operator that is decomposed, it sees the bases and symbols that Dynamo hides from traced code."""
    call = dict(zip(_NAMES, arguments, strict=False))
    operator = "run" if call["k_new"] is None else "append_and_run"
    _call_on_bases(operator, call, _OPERATORS[operator], arguments[-1])


def _lower_sparse(*arguments: Any) -> Any:
    return _call_on_bases("run_sparse", dict(zip(_SPARSE_NAMES, arguments, strict=False)), ("out",), arguments[-1])


def _call_on_bases(operator: str, call: Call, written: tuple[str, ...], digest: int) -> Any:
    bases: dict[str, Any] = {}
    cuts: dict[str, list[int]] = {}
    for name in written:
        cuts[name] = []
        if call[name] is not None:
            bases[name], cuts[name] = written_views.uncut(call[name], shares_inputs=digest != 0)
    originals = written_views.to_copy(digest, [base for name, base in bases.items() if name != "lse"])
    copies = {id(base): torch.ops.jitattn.private_copy.default(base) for base in originals}
    call |= {name: copies.get(id(base), base) for name, base in bases.items()}
    results = getattr(torch.ops.jitattn, operator).default(*call.values(), *cuts.values())
    for base in originals:
        base.copy_(copies[id(base)])
    return results


for _name, _written in _OPERATORS.items():
    _define(_name, _NAMES, _written, *(f"SymInt[] {field}_cut" for field in _written))
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    _library.impl(_name, lambda *_: None, "Meta")
_define("attend", _NAMES, _WRITTEN, "SymInt digest")
_library.impl("attend", _lower, "CompositeImplicitAutograd")
_define("run_sparse", _SPARSE_NAMES, ("out",), "SymInt[] out_cut", returns="(Tensor, Tensor)")
_library.impl("run_sparse", _run_sparse, "CompositeExplicitAutograd")
_library.impl("run_sparse", _sparse_statistics, "Meta")
_define("attend_sparse", _SPARSE_NAMES, ("out",), "SymInt digest", returns="(Tensor, Tensor)")
_library.impl("attend_sparse", _lower_sparse, "CompositeImplicitAutograd")
_library.define("private_copy(Tensor tensor) -> Tensor")  # an operator, or the compiler would drop the copy
_library.impl("private_copy", written_views.private_copy, "CompositeExplicitAutograd")
_library.define("guard_shared_inputs(Tensor?[] written) -> Tensor")
_library.impl("guard_shared_inputs", written_views.guard_shared_inputs, "CompositeImplicitAutograd")


def _follows_autograd(call: Call) -> bool:
    """The graph then breaks, and the torch backend serves. An export cannot break, and keeps the operator."""
    tensors = [name for name, value in call.items() if isinstance(value, Tensor)]
    return bool(needs_gradients(call, tensors)) and not torch.compiler.is_exporting()


def trace(call: Call) -> tuple[Tensor, Tensor | None]:
    """As `dispatch`, in a form that torch.compile can follow. Arguments are checked when the graph runs."""
    # Dynamo must meet v before k. If the first view of a buffer starts it, the buffer's size becomes a symbol, and
    # torch then fails to merge the two.
    head_dim_v = call["v"].shape[-1]
    if "hooks" in call or _follows_autograd(call):
        reason = "jitattn's operators take no score_mod, mask_mod or block_mask, and have no gradients"
        return torch.compiler.disable(dispatch, reason=reason)(call)  # type: ignore[no-any-return, no-untyped-call]
    call = {**_DEFAULTS, **call}
    q = call["qv"] if call["q"] is None else call["q"]
    shape = (*q.shape[:-1], head_dim_v)
    if call["out"] is None:
        call["out"] = q.new_empty(shape, dtype=torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype)
    if call["return_softmax_lse"]:
        call["lse"] = q.new_empty(lse_shape(shape), dtype=torch.float32)
    written = [call["out"]] if call["k_new"] is None else [call["out"], call["k"], call["v"]]
    digest = torch.ops.jitattn.guard_shared_inputs.default(written).shape[-1]
    torch.ops.jitattn.attend.default(*call.values(), digest)
    return call["out"], call["lse"]


def trace_sparse(call: Call) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Likewise for `sparse_attention`. Gives out, lse and the largest logits."""
    if _follows_autograd(call):
        reason = "jitattn's operators have no gradients"
        return torch.compiler.disable(dispatch_sparse, reason=reason)(call)  # type: ignore[no-any-return, no-untyped-call]
    if call["out"] is None:
        call["out"] = call["q"].new_empty(*call["q"].shape[:-1], call["head_dim_v"])
    digest = torch.ops.jitattn.guard_shared_inputs.default([call["out"]]).shape[-1]
    lse, max_logits = torch.ops.jitattn.attend_sparse.default(*[call[name] for name in _SPARSE_NAMES], digest)
    return call["out"], lse, max_logits
