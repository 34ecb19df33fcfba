"""Hooks and block masks under torch.compile."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as flex

import jitattn
from jitattn.compat import flashinfer
from jitattn.compat.torch import flex_attention, scaled_dot_product_attention
from tests.support.backends import COMPILED, CUDA, TORCH, on
from tests.support.small_calls import ints

TOKENS, HEADS = 40, 2
SLOPES = torch.zeros(HEADS)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def draw(*shape, device="cpu", seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def attend(x, **hooks):
    return jitattn.flash_attn_func(x, -x, x * 2, deterministic=True, **hooks)


def by_a_global(score, b, h, q_idx, kv_idx):
    return score + SLOPES[h] * (kv_idx - q_idx) * math.log(2)


def scaled(table, score, b, h, q_idx, kv_idx, gain=1.0, *, shift=0):
    return torch.nn.functional.softplus(score) * gain + table[h, kv_idx - shift]


@dataclass(frozen=True)
class Window:
    ends: torch.Tensor
    size: int = 1000

    @property
    def half(self):
        return self.size // 2

    def __call__(self, b, h, q_idx, kv_idx):
        return (q_idx - kv_idx < self.half) | (self.ends[h, kv_idx] > 0)


class Layer(torch.nn.Module):
    """Its hook reads some of its weights, which need no gradients. The others do."""

    def __init__(self, table):
        super().__init__()
        self.gain = torch.nn.Parameter(table.new_ones(()))
        self.by_distance = torch.nn.Embedding.from_pretrained(table.T)

    def biased(self, score, b, h, q_idx, kv_idx):
        return score + self.by_distance((q_idx - kv_idx).abs())[h].float()


def made_inside(x, table, number):
    doubled = table * 2
    return attend(x, score_mod=lambda score, b, h, i, j, bias=doubled: score / number + bias[h, j] + table[h][i])


def of_a_partial(x, table, number):
    return attend(x, score_mod=functools.partial(scaled, table, gain=number))


def of_an_object(x, table, number):
    return attend(x, mask_mod=flex.and_masks(Window(table, int(4 * number)), lambda b, h, i, j: j <= i))


def with_a_tensor_mask(x, table, number):
    x = x.transpose(1, 2)
    return scaled_dot_product_attention(x, x, x, table[:, None] * number)


def results(function, x, *rest, trains=True):
    x = x.detach().requires_grad_(trains)
    out = function(x, *rest)
    return (out, *torch.autograd.grad(out, x, out.detach())) if trains else (out,)


def assert_same(fast, function, *arguments, trains=True):
    got, want = (results(each, *arguments, trains=trains) for each in (fast, function))
    torch.testing.assert_close(got[0], want[0], rtol=0, atol=0)
    torch.testing.assert_close(got[1:], want[1:], rtol=0.02, atol=0.1)  # the graph adds x's gradients up in its own way


def whole(function, backend, **keywords):
    return torch.compile(
        function, fullgraph=True, backend="inductor" if backend.device == "cuda" else "aot_eager", **keywords
    )


def inputs(backend, seed=0, tokens=TOKENS):
    return draw(1, tokens, HEADS, 64, device=backend.device).bfloat16(), draw(
        HEADS, tokens, device=backend.device, seed=seed
    )


@on(TORCH, *COMPILED)
@pytest.mark.parametrize("step", [made_inside, of_a_partial, of_an_object, with_a_tensor_mask])
@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.sampled(every=3)
def test_a_graph_follows_what_hooks_capture(backend, step, trains):
    fast = whole(step, backend)
    for seed, number in enumerate((2, 2, 3)):
        assert_same(fast, step, *inputs(backend, seed), number, trains=trains)


@on(TORCH, *COMPILED)
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_new_closures_lengths_and_integers(backend):
    def step(x, hook):
        return attend(x, score_mod=hook)

    def hook_for(table, limit):
        return lambda score, b, h, i, j: score + table[h, j.clamp(max=limit)]

    fast = whole(step, backend, dynamic=True)
    for tokens in (TOKENS, 50):
        x, table = inputs(backend, tokens, tokens)
        assert_same(fast, step, x, hook_for(table, tokens - 9))


@on(TORCH, *COMPILED)
def test_a_module_is_asked_only_for_what_its_hook_reads(backend):
    def step(x, layer):
        return attend(x * layer.gain, score_mod=layer.biased)

    fast = whole(step, backend)
    for seed in range(2):
        x, table = inputs(backend, seed)
        assert_same(fast, step, x, Layer(table))


@on(TORCH)
def test_a_hook_sees_what_the_graph_has_written_to_a_global(backend):
    def step(x):
        SLOPES.fill_(0.5)
        out = attend(x, score_mod=by_a_global)
        SLOPES.zero_()
        return out

    assert_same(whole(step, backend), step, inputs(backend)[0], trains=False)


@on(TORCH, *COMPILED)
@pytest.mark.parametrize("kind", ["function", "blocks", "flex"])
@pytest.mark.sampled(every=2)
def test_block_masks(backend, kind, warnings):
    def step(x, mask):
        if kind == "flex":
            return flex_attention(*[x.transpose(1, 2)] * 3, block_mask=mask)
        return attend(x, block_mask=mask)

    def mask_of(flags):
        if kind == "blocks":
            return jitattn.BlockMask.from_blocks(flags[-9:].view(3, 3), 16, (TOKENS, TOKENS))
        create = flex.create_block_mask if kind == "flex" else jitattn.create_block_mask
        return create(lambda b, h, i, j: flags[i // 16] == flags[j // 16], None, None, TOKENS, TOKENS, flags.device, 16)

    fast = whole(step, backend)
    for seed in range(3):
        x, table = inputs(backend, seed)
        assert_same(fast, step, x, mask_of(table[0] > 0))
    assert not warnings()


@on(TORCH)
def test_a_graph_notices_that_a_block_mask_is_out_of_date(backend, warnings):
    x, ends = inputs(backend)[0], ints(9)
    mask = jitattn.create_block_mask(lambda b, h, i, j: j < ends[0], None, None, TOKENS, TOKENS, BLOCK_SIZE=16)
    fast = whole(lambda x: attend(x, block_mask=mask), backend)
    fast(x)
    assert not warnings()
    ends.fill_(TOKENS)
    assert torch.equal(fast(x), attend(x, mask_mod=mask.mask_mod))
    assert "has changed since the mask was made" in warnings()[0]


@on(TORCH)
@pytest.mark.exhaustive
def test_a_wrappers_custom_mask(backend):
    x, _ = inputs(backend)
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(torch.empty(1 << 20, dtype=torch.uint8))
    fast = whole(lambda x: wrapper.run(x, x, x), backend)
    for seed in range(2):
        visible = draw(TOKENS**2, seed=seed) > 0
        wrapper.plan(*[ints(0, TOKENS)] * 2, HEADS, HEADS, 64, custom_mask=visible, q_data_type=x.dtype)
        assert torch.equal(fast(x[0]), wrapper.run(x[0], x[0], x[0]))


class Shared:
    table = draw(HEADS, TOKENS)


def through_a_class(score, b, h, q_idx, kv_idx):
    return score + Shared.table[h, kv_idx]


def through_an_import(score, b, h, q_idx, kv_idx):
    from tests.dispatch.test_compile_hooks import SLOPES

    return score + SLOPES[h]


def by_reflection(owner):
    return lambda score, b, h, i, j: score + getattr(owner, "table")[h, j]  # noqa: B009


@pytest.mark.parametrize(
    "hook",
    [
        functools.partial(scaled, draw(HEADS, TOKENS).requires_grad_()),
        through_a_class,
        through_an_import,
        lambda score, b, h, i, j, root=np.sqrt: score * root(2.0),
        by_reflection(Shared()),
        torch.no_grad()(by_a_global),
    ],
    ids=["gradients", "class", "import", "numpy", "reflection", "decorated"],
)
@pytest.mark.sampled(every=3)
def test_what_a_graph_cannot_follow_breaks_it(hook):
    def step(x):
        return attend(x, score_mod=hook)

    x = draw(1, TOKENS, HEADS, 16)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="must see all that hooks read"):
        torch.compile(step, fullgraph=True, backend="eager")(x)
    torch.compiler.reset()
    assert_same(torch.compile(step, backend="eager"), step, x)


@on(CUDA)
@torch.no_grad()
def test_cuda_graphs_follow_what_hooks_capture(backend):
    fast = torch.compile(made_inside, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):
        assert_same(fast, made_inside, *inputs(backend, seed), 2, trains=False)
