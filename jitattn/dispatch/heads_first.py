"""Calls whose q, k, v and out are (batch, heads, tokens, dim).

Four transposed views cost the host half as much as the rest of a call, and a launch needs only the addresses.
"""

from torch import Tensor
from torch.compiler import is_compiling

from jitattn.core.problem import Call, Layout
from jitattn.dispatch import lookup
from jitattn.dispatch.describe import empty
from jitattn.dispatch.operators import trace

_MADE_FROM_NOTHING = frozenset(("out", "lse", "partials"))


def dispatch(call: Call) -> tuple[Tensor, Tensor | None]:
    is_plain = not (is_compiling() or "hooks" in call or lookup.explaining.get())
    if is_plain and (prepared := lookup.recall(key := ("heads first", lookup.key_of(*call.values()), *call), call)):
        prepared.run(call)
        return call["out"], call.get("lse")

    call = {**call, **{name: call[name].transpose(1, 2) for name in "qkv"}}
    if not is_plain:
        out, lse = trace(call) if is_compiling() else lookup.dispatch(call)
        return out.transpose(1, 2), lse
    own_key = None if key[1] is None else (lookup.key_of(*call.values()), tuple(call))
    (prepared := lookup.recall(own_key, call) or lookup.prepare_under(own_key, call)).run(call)
    out, makers = call["out"].transpose(1, 2), dict(prepared.makers)
    if own_key and not (prepared.before or prepared.after) and makers.keys() <= _MADE_FROM_NOTHING:
        makers["out"] = empty(Layout.of(out), out.device)
        lookup.remember(key, prepared._replace(makers=list(makers.items())))
    return out, call.get("lse")
