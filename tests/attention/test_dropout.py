"""Dropout. With equal scores and the identity for values, the output is the mask."""

from dataclasses import replace

import pytest
import torch

import jitattn
from tests.support.backends import CUDA, OURS, TORCH, for_cases, on
from tests.support.call import prepare
from tests.support.case import LONG, SHORT, Case
from tests.support.gradients import run_backward

SERVING = tuple(each for each in OURS if each.name != CUDA.name)


def kept(device, rate, batch=2, heads=4, queries=48, keys=64, dtype=torch.bfloat16):
    q = torch.zeros(batch, queries, heads, keys, dtype=dtype, device=device)
    v = torch.eye(keys, dtype=dtype, device=device)[None, :, None].repeat(batch, 1, 1, 1)
    return jitattn.flash_attn_func(q, v, v, dropout_p=rate).float() * keys * (1 - rate)


@on(TORCH)
@pytest.mark.parametrize("rate", [0.1, 0.75])
def test_pairs_are_dropped_at_the_rate_and_independently(backend, rate):
    torch.manual_seed(0)
    mask, again = (kept("cpu", rate, 4, 8, 128, 128, torch.float32) for _ in range(2))
    assert torch.allclose(mask, mask.round(), atol=1e-5)
    noise, other = ((each - (1 - rate)) / (rate * (1 - rate)) ** 0.5 for each in (mask, again))
    corners = noise * noise.roll(1, 1) * noise.roll(1, 3) * noise.roll((1, 1), (1, 3))
    for product in (noise, noise * other, corners, *(noise * noise.roll(1, axis) for axis in range(4))):
        assert product.mean().abs() < 5 / product.numel() ** 0.5


@on(*SERVING)
def test_torchs_generator_decides_and_every_backend_drops_the_same(backend):
    def draw(seed):
        torch.manual_seed(seed)
        return kept(backend.device, 0.5, batch=1).round()

    first, other = draw(1), draw(2)
    jitattn.configure(backend="torch")
    assert torch.equal(first, draw(1))
    assert not torch.equal(first, other)


@on(*SERVING)
def test_a_rate_of_one_drops_all(backend):
    q = torch.ones(1, 3, 1, 64, dtype=torch.bfloat16, device=backend.device)
    assert not jitattn.flash_attn_func(q, q, q, dropout_p=1.0).any()


@on(TORCH)
def test_the_gradients_are_those_of_the_mask(backend):
    q, k, v = torch.randn(3, 2, 16, 2, 16).requires_grad_().unbind()
    torch.manual_seed(0)
    mask = jitattn.flash_attn_func(q * 0, k, torch.eye(16)[:, None].expand_as(v), dropout_p=0.3).detach() * 16
    torch.manual_seed(0)
    ours = jitattn.flash_attn_func(q, k, v, dropout_p=0.3)
    plain = torch.einsum("bihj,bjhd->bihd", (torch.einsum("bihd,bjhd->bihj", q, k) / 4).softmax(-1) * mask, v)
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.sin().sum(), (q, k, v))) for out in (ours, plain)))


@for_cases(
    [Case(SHORT, kv_heads=1, group=2, head_dim=64, sinks="float32"), Case(LONG, window=(200, 0), head_dim=64)],
    [each for each in SERVING if each.name != "torch"],
)
def test_kernels_give_the_gradients_of_the_torch_backend(backend, case):
    call, results = prepare(replace(case, out=False), backend.device), []
    for name in (backend.name, "torch"):
        jitattn.configure(backend=name)
        torch.manual_seed(0)
        result, gradients = run_backward(call, dropout_p=0.2)
        results.append([call.rows_of(result)[0], *gradients.values()])
    for got, want in zip(*results, strict=True):
        assert (got.float() - want.float()).norm() < torch.finfo(torch.bfloat16).eps * want.float().norm()


@pytest.mark.gpu
def test_each_replay_of_a_graph_drops_other_pairs():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        mask = kept("cuda", 0.5)
    first, second = ((graph.replay(), mask.clone())[1] for _ in range(2))
    assert 0.45 < (first != second).float().mean() < 0.55
