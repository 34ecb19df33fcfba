"""The derivative of a traced score_mod, against autograd on the hook itself."""

import pytest
import torch
from torch.nn import functional

from jitattn.hooks.eager import run
from jitattn.hooks.ir.derivative import PARTIALS, derivative
from jitattn.hooks.ir.operations import OPERATIONS
from jitattn.hooks.trace.tracer import bind
from tests.hooks.probes import Grid, by_triton

GRID = Grid(heads=2, queries=8, keys=8)
NAMES = {"torch": torch, "F": functional, "table": torch.tensor([0.5, -2.0])}
EXPRESSIONS = [
    "s * table[h] - s / (kv + 1) + 3 / (s * s + 1)",
    "s.exp() + s.exp2() + s.expm1() - (-s).sin() * s.cos() + s.erf() + 5 * (s / 5).tanh()",
    "s.abs().log() + s.abs().log2() + s.abs().log10() + s.abs().log1p() + s.abs().sqrt() + s.abs().rsqrt()",
    "s.clamp(-0.5, 0.7) + s.relu() + torch.minimum(s, s * s) + torch.where(q > kv, s * 2, -s) + F.leaky_relu(s)",
    "s.abs() ** 1.7 + 1.5**s + s.abs() ** s + s % 0.3 + torch.fmod(s * 0 + 3, s) + s.frac() + s.floor() + s.int()",
    "(s * 200).sigmoid() + F.softplus(s * 100) + F.gelu(s) + F.silu(s) + F.logsigmoid(s) + s.half() + s.bfloat16()",
    "s * s.detach() + (s.round() - s).detach() + s * no_gradient(s)",
    "table[h] * kv",
]


@torch.no_grad()
def no_gradient(x):
    return x.sin()


def bound_of(expression):
    return bind(eval(f"lambda s, b, h, q, kv: {expression}", NAMES | {"no_gradient": no_gradient}), ())


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_the_derivative_is_that_of_autograd(expression):
    bound, scores = bound_of(expression), GRID.scores().requires_grad_()
    (run(bound.score_mod, scores, *GRID.indices())[0] + scores * 0).sum().backward()
    found = by_triton(bound._replace(hooks=derivative(bound.hooks)), GRID)
    torch.testing.assert_close(found, scores.grad, rtol=1e-4, atol=1e-4)


def test_a_bias_has_no_derivative_to_compute():
    assert derivative(bound_of("table[h] * (kv - q) + s - 1").hooks) is None


def test_every_operation_on_floats_has_a_derivative_or_is_flat():
    of_floats = {name for name, each in OPERATIONS.items() if "float32" in each.types and not each.compares}
    assert of_floats - set(PARTIALS) == {"floor", "ceil", "trunc", "round", "detach"}
    used = {node.operation for expression in EXPRESSIONS for node in bound_of(expression).hooks.nodes}
    assert used >= set(PARTIALS)
