"""What torch.compile sees of a call: one opaque operator, inside which the call is looked up as usual."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from jitattn.core.options import GRADIENTS, LEAVES, OPTIONS, SPARSE
from jitattn.core.problem import Call
from jitattn.dispatch import autocast, autograd, bound_hooks, written_views
from jitattn.dispatch.describe import has_backward, lse_shape, needs_gradients
from jitattn.dispatch.lookup import dispatch, run_bound
from jitattn.dispatch.sparse import dispatch_sparse

# The arguments that stand for a call's hooks, and their types.
_HOOKS = {"skeleton": "str?", "tensors": "Tensor[]?", "integers": "SymInt[]?", "reals": "float[]?"}
_TYPES = {name: option.kind.schema for name, option in OPTIONS.items()} | _HOOKS

# The operators' arguments, and their defaults.
_DEFAULTS = {
    name: option.default for name, option in OPTIONS.items() if option.kind.schema and option not in SPARSE + GRADIENTS
} | dict.fromkeys(_HOOKS)
_NAMES = tuple(_DEFAULTS)
_SHARED = ("entry", "q", "k", "out", "softmax_scale", "sinks", "num_splits", "return_softmax_lse")
_SPARSE_NAMES = (*_SHARED, *(option.name for option in SPARSE))

# A compiler may copy whatever an operator writes, so only a call that appends declares that it writes the cache.
_WRITTEN = ("lse", "out", "k", "v")
_OPERATORS = {"run": _WRITTEN[:2], "append_and_run": _WRITTEN}

# Operators last only as long as their library.
_library: Any = torch.library.Library("jitattn", "DEF")  # type: ignore[no-untyped-call]


def _define(name: str, names: Iterable[str], written: tuple[str, ...], *more: str, returns: str = "()") -> None:
    arguments = [f"Tensor({each}!)? {each}" if each in written else f"{_TYPES[each]} {each}" for each in names]
    _library.define(f"{name}({', '.join([*arguments, *more])}) -> {returns}")


def _call_of(arguments: Iterable[Any]) -> Call:
    return {name: value for name, value in zip(_NAMES, arguments, strict=False) if value is not None}


def _with_hooks(call: Call) -> Call:
    if "skeleton" in call:
        call["hooks"] = bound_hooks.put_together(*[call.pop(name, ()) for name in _HOOKS])
    return call


def _bound(call: Call) -> Call:
    if "hooks" in _with_hooks(call):
        call["hooks"] = bound_hooks.bind_into(call)
    return call


def _run(*arguments: Any) -> None:
    call = _with_hooks(_call_of(arguments))
    for name, cut in zip(_WRITTEN, arguments[len(_NAMES) :], strict=False):
        if cut:
            call[name] = written_views.recut(call[name], cut)
    dispatch(call)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """An operator with gradients writes to no argument, and gives an empty tensor in place of None."""
    out, lse = autograd.forward(run_bound, _bound(_call_of(arguments)))
    return out, _statistic(out, False) if lse is None else lse


def _forward_results(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = _call_of(arguments)
    out = call["q"].new_empty(*call["q"].shape[:-1], call["v"].shape[-1])
    return out, out.new_empty(lse_shape(out.shape) if call["softmax"] else (0,), dtype=torch.float32)


def _backward(*arguments: Any) -> list[Tensor]:
    gradients = autograd.backward(run_bound, _bound(_call_of(arguments)), *arguments[-2:])
    return [each for each in gradients if each is not None]


def _backward_results(*arguments: Any) -> list[Tensor]:
    call = _call_of(arguments)
    return [call[name].new_empty(call[name].shape) for name in LEAVES if name in call]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    call = dict(zip(_NAMES, inputs, strict=True))
    captured = {f"captured{index}": tensor for index, tensor in enumerate(call["tensors"] or ())}
    ctx.captured, call["tensors"] = tuple(captured), None
    autograd.save(ctx, call | captured, output[0], output[1] if call["softmax"] else None)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
    call = autograd.saved(ctx)
    call["tensors"] = [call.pop(name) for name in ctx.captured] or None
    gradients = torch.ops.jitattn.backward.default(*call.values(), dout, dlse if call["softmax"] else None)
    by_name = dict(zip(LEAVES, gradients, strict=False)) | {"tensors": [None] * len(ctx.captured) or None}
    return tuple(map(by_name.get, _NAMES))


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
_define("forward", _NAMES, (), returns="(Tensor, Tensor)")
_library.impl("forward", _forward, "CompositeExplicitAutograd")
_library.impl("forward", _forward_results, "Meta")
_define("backward", _NAMES, (), "Tensor? dout", "Tensor? dlse", returns="Tensor[]")
_library.impl("backward", _backward, "CompositeExplicitAutograd")
_library.impl("backward", _backward_results, "Meta")
torch.library.register_autograd("jitattn::forward", _differentiate, setup_context=_save, lib=_library)
_define("run_sparse", _SPARSE_NAMES, ("out",), "SymInt[] out_cut", returns="(Tensor, Tensor)")
_library.impl("run_sparse", _run_sparse, "CompositeExplicitAutograd")
_library.impl("run_sparse", _sparse_statistics, "Meta")
_define("attend_sparse", _SPARSE_NAMES, ("out",), "SymInt digest", returns="(Tensor, Tensor)")
_library.impl("attend_sparse", _lower_sparse, "CompositeImplicitAutograd")
_library.define("private_copy(Tensor tensor) -> Tensor")  # an operator, or the compiler would drop the copy
_library.impl("private_copy", written_views.private_copy, "CompositeExplicitAutograd")
_library.define("guard_shared_inputs(Tensor?[] written) -> Tensor")
_library.impl("guard_shared_inputs", written_views.guard_shared_inputs, "CompositeImplicitAutograd")


def is_exporting() -> bool:
    """In torch 2.11, Dynamo takes `torch.compiler.is_exporting()` to be true under torch.compile too."""
    return torch.compiler._is_exporting_flag


def _followed(call: Call) -> tuple[str, ...]:
    return needs_gradients(call, [name for name, value in call.items() if isinstance(value, Tensor)])


def _breaks_the_graph(call: Call) -> bool:
    """For gradients that only the torch backend has. An export cannot break, and keeps the operator."""
    return bool(_followed(call)) and not is_exporting()


def trace(call: Call) -> tuple[Tensor, Tensor | None]:
    """As `dispatch`, in a form that torch.compile can follow. Arguments are checked when the graph runs."""
    # Dynamo must meet v before k. If the first view of a buffer starts it, the buffer's size becomes a symbol, and
    # torch then fails to merge the two.
    head_dim_v = call["v"].shape[-1]
    if autocast.may_apply(call):
        autocast.apply(call)
    followed = _followed(call)
    has_kernels = bool(followed) and has_backward(call, followed)
    stays_whole = has_kernels or not _breaks_the_graph(call)
    # An exported program could not take hooks to another process.
    if "hooks" in call and stays_whole and not is_exporting() and (parts := bound_hooks.take_apart(call["hooks"])):
        del call["hooks"]
        call.update(zip(_HOOKS, parts, strict=True))
    if "hooks" in call or not stays_whole:
        from jitattn.dispatch import outside_graph

        return outside_graph.dispatch(call)  # type: ignore[no-any-return]
    if has_kernels:
        autograd.deliver(call, *torch.ops.jitattn.forward.default(*{**_DEFAULTS, **call}.values()))
        return call["out"], call.get("lse")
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
    if _breaks_the_graph(call):
        from jitattn.dispatch import outside_graph

        return outside_graph.dispatch_sparse(call)  # type: ignore[no-any-return]
    if call["out"] is None:
        call["out"] = call["q"].new_empty(*call["q"].shape[:-1], call["head_dim_v"])
    digest = torch.ops.jitattn.guard_shared_inputs.default([call["out"]]).shape[-1]
    lse, max_logits = torch.ops.jitattn.attend_sparse.default(*[call[name] for name in _SPARSE_NAMES], digest)
    return call["out"], lse, max_logits
