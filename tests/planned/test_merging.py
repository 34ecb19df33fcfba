import math

import pytest
import torch

import jitattn
from tests.planned.batches import Batch, ints
from tests.planned.reference import verify

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def states(count, device="cpu", dtype=torch.float32, level=0.0):
    """In the first token all states are empty, and in the second the first is. An empty state's output is NaN."""
    random = torch.Generator().manual_seed(count)
    v, s = torch.randn(6, count, 3, 8, generator=random), level + 4 * torch.randn(6, count, 3, generator=random)
    s[0], s[1, :1], s[2, 1:] = -math.inf, -math.inf, level - 500
    return v.masked_fill(s.isinf()[..., None], math.nan).to(device, dtype), s.to(device)


def assert_merged(result, v, s):
    logits = s.double() * math.log(2)
    out = (logits.softmax(1).nan_to_num()[..., None] * v.double().nan_to_num()).sum(1)
    torch.testing.assert_close(result, (out.to(v.dtype), (logits.logsumexp(1) / math.log(2)).float()))


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("level", [0.0, 30_000.0, -30_000.0])
def test_merges(device, dtype, level):
    for count in (0, 1, 5):
        v, s = states(count, device, dtype, level)
        assert_merged(jitattn.merge_states(v, s), v, s)
    v, s = states(2, device, dtype, level)
    assert_merged(jitattn.merge_state(v[:, 0], s[:, 0], v[:, 1], s[:, 1]), v, s)
    first = v[:, 0].clone(), s[:, 0].clone()
    assert jitattn.merge_state_in_place(*first, v[:, 1], s[:, 1]) is None
    assert_merged(first, v, s)


@on_each_device
def test_masked_tokens_are_left_alone(device):
    v, s = states(2, device)
    mask, first = torch.tensor([1, 1, 0, 0, 1, 0], device=device).bool(), (v[:, 0].clone(), s[:, 0].clone())
    jitattn.merge_state_in_place(*first, v[:, 1], s[:, 1], mask)
    assert_merged((first[0][mask], first[1][mask]), v[mask], s[mask])
    assert first[0][~mask].equal(v[~mask, 0])
    assert first[1][~mask].equal(s[~mask, 0])


def test_a_state_of_nan_is_not_taken_for_an_empty_one():
    v, s = states(2)
    s[3, 0] = math.nan
    for out, lse in (jitattn.merge_states(v, s), jitattn.merge_state(v[:, 0], s[:, 0], v[:, 1], s[:, 1])):
        assert out[3].isnan().all()
        assert lse[3].isnan().all()


def test_a_prefix_and_its_suffix_merge_into_the_whole(backend):
    batch = Batch(((5, 45),), backend.device)
    q, k, v = batch.inputs("ragged")
    prefix = batch.planned("ragged", kv_indptr=ints([0, 40])).run_return_lse(q, k, v)
    suffix = batch.planned("ragged", kv_indptr=ints([40, 45]), causal=True).run_return_lse(q, k, v)
    verify(batch, jitattn.merge_state(*prefix, *suffix), causal=True)


def test_bad_input():
    v, s = (each[:, 0] for each in states(1))
    with pytest.raises(ValueError, match=r"s_a has shape \(3, 6\), but must be \(6, 3\)\. The FlashAttention-style"):
        jitattn.merge_state(v, s.T, v, s)
    with pytest.raises(ValueError, match=r"v_b has shape \(1, 3, 8\)"):
        jitattn.merge_state(v, s, v[:1], s)
    with pytest.raises(TypeError, match=r"s_other has dtype torch\.float16"):
        jitattn.merge_state_in_place(v, s, v, s.half())
    with pytest.raises(ValueError, match=r"mask has shape \(1,\)"):
        jitattn.merge_state_in_place(v, s, v, s, torch.tensor([True]))
    with pytest.raises(ValueError, match=r"v has shape \(6, 3, 8\), but must be \(tokens, states, heads, dim\)"):
        jitattn.merge_states(v, s)
