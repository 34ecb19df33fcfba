"""`check_gradients(Case(...), "cuda")` runs a forward and a backward pass on hostile inputs, and verifies both."""

from dataclasses import replace

import torch

import jitattn
from tests.support.bounds import FLOAT32_TOLERANCE
from tests.support.call import prepare
from tests.support.check import verify_rows, within
from tests.support.memory import poisoned, put, uploaded
from tests.support.reference import attend
from tests.support.requests import rounded


def leaves_of(call):
    """The tensors that get gradients, by name."""
    names = {"q": "q", "k": "k_cache", "v": "v_cache"} if call.case.cached else {name: name for name in "qkv"}
    names |= {"sinks": "sinks"} if call.case.sinks else {}
    return {name: call.arguments[argument].requires_grad_() for name, argument in names.items()}


def upstream(call):
    """The gradients of out and of the LSE in the rows that count."""
    case, rows = call.case, sum(len(request.q) for request in call.requests)
    generator = torch.Generator().manual_seed(case.seed + 1)
    dout = rounded(torch.randn(rows, case.heads, case.value_dim, generator=generator), case.dtype)
    dlse = torch.randn(rows, case.heads, generator=generator) * case.lse
    return uploaded(dout, call.device), uploaded(dlse, call.device)


def run_backward(call, **changes):
    """Gives the result, and the gradients by name. Those that flow in hold poison in the rows of no request."""
    case, leaves = call.case, leaves_of(call)
    result = call.run(**changes)
    outputs = list(result[:2]) if case.lse else [result]
    dout = poisoned(outputs[0].shape, case.dtype, call.device, case.poison, case.views)
    dlse = torch.full(dout.shape[:-1], case.poison, device=call.device)
    for tensor, values in zip((dout, dlse), upstream(call), strict=True):
        put(tensor, call.query_rows, values)
    gradients = torch.autograd.grad(outputs, [*leaves.values()], [dout, dlse.mT][: len(outputs)])
    return result, dict(zip(leaves, gradients, strict=True))


def reference_gradients(call, dtype):
    """By name, with the rows of all requests joined. In a 16-bit `dtype`, autograd rounds after every operation."""
    case, lengths = call.case, [len(request.q) for request in call.requests]
    found = {name: [] for name in ("q", "k", "v", "sinks") if name != "sinks" or case.sinks}
    for request, dout, dlse in zip(call.requests, *(each.split(lengths) for each in upstream(call)), strict=True):
        leaves = {name: getattr(request, name).detach().clone().requires_grad_() for name in found}
        out, lse = attend(case, replace(request, **leaves), dtype)
        loss = (out * dout).sum() + (lse.masked_fill(lse == -torch.inf, 0) * dlse).sum()
        own = torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)
        for name, gradient in zip(leaves, own, strict=True):
            found[name].append(gradient)
    return {name: sum(parts)[None] if name == "sinks" else torch.cat(parts) for name, parts in found.items()}


def verify_gradients(call, gradients):
    """Each is within twice the largest error of plain PyTorch. Rows of no request must get zeros."""
    case = call.case
    exact, plain = reference_gradients(call, "float32"), reference_gradients(call, case.dtype)
    for name, got in gradients.items():
        leaf, want = leaves_of(call)[name], exact[name]
        assert (got.shape, got.dtype) == (leaf.shape, leaf.dtype)
        if name == "sinks":
            got, lengths = got[None], [1]
        else:
            lengths = [len(getattr(request, name)) for request in call.requests]
            rows = call.query_rows if name == "q" else call.key_rows
            got, unused = got[rows], got.index_put(rows, got.new_zeros(()))
            assert not unused.any(), f"d{name} is not zero in rows of no request, in {case}"
        if want.numel():
            error = (plain[name].to(leaf.dtype).float() - want).abs().max().item()
            assert error < torch.inf, "plain PyTorch overflows on this case, which therefore has no bound"
            within(call, {f"d{name}": (got.float(), want, max(2 * error, FLOAT32_TOLERANCE))}, lengths)


def backward_family(case, device):
    """A forced `cuda` leaves to Triton what it refuses, so a test of its own kernels has to ask."""
    call = prepare(replace(case, out=False), device)
    leaves_of(call)
    return jitattn.explain(call.run).backward.family


def check_gradients(case, device, **changes):
    call = prepare(replace(case, out=False), device)
    result, gradients = run_backward(call, **changes)
    with torch.no_grad():
        verify_rows(call, *call.rows_of(result))
    verify_gradients(call, gradients)
    return gradients
