"""Against torch's own functions, in float32 on the same inputs."""

import ast
import inspect

import pytest
import torch
from torch.nn.attention import bias
from torch.nn.attention import flex_attention as flex
from torch.nn.functional import scaled_dot_product_attention as theirs

import jitattn
from jitattn.compat import torch as ours
from tests.compat.upstream import assert_takes_their_calls, definition, our_parameters
from tests.support.backends import CUDA, EMULATED_CUDA, TORCH, TRITON, on

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")


def inputs(device, q=(2, 4, 40, 64), k=(2, 4, 70, 64)):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).bfloat16().to(device) for shape in (q, k, k)]


def assert_agrees(tensors, mask=None, **options):
    wide_mask = mask.float() if type(mask) is torch.Tensor and mask.is_floating_point() else mask
    want = theirs(*(each.cpu().float() for each in tensors), wide_mask, **options)
    mask = mask.to(tensors[0].device) if type(mask) is torch.Tensor else mask
    for _ in range(2):  # a repeated call takes another way
        got = ours.scaled_dot_product_attention(*tensors, mask, **options)
        assert got.dtype == torch.bfloat16
        torch.testing.assert_close(got.cpu().float(), want, rtol=0.02, atol=0.02)


def test_the_signatures_are_torchs():
    assert_takes_their_calls(ours.flex_attention, definition(ast.parse(inspect.getsource(flex)), "flex_attention"))
    arguments = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    assert our_parameters(ours.scaled_dot_product_attention) == tuple(
        [
            (each.name, repr(each.default_value) if each.has_default_value() else None)
            for each in arguments
            if each.kwarg_only == by_keyword
        ]
        for by_keyword in (False, True)
    )


@on(TORCH, CUDA, TRITON)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("q", "k"),
    [
        ((2, 4, 40, 64), (2, 4, 70, 64)),
        ((2, 4, 70, 64), (2, 4, 40, 64)),
        ((2, 4, 1, 64), (2, 4, 900, 64)),
        ((2, 4, 40, 64), (1, 1, 40, 64)),
        ((3, 40, 64), (3, 50, 64)),
        ((40, 64), (40, 64)),
        ((2, 3, 4, 20, 64), (2, 1, 4, 30, 64)),
        ((0, 4, 5, 64), (0, 4, 5, 64)),
    ],
    ids=str,
)
def test_shapes_and_the_causal_masks_corner(backend, q, k, is_causal):
    assert_agrees(inputs(backend.device, q, k), is_causal=is_causal, scale=0.2)


@on(TORCH, EMULATED_CUDA, CUDA, TRITON)
def test_grouped_heads_and_views_that_need_a_copy(backend):
    q, k, v = inputs(backend.device, (1, 4, 70, 128), (1, 1, 70, 128))
    assert_agrees((q, k, v), is_causal=True, enable_gqa=True)
    assert_agrees((q.mT.contiguous().mT, k, v), is_causal=True, enable_gqa=True)


def test_heads_that_differ_need_enable_gqa():
    with pytest.raises(ValueError, match="enable_gqa=True"):
        ours.scaled_dot_product_attention(*inputs("cpu", k=(2, 2, 70, 64)))


@on(TORCH, CUDA, TRITON)
@pytest.mark.parametrize("shape", [(40, 70), (2, 1, 1, 70), (2, 4, 40, 70), (4, 40, 1)], ids=str)
@pytest.mark.parametrize("hidden", [False, -torch.inf, torch.finfo(torch.bfloat16).min])
def test_masks(backend, shape, hidden):
    generator = torch.Generator().manual_seed(1)
    mask = torch.rand(shape, generator=generator) < 0.6
    mask.view(-1, shape[-1])[0] = False  # some rows see no key
    if hidden is not False:
        mask = torch.randn(shape, generator=generator).bfloat16().where(mask, hidden)
    assert_agrees(inputs(backend.device), mask)


@pytest.mark.parametrize("corner", [bias.causal_lower_right, bias.causal_upper_left])
def test_torchs_causal_biases(corner):
    assert_agrees(inputs("cpu"), corner(40, 70))


def test_autocast_gradients_and_compiling():
    tensors = [each.float().requires_grad_() for each in inputs("cpu")]
    mask = torch.randn(40, 70, requires_grad=True)
    results = [function(*tensors, mask) for function in (ours.scaled_dot_product_attention, theirs)]
    gradients = (torch.autograd.grad(each.sin().sum(), (*tensors, mask)) for each in results)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        compiled = torch.compile(ours.scaled_dot_product_attention, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(*tensors, is_causal=True), theirs(*tensors, is_causal=True))
        with torch.autocast("cpu", torch.bfloat16):
            assert ours.scaled_dot_product_attention(*tensors).dtype == theirs(*tensors).dtype == torch.bfloat16


def test_it_gets_the_kernel_of_jitattns_own_call(pretend):
    prepared, (q, k, v) = pretend(), inputs("cpu", k=(2, 4, 40, 64))
    ours.scaled_dot_product_attention(q, k, v, is_causal=True)
    jitattn.flash_attn_func(*(each.transpose(1, 2) for each in (q, k, v)), causal=True)
    (family, problem), (own_family, own) = prepared
    assert (family, problem.variant, problem.layouts) == (own_family, own.variant, own.layouts)
    assert problem.layouts.q.strides == q.transpose(1, 2).stride()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5, but must be from 0 to 1"),
        ({"attn_mask": torch.ones(40, 70, dtype=torch.int32)}, TypeError, "attn_mask has dtype torch.int32"),
        ({"attn_mask": torch.ones(2, 70)}, ValueError, r"attn_mask has shape \(2, 70\)"),
    ],
)
def test_what_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        ours.scaled_dot_product_attention(*inputs("cpu"), **options)


@on(TORCH, CUDA, TRITON)
@pytest.mark.parametrize(("queries", "keys"), [(300, 300), (70, 300), (300, 150)])
def test_flex_attention_has_torchs_indices(backend, queries, keys):
    def run(module, device, widen):
        table, prefix = torch.arange(4 * queries).view(4, -1).sin().to(device), torch.tensor([20, 140], device=device)
        mask = module.create_block_mask(lambda b, h, i, j: (j <= i) | (j < prefix[b]), 2, None, queries, keys, device)
        tensors = map(widen, inputs(device, (2, 4, queries, 64), (2, 2, keys, 64)))
        results = module.flex_attention(
            *tensors, lambda s, b, h, i, j: s * table[h, i] + j / 100, mask, 0.2, True, True
        )
        return [each.cpu().float() for each in results]

    want = run(flex, "cpu", torch.Tensor.float)
    torch.testing.assert_close(run(ours, backend.device, torch.Tensor.clone), want, rtol=0.02, atol=0.02)


@on(TORCH, CUDA, TRITON)
def test_a_mask_that_lists_its_blocks_follows_each_change(backend):
    q, k, v = inputs(backend.device, (1, 2, 256, 64), (1, 2, 256, 64))
    counts, blocks = (torch.tensor([[each]], dtype=torch.int32, device=q.device) for each in ([1, 1], [[1, 0], [0, 1]]))
    mask = ours.BlockMask.from_kv_blocks(counts, blocks)
    for first_rows_keys in (slice(128, 256), slice(256)):
        out, aux = ours.flex_attention(q, k, v, block_mask=mask, return_aux=ours.AuxRequest(lse=True))
        for rows, seen in ((slice(128), first_rows_keys), (slice(128, 256), slice(128))):
            want = theirs(q[:, :, rows].float(), k[:, :, seen].float(), v[:, :, seen].float())
            torch.testing.assert_close(out[:, :, rows].float(), want, rtol=0.02, atol=0.02)
        assert aux.lse.shape == (1, 2, 256)
        counts[0, 0, 0] = 2
    with pytest.raises(ValueError, match="block_mask is for"):
        ours.flex_attention(q[:, :, :100], k, v, block_mask=mask)


def test_flex_attention_may_be_compiled_as_its_users_do():
    tensors, mask = inputs("cpu"), ours.create_block_mask(lambda b, h, i, j: j <= i, None, None, 40, 70, "cpu")
    compiled = torch.compile(ours.flex_attention, backend="eager")
    assert torch.equal(compiled(*tensors, block_mask=mask), ours.flex_attention(*tensors, block_mask=mask))
