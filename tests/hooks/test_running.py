"""`run` gives what the hook gives for one pair at a time, and marks the pairs that read outside a tensor."""

import functools

import numpy as np
import pytest
import torch

from jitattn.hooks.eager import run
from jitattn.hooks.trace.tracer import bind
from tests.hooks import programs
from tests.hooks.probes import Grid, by_run, by_scalars, by_triton

GRID = Grid(first_query=-2, queries=4, keys=4)
NAMES = {
    "torch": torch,
    "table": torch.arange(16.0).view(2, 8),
    "halves": torch.full((4,), 0.3, dtype=torch.bfloat16),
    "large": torch.tensor(2**40),
    "short": torch.tensor([1, 0]),
    "empty": torch.zeros(0),
    "zero": 0,
    "two": np.float64(2),
    "place": (1, 2),
    "yes": np.True_,
    "doubled": functools.wraps(torch.tanh)(lambda x: 2 * torch.tanh(x)),
    "without_gradients": torch.no_grad()(lambda x: x * x),
}


def defined(statements):
    exec(f"def hook(s, b, h, q, kv): {statements}", namespace := dict(NAMES))
    return bind(namespace["hook"], ())


@pytest.mark.parametrize(
    "statements",
    [
        "return table[h][q] + table[b][-1] + table[1][kv - 4] + table[place]",
        "row = table[h]; return sum(row) + row[row.shape[0] - 1] * row.size(0) + len(row) + row.ndim",
        "return (q + large) // 2**38",
        "return halves[kv] * torch.tensor(1.001)",
        "return (q - kv) // 3 + (q - kv) % -3 + 7 // (kv + 1) + (q * 1103515245 & 0xFF)",
        "return q.long() * 2654435761 >> 30",
        "s += q; s *= 2; s /= 4; s -= 1; s **= 2; return s",
        "alias = q; q //= 2; q %= 3; q <<= 2; q |= 1; q ^= kv; q &= 7; q >>= 1; return alias",
        "q += large; return q",
        "row = table[h]; h -= 1; return row[kv] + table[h, kv]",
        "total = torch.zeros(()); total += s; return total",
        "return torch.where(q > kv, s, torch.finfo(s.dtype).min)",
        "return s.masked_fill(q < 0, -torch.inf) + s.new_ones(()) + torch.full((), 2, device=s.device)",
        "return s.to(s.device).to(halves.dtype).type_as(q) + torch.zeros_like(q, dtype=torch.float32)",
        "return s if isinstance(s, torch.Tensor) and s.shape == () else 0",
        "return torch.special.expit(s) + torch.nn.functional.relu(s)",
        "return s.masked_fill(q < kv, table[h, kv]) + torch.masked_fill(q, mask=kv > 1, value=2.5)",
        "return two * s + (two > q) + torch.tensor(zero).exp() + table[0, 1].clamp(max=s) + torch.pow(two, kv)",
        "parts = [s, q]; return sum(parts) if isinstance(parts, (tuple, list)) else s",
        "return table.T[kv, h] + table.data[h, kv] + table.view(-1)[h * 8 + kv] + torch.flatten(table)[kv]",
        "return table.to(s.device)[h, kv] + table.to(device=q.device).detach()[h][kv].detach()",
        "return table.reshape(table.shape[1], -1)[kv, h] + short.unsqueeze(0).squeeze()[h]",
        "return doubled(s) + without_gradients(s)",
        "return 1",
        "return table[0, 1]",
    ],
)
def test_a_hook_sees_scalars(statements):
    bound = defined(statements)
    wanted = by_scalars(bound.score_mod, GRID)
    torch.testing.assert_close(by_run(bound, GRID), wanted)
    torch.testing.assert_close(by_triton(bound, GRID), wanted)


@pytest.mark.parametrize(
    ("expression", "spoilt_keys"),
    [
        ("short[kv]", [2, 3]),
        ("short[-kv]", [3]),
        ("short[kv] * 0", [2, 3]),
        ("table[h, short[kv]]", [2, 3]),
        ("table[kv, 0] > 0", [2, 3]),
        ("table[kv, 0].clamp(0, 1) ** 0", [2, 3]),
        ("empty[kv]", [0, 1, 2, 3]),
        ("torch.where(kv < 3, short[kv], s)", [2]),
        ("torch.where(short[kv] > 0, s, s)", [2, 3]),
        ("table[kv, 0].where(kv != 2, s)", [3]),
        ("table[kv, 0].masked_fill(kv == 3, 0)", [2]),
        ("(kv < 3) & (short[kv] > 0)", [2]),
        ("(short[kv] > 0) | (kv == 2)", [3]),
        ("torch.logical_and(short[kv], kv - 2)", [3]),
        ("(short[kv] > 0) ^ (kv == 2)", [2, 3]),
        ("torch.zeros_like(short[kv]) + s.type_as(table[kv, 0])", []),
        ("7 // kv + q % (kv - 1)", [0, 1]),
        ("kv // zero", [0, 1, 2, 3]),
        ("torch.where(kv > 0, 7 // kv, 0)", []),
    ],
)
@pytest.mark.parametrize("evaluate", [by_run, by_triton])
def test_only_a_result_that_depends_on_a_bad_read_is_nan(evaluate, expression, spoilt_keys):
    wanted = torch.tensor([key in spoilt_keys for key in range(4)]).expand(2, 4, 4)
    assert torch.equal(evaluate(defined(f"return {expression}"), GRID).isnan(), wanted)


@pytest.mark.parametrize("evaluate", [by_run, by_triton])
def test_numpys_bool_is_a_bool(evaluate):
    assert torch.equal(evaluate(defined("return yes & (kv > 1)"), GRID)[0, 0], torch.tensor([0.0, 0, 1, 1]))


def test_gradients_reach_the_score_and_what_is_captured():
    table, slope = torch.randn(2, 3, requires_grad=True), torch.tensor(0.5, requires_grad=True)
    scores, (b, h, q_idx, kv_idx) = GRID.scores().requires_grad_(), GRID.indices()

    def hook(score, b, h, q_idx, kv_idx):
        score *= slope
        return score + torch.where(kv_idx < 3, table[h][kv_idx], 0)

    run(hook, scores, b, h, q_idx, kv_idx)[0].sum().backward()
    assert torch.equal(scores.grad, torch.full_like(scores, 0.5))
    assert torch.equal(table.grad, torch.full_like(table, 4))
    torch.testing.assert_close(slope.grad, GRID.scores().sum())


@pytest.mark.gpu
def test_run_can_be_captured_in_a_graph():
    table = torch.arange(3.0, device="cuda")
    arguments = [each.cuda() for each in (GRID.scores(), *GRID.indices())]

    def hook(score, b, h, q_idx, kv_idx):
        return torch.where(q_idx > 0, score * torch.tensor(2.0), table[kv_idx]) + kv_idx // -2

    wanted, _ = run(hook, *arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found, outside = run(hook, *arguments)
    graph.replay()
    assert torch.equal(found, wanted)
    assert outside.any()


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32], ids=str)
def test_every_operation_means_what_it_does_for_scalars(dtype):
    """The emitters are held against `run`, and `run` against plain torch."""
    operands = torch.tensor([-7, -2.5, 1, 3]).to(dtype)
    for expression in programs.accepted(programs.EXACT + programs.APPROXIMATE, dtype, dtype):
        names = {"torch": torch, "functional": torch.nn.functional, "values": operands}
        hook = eval(f"lambda s, _, h, q, kv: (lambda a, b: {expression})(values[q], values[kv])", names)
        torch.testing.assert_close(by_run(bind(hook, ()), GRID), by_scalars(hook, GRID), equal_nan=True, msg=expression)
