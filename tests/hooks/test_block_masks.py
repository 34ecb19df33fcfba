"""Making block masks, and what a call says of a bad extension. tests/attention/test_hooks.py has the numbers."""

import pytest
import torch
from torch.nn.attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

import jitattn
from jitattn import Backend, BlockMask, create_block_mask, strided_block_mask
from jitattn.hooks import block_masks
from tests.support.backends import CUDA, INTERPRETER, TRITON
from tests.support.small_calls import dense, kvcache, randn, varlen

LAYER = (32, 128, 8, None, torch.bfloat16, "auto", 16)


def causal(b, h, q_idx, kv_idx):
    return kv_idx <= q_idx


def shifted_band(b, h, q_idx, kv_idx):
    return (q_idx - kv_idx - 40 * h).abs() < 10 + 30 * b


def all_blocks(*shape):
    return BlockMask.from_blocks(torch.ones(shape, dtype=torch.bool), 16)


@pytest.mark.parametrize(("mask_mod", "leading"), [(causal, (None, None)), (shifted_band, (2, 3))])
@pytest.mark.parametrize("block_size", [32, (16, 64)])
def test_the_blocks_are_those_of_flex_attention(mask_mod, leading, block_size, monkeypatch):
    monkeypatch.setattr(block_masks, "_PAIRS_AT_ONCE", 20_000)
    ours, theirs = (
        make(mask_mod, *leading, 200, 200, "cpu", block_size)
        for make in (create_block_mask, flex_attention.create_block_mask)
    )
    assert torch.equal(ours.blocks, theirs.to_dense().bool())


def test_the_rows_of_an_oblong_mask_end_at_the_last_key():
    assert create_block_mask(causal, None, None, 32, 64, "cpu", 16).blocks.tolist() == [[[[1, 1, 1, 0], [1, 1, 1, 1]]]]


def test_a_mask_that_ignores_the_head_is_shared_by_all():
    assert create_block_mask(causal, 4, 8, 64, 64, "cpu", 32).blocks.shape == (1, 1, 2, 2)


def test_local_blocks_with_a_vertical_stride():
    blocks = strided_block_mask(7 * 64 - 5, local_blocks=2, vertical_stride=4, heads=2, device="cpu").blocks
    assert blocks.shape == (1, 2, 7, 7)
    assert blocks[0, :, -1].tolist() == [[0, 0, 0, 1, 0, 1, 1], [0, 1, 0, 0, 0, 1, 1]]
    assert not blocks.triu(1).any()


def test_changing_the_blocks_afterwards_changes_no_mask():
    blocks = torch.ones(2, 2, dtype=torch.bool)
    block_mask = BlockMask.from_blocks(blocks)
    blocks.zero_(), block_mask.blocks.zero_()
    assert block_mask.blocks.all()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: create_block_mask(shifted_band, None, 2, 9, 9), ValueError, "B is None, but mask_mod depends on b"),
        (lambda: create_block_mask(shifted_band, 2, None, 9, 9), ValueError, "H is None, but mask_mod depends on h"),
        (lambda: create_block_mask(causal, None, None, 0, 9), ValueError, "Q_LEN is 0"),
        (lambda: create_block_mask(causal, None, None, 9, 9, "cpu", 48), ValueError, "BLOCK_SIZE is 48"),
        (lambda: create_block_mask(causal, None, None, 9, 9, "cpu", (16, 8)), ValueError, "BLOCK_SIZE is"),
        (lambda: create_block_mask(None, None, None, 9, 9), TypeError, "mask_mod"),
        (lambda: BlockMask.from_blocks(torch.ones(2, 2)), TypeError, "blocks has dtype torch.float32"),
        (lambda: all_blocks(4), ValueError, r"blocks has shape \(4,\)"),
        (lambda: all_blocks(2, 5), ValueError, "Pass seq_lengths"),
        (lambda: BlockMask.from_blocks(torch.ones(1, 1).bool(), 16, 9), TypeError, "seq_lengths is 9"),
        (lambda: strided_block_mask(100, 1, 4, (16, 32)), TypeError, "block_size"),
        (lambda: strided_block_mask(100, 0, 4), ValueError, "local_blocks is 0"),
    ],
)
def test_a_bad_mask_is_refused_by_name(make, error, message):
    with pytest.raises(error, match=message):
        make()


def reading(tensor):
    return lambda score, b, h, q_idx, kv_idx: score + tensor[h]


@pytest.mark.parametrize("call", [dense, varlen, kvcache])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"block_mask": all_blocks(7, 1, 2, 2)}, ValueError, "block_mask is for 7 requests"),
        ({"block_mask": all_blocks(7, 2, 2)}, ValueError, "block_mask is for 7 heads"),
        ({"block_mask": torch.ones(2, 2)}, TypeError, "block_mask has type torch.Tensor"),
        ({"score_mod": reading(torch.zeros(9, device="meta"))}, ValueError, "tensor, which a hook reads, is on meta"),
        ({"score_mod": 3}, TypeError, "score_mod"),
        ({"softmax": "no"}, TypeError, "softmax has type str"),
        ({"softmax": False, "sinks": randn(4)}, ValueError, "sinks is given, but softmax is False"),
    ],
)
def test_a_bad_extension_is_refused_by_name(call, changes, error, message):
    with pytest.raises(error, match=message):
        call(**changes)()


@pytest.mark.parametrize(("leading", "message"), [((1, 3), "B=1, .* Make it with B=2"), ((2, 1), "H=1, .* with H=3")])
def test_a_table_for_one_is_not_shared_by_those_that_its_function_tells_apart(leading, message):
    block_mask, q = create_block_mask(shifted_band, *leading, 64, 64, "cpu", 16), randn(2, 64, 3, 16)
    one = q[: leading[0], :, : leading[1]]
    masked = (
        jitattn.flash_attn_func(one, one, one, **mask)
        for mask in ({"block_mask": block_mask}, {"mask_mod": shifted_band})
    )
    assert torch.equal(*masked)
    with pytest.raises(ValueError, match=message):
        jitattn.flash_attn_func(q, q, q, block_mask=block_mask)


class Documents:
    def __init__(self, device):
        self.ids, self.shift, self.apart = (torch.arange(256, device=device) // 128).int(), 0, True

    def __call__(self, b, h, q_idx, kv_idx):
        same = self.ids[q_idx] == self.ids[kv_idx] + self.shift
        return same if self.apart else ~same


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda mask: mask.mask_mod.ids[64:192].fill_(2), id="a write"),
        pytest.param(lambda mask: setattr(mask.mask_mod, "ids", mask.mask_mod.ids.roll(64)), id="another tensor"),
        pytest.param(lambda mask: setattr(mask.mask_mod, "shift", 1), id="a number"),
        pytest.param(lambda mask: setattr(mask.mask_mod, "apart", False), id="a branch"),
        pytest.param(lambda mask: setattr(mask, "mask_mod", causal), id="another function"),
    ],
)
@pytest.mark.parametrize(
    "backend", [pytest.param(each, id=each.id, marks=each.marks) for each in (INTERPRETER, CUDA, TRITON)], indirect=True
)
def test_a_table_that_is_out_of_date_is_overruled(backend, change, warnings):
    q, k, v = torch.randn(3, 1, 256, 1, 16, dtype=torch.float16, device=backend.device)
    block_mask = create_block_mask(Documents(backend.device), None, None, 256, 256)
    jitattn.flash_attn_func(q, k, v, block_mask=block_mask)
    assert not warnings()

    change(block_mask)
    out = jitattn.flash_attn_func(q, k, v, block_mask=block_mask)
    index = torch.arange(256, device=backend.device)
    visible = block_mask.mask_mod(0, 0, index[:, None], index)
    wanted = scaled_dot_product_attention(*(x[:, :, 0].float() for x in (q, k, v)), visible)
    torch.testing.assert_close(out[:, :, 0].float(), wanted, rtol=2e-3, atol=2e-3)
    assert "has changed since the mask was made" in warnings()[0]


def test_a_mask_is_made_and_used_in_inference_mode():
    with torch.inference_mode():
        q, documents = torch.randn(1, 256, 1, 16), Documents("cpu")
        out = jitattn.flash_attn_func(q, q, q, block_mask=create_block_mask(documents, None, None, 256, 256))
        halves = q.view(2, 128, 1, 16)
        torch.testing.assert_close(out, jitattn.flash_attn_func(halves, halves, halves).view_as(q))


def test_without_a_softmax_there_is_no_lse():
    with pytest.raises(ValueError, match="no LSE"):
        varlen(softmax=False, return_softmax_lse=True)()


def test_a_position_outside_the_blocks_is_an_error():
    q, k = randn(1, 20, 2, 16), randn(1, 20, 2, 16)
    with pytest.raises(IndexError, match="mask_mod reads outside a tensor"):
        jitattn.flash_attn_func(q, k, k, block_mask=all_blocks(1, 1))


@pytest.mark.parametrize(
    ("forced", "named", "served"),
    [
        (None, Backend.CUDA, ["cuda", "triton"]),
        ("cuda", Backend.CUDA, ["cuda", "triton"]),
        ("flash_attn", Backend.CUDA, ["cuda", "triton"]),
        ("triton", Backend.TRITON, ["triton", "triton"]),
    ],
)
def test_the_block_sparse_backend(forced, named, served, pretend):
    prepared = pretend()
    jitattn.configure(backend=forced)
    sparse = jitattn.get_attn_backend(*LAYER, is_blocksparse=True)
    assert (sparse.get_name(), sparse.backend) == ("BLOCKSPARSE", named)
    assert sparse is jitattn.get_attn_backend(*LAYER, True)
    sparse.flash_attn_varlen_func(**varlen().keywords, block_mask=all_blocks(4, 4))
    sparse.flash_attn_with_kvcache(**kvcache().keywords, block_mask=all_blocks(4, 4))
    assert [name.partition("/")[0].replace("sm90", "cuda") for name, _ in prepared] == served
    with pytest.raises(TypeError, match="block_mask is None"):
        sparse.flash_attn_varlen_func(**varlen().keywords)


def test_gradients_reach_a_captured_tensor():
    q, k, v = (torch.randn(1, 9, 2, 16) for _ in range(3))
    bias = torch.randn(2, 9, 9, requires_grad=True)
    ours = jitattn.flash_attn_func(q, k, v, score_mod=lambda score, b, h, q_idx, kv_idx: score + bias[h, q_idx, kv_idx])
    theirs = scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), bias)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), bias) for out in (ours, theirs)))


def test_a_compiled_function_keeps_its_hooks():
    q, gains = randn(1, 9, 2, 16), torch.ones(2)

    def attend(q):
        return jitattn.flash_attn_func(
            q + 1, q, q, score_mod=lambda score, b, h, q_idx, kv_idx: score * gains[h], mask_mod=causal
        )

    compiled = torch.compile(attend, backend="eager")
    for gain in (1.0, -2.0):
        gains.fill_(gain)
        assert torch.equal(compiled(q), attend(q))
