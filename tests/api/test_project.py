from unittest import mock

import pytest
import torch

import jitattn
from jitattn.api.project import project
from jitattn.core.variant import Variant
from jitattn.families.registry import recipes_for
from jitattn.runtime import kernel
from tests.api.test_scatter import drawn
from tests.support.backends import EMULATED_CUDA, ON_GPU, TORCH, on


def weights_of(heads, nope, value, latent=512, is_transposed=False, **options):
    """Into the latent and out of it, as views of one layer's."""
    both = drawn(heads * (nope + value), latent, **options) / 8
    both = (both.T.contiguous().T if is_transposed else both).unflatten(0, (heads, -1))
    return both[:, :nope], both[:, nope:].mT


def assert_rounded_once(got, x, weights):
    exact = torch.einsum("thi,hio->tho", x.cpu().double(), weights.cpu().double())
    torch.testing.assert_close(got.cpu().double(), exact, rtol=torch.finfo(got.dtype).eps, atol=1e-4)


@on(TORCH, EMULATED_CUDA, *ON_GPU)
@pytest.mark.parametrize(
    ("tokens", "sizes", "dtype"),
    [
        (1, (2, 128, 128), torch.bfloat16),
        (35, (1, 192, 64), torch.bfloat16),
        (19, (2, 128, 32), torch.float16),
        (3, (2, 24, 40, 64), torch.bfloat16),
    ],
    ids=str,
)
@pytest.mark.parametrize("way", [0, 1], ids=["in", "out"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_only_the_result_is_written(backend, tokens, sizes, dtype, way, is_transposed):
    """Both are slices of wider tensors, whose other numbers are NaN."""
    weights = weights_of(*sizes, is_transposed=is_transposed, dtype=dtype, device=backend.device)[way]
    heads, inputs, outputs = weights.shape
    x, out = (weights.new_full((tokens + 1, heads, size + 64), torch.nan) for size in (inputs, outputs))
    x = x[:tokens, :, :inputs].copy_(drawn(tokens, heads, inputs, dtype=dtype))
    assert_rounded_once(project(x, weights, out[:tokens, :, :outputs]), x, weights)
    assert out.isnan().sum() == out.numel() - tokens * heads * outputs


@on(EMULATED_CUDA)
@pytest.mark.parametrize(("tokens", "first", "launches"), [(2, 0, 2), (2, 1, 0), (1100, 0, 0), (0, 0, 0)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_few_aligned_tokens_take_kernels_that_warm_up_builds(
    backend, tokens, first, launches, is_transposed, monkeypatch
):
    monkeypatch.setattr(kernel, "load", load := mock.Mock(wraps=kernel.load))
    for weights in weights_of(2, 128, 128, is_transposed=is_transposed):
        _, inputs, outputs = weights.shape
        x = drawn(tokens, 2, inputs + 8)[..., first : first + inputs]
        assert_rounded_once(project(x, weights, x.new_empty(tokens, 2, outputs)), x, weights)
    built = recipes_for(Variant("bfloat16", "float8_e4m3fn", 64, 512, qv=True), backend.arch, (jitattn.Backend.CUDA,))
    assert [call.args[0] in built for call in load.call_args_list] == [True] * launches


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 32, 128])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_chain_in_a_graph_waits_for_each_result(tokens, is_transposed):
    into, back = weights_of(16, 128, 128, is_transposed=is_transposed, device="cuda")
    steps, graph = [drawn(tokens, 16, 128, device="cuda")], torch.cuda.CUDAGraph()
    torch.bmm(into, back)  # cuBLAS, which takes many tokens, cannot start during a capture
    with torch.cuda.graph(graph):
        for weights in (into, back) * 3:
            steps.append(project(steps[-1], weights, into.new_empty(tokens, 16, weights.shape[2])))
    for _ in range(2):
        steps[0].mul_(-0.01)
        graph.replay()
        for x, weights, got in zip(steps, (into, back) * 3, steps[1:], strict=False):
            assert_rounded_once(got, x, weights)


@pytest.mark.parametrize("name", ["x", "weights", "out"])
def test_a_bad_argument_is_named(name):
    call = {"x": drawn(3, 2, 32), "weights": drawn(2, 32, 64), "out": drawn(3, 2, 64)}
    with pytest.raises(ValueError, match=f"^{name} is "):
        project(**call | {name: call[name].half() if name == "weights" else call[name][..., 1:]})
