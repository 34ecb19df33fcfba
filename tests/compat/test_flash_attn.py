"""FlashAttention-2's, FlashAttention-3's and FlashMLA's interfaces, called by position, against their formulas."""

import pytest
import torch

import jitattn
from jitattn.compat import flash_attn as fa2
from jitattn.compat import flash_attn_interface as fa3
from jitattn.compat import flash_mla
from jitattn.compat.flash_attn.bert_padding import pad_input, unpad_input
from jitattn.compat.flash_attn.layers.rotary import apply_rotary_emb


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


def randn(*shape):
    return torch.randn(shape).bfloat16()


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def expected(q, k, v, scale=None, left=-1, right=-1, softcap=0.0, slopes=None):
    """Takes ([batch,] tokens, heads, dim). The last query faces the last key."""
    k, v = (each.float().repeat_interleave(q.shape[-2] // each.shape[-2], -2) for each in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q.float(), k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    ahead = torch.arange(k.shape[-3]) - torch.arange(k.shape[-3] - q.shape[-3], k.shape[-3])[:, None]
    scores = scores if slopes is None else scores - slopes[:, None, None] * ahead.abs()
    scores = scores.masked_fill((left >= 0) & (ahead < -left) | (right >= 0) & (ahead > right), -torch.inf)
    return torch.einsum("...hqk,...khd->...qhd", scores.softmax(-1).nan_to_num(), v), scores.logsumexp(-1)


def assert_close(got, want):
    for one, other in zip(got, want, strict=True):
        torch.testing.assert_close(one.float(), other, rtol=0.02, atol=0.02)


def with_their_lse(out, lse):
    return out, lse.masked_fill(lse == -torch.inf, torch.inf)


@pytest.mark.parametrize(("queries", "keys"), [(40, 40), (1, 700), (70, 30)])
def test_version_2_dense(device, queries, keys):
    q, kv, slopes = randn(2, queries, 4, 64), randn(2, keys, 2, 2, 64), torch.rand(4)
    want = with_their_lse(*expected(q, *kv.unbind(2), 0.2, 20, 0, 5.0, slopes))
    rest = 0.0, 0.2, True, (20, 7), 5.0, slopes, True
    for function, tensors in ((fa2.flash_attn_func, (q, *kv.unbind(2))), (fa2.flash_attn_kvpacked_func, (q, kv))):
        *got, dropout_mask = function(*tensors, *rest, True)
        assert_close(got, want)
        assert dropout_mask.numel() == 0
        assert torch.equal(function(*tensors, *rest), got[0])


def test_version_2_packed(device):
    qkv, mask = randn(3, 40, 3, 2, 64), torch.arange(40) < ints(40, 0, 17)[:, None]
    tokens, indices, offsets, longest, used = unpad_input(qkv, mask)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 40, 40, 57], 40, [40, 0, 17])
    out, lse, _ = fa2.flash_attn_varlen_qkvpacked_func(
        tokens, offsets, longest, 0.0, None, True, return_attn_probs=True
    )
    padded = pad_input(out, indices, 3, 40)
    assert_close((padded[2, :17], lse[:, 40:]), expected(*qkv[2, :17].unbind(1), right=0))
    assert not padded[~mask].any()
    assert_close([fa2.flash_attn_qkvpacked_func(qkv, 0.0, None, True)[0]], [padded[0].float()])
    lengths = offsets, offsets.clone(), longest, longest
    assert torch.equal(fa2.flash_attn_varlen_kvpacked_func(tokens[:, 0], tokens[:, 1:], *lengths, causal=True), out)


def test_version_2_over_pages(device):
    q, pool, table = randn(2, 4, 64), randn(2, 4, 16, 2, 64), ints((3, 1), (0, 2))
    out, lse, _ = fa2.flash_attn_varlen_func(
        q, *pool, ints(0, 1, 2), ints(0, 20, 20), 1, 20, 0.0, None, False, (-1, -1), 0.0, None, False, True, table
    )
    assert_close((out[:1], lse[:, :1]), expected(q[:1], *pool[:, table[0]].flatten(1, 2)[:, :20]))
    assert (out[1].any().item(), lse[:, 1].tolist()) == (False, [torch.inf] * 4)


@pytest.mark.parametrize("interleaved", [False, True])
def test_version_2_appends_and_rotates_as_its_own_rotary_function_does(device, interleaved):
    q, (k, v), pool, table = randn(2, 3, 4, 64), randn(2, 2, 3, 2, 64), randn(2, 4, 16, 2, 64), ints((3, 1), (0, 2))
    angles, lengths = torch.rand(32, 16) * 6, ints(15, 2)
    tables = angles.cos().bfloat16(), angles.sin().bfloat16()
    got = fa2.flash_attn_with_kvcache(
        q, *pool, k, v, *tables, lengths, None, None, table, None, True, (-1, -1), 0.0, interleaved, None, 0, True
    )
    q, k = (apply_rotary_emb(each, *tables, interleaved, False, lengths) for each in (q, k))
    keys, values = pool[:, table[0]].flatten(1, 2)[:, :18]
    assert_close((keys[15:], values[15:]), (k[0].float(), v[0].float()))
    assert_close((got[0][0], got[1][0]), expected(q[0], keys, values, right=0))


def test_packed_tokens_are_rotated_from_their_requests_start():
    x, cos, sin = torch.randn(2, 3, 2, 8), torch.randn(5, 2), torch.randn(5, 2)
    dense = apply_rotary_emb(x, cos, sin, seqlen_offsets=ints(0, 3))
    packed = x.flatten(0, 1).clone()
    assert apply_rotary_emb(packed, cos, sin, False, True, ints(0, 3), ints(0, 3, 6), 3) is packed
    assert torch.equal(packed, dense.flatten(0, 1))
    torch.testing.assert_close(dense[1, 1, :, :2], x[1, 1, :, :2] * cos[4] - x[1, 1, :, 2:4] * sin[4])
    assert torch.equal(dense[..., 4:], x[..., 4:])
    assert torch.equal(dense[1, 2], x[1, 2])  # past the tables


def test_gradients_reach_a_padded_batch():
    qkv, mask = torch.randn(2, 6, 3, 2, 16, requires_grad=True), torch.arange(6) < ints(6, 4)[:, None]
    tokens, indices, offsets, longest, _ = unpad_input(qkv, mask)
    out = pad_input(fa2.flash_attn_varlen_qkvpacked_func(tokens, offsets, longest), indices, 2, 6)
    want = expected(*qkv[1, :4].unbind(1))[0]
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), qkv) for each in (out[1, :4], want)))


def test_version_3(device):
    qkv = randn(2, 40, 8, 64)
    q, k, v = qkv.split((4, 2, 2), 2)
    rest = None, None, None, (20, -1), 0, 5.0
    got = fa3.flash_attn_func(q, k, v, 0.2, True, None, *rest, 1, None, False, 0, True)
    assert_close(got, expected(q, k, v, 0.2, 20, 0, 5.0))
    assert_close(
        fa3.flash_attn_qkvpacked_func(qkv, 0.2, True, *rest, False, 4, 0, True), [each.float() for each in got]
    )
    offsets = ints(0, 40, 80)
    packed = (*(each.flatten(0, 1) for each in (q, k, v)), offsets, offsets, 40, 40, None, ints(40, 30))
    out, lse = fa3.flash_attn_varlen_func(*packed, 0.0, False, return_attn_probs=True)
    assert_close((out[40:], lse[:, 40:]), expected(q[1], k[1, :30], v[1, :30], 0.0))
    with pytest.raises(ValueError, match="num_heads_q is 3"):
        fa3.flash_attn_qkvpacked_func(qkv, num_heads_q=3)


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_combining_splits_gives_attention_over_all_keys(device, dtype):
    q, k, v = randn(2, 5, 4, 64), randn(2, 30, 2, 64), randn(2, 30, 2, 64)
    parts = [expected(q, k[:, keys], v[:, keys]) for keys in (slice(9), slice(0), slice(9, 30))]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    out, lse = fa3.flash_attn_combine(outs, lses.mT, None, dtype)
    want = expected(q, k, v)
    torch.testing.assert_close((out, lse.mT), (want[0].to(dtype), want[1]))
    assert fa3.flash_attn_combine(outs, lses.mT, given := torch.empty_like(out))[0] is given
    assert torch.equal(given, out)


def test_flash_mla(device):
    q, cache, table = randn(2, 2, 16, 576), randn(4, 64, 1, 576), ints((3, 1), (0, 2))
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, cache, table, ints(100, 1), 512, *flash_mla.get_mla_metadata(), None, True
    )
    for request, length in enumerate((100, 1)):
        keys = cache[table[request]].flatten(0, 1)[:length]
        assert_close(
            (out[request], lse[request]), with_their_lse(*expected(q[request], keys, keys[..., :512], right=0))
        )
    with pytest.raises(NotImplementedError, match=r"flash_mla_with_kvcache got topk_length without indices"):
        flash_mla.flash_mla_with_kvcache(q, cache, table, ints(100, 1), 512, None, topk_length=ints(1, 1))


def test_a_call_gets_the_kernel_and_the_tensors_of_jitattns_own(pretend, monkeypatch):
    from tests.support.families import change

    pretend()
    seen = []
    change(monkeypatch, "sm90/prefill", steps=lambda problem: (lambda tensors: seen.append((problem, tensors)),))
    qkv = randn(2, 40, 3, 2, 64)
    jitattn.flash_attn_func(*qkv.unbind(2), causal=True)
    for function in (fa2.flash_attn_qkvpacked_func, fa3.flash_attn_qkvpacked_func):
        jitattn.configure()
        function(qkv, causal=True)
    assert [problem for problem, _ in seen] == [seen[0][0]] * 3
    assert {(each.q.data_ptr(), each.k.data_ptr(), each.v.data_ptr()) for _, each in seen} == {
        tuple(each.data_ptr() for each in qkv.unbind(2))
    }


@pytest.mark.parametrize("name", [name for name in fa2.__all__ if "kvcache" not in name])
def test_dropout_is_served_but_its_mask_is_refused(name):
    x, offsets, is_packed = torch.ones(1, 4, 3, 2, 16), ints(0, 4), "varlen" in name
    q, k, v = x.unbind(2)
    tensors = [x] if "qkv" in name else [q, x[:, :, 1:]] if "kvpacked" in name else [q, k, v]
    lengths = () if not is_packed else (offsets, 4) if "qkv" in name else (offsets, offsets, 4, 4)
    arguments = [*(each[0] if is_packed else each for each in tensors), *lengths, 1.0]
    assert not getattr(fa2, name)(*arguments).any()
    with pytest.raises(NotImplementedError, match=r"return_attn_probs with dropout_p=1\.0"):
        getattr(fa2, name)(*arguments, return_attn_probs=True)
