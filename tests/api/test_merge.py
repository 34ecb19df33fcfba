import math
from unittest import mock

import pytest
import torch

import jitattn
from jitattn.core.variant import Variant
from jitattn.families.registry import recipes_for
from jitattn.runtime import kernel
from tests.api.wrappers.batches import Batch, ints
from tests.api.wrappers.reference import verify
from tests.support.backends import EMULATED_AMPERE, EMULATED_SM80, INTERPRETER, ON_GPU, TORCH

on_each_backend = pytest.mark.parametrize(
    "backend",
    [pytest.param(each, id=each.id, marks=each.marks) for each in (TORCH, INTERPRETER, EMULATED_AMPERE, *ON_GPU)],
    indirect=True,
)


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


@on_each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("level", [0.0, 30_000.0, -30_000.0])
def test_merges(backend, dtype, level):
    device = backend.device
    for count in (0, 1, 5):
        v, s = states(count, device, dtype, level)
        assert_merged(jitattn.merge_states(v, s), v, s)
    v, s = states(2, device, dtype, level)
    assert_merged(jitattn.merge_state(v[:, 0], s[:, 0], v[:, 1], s[:, 1]), v, s)
    first = v[:, 0].clone(), s[:, 0].clone()
    assert jitattn.merge_state_in_place(*first, v[:, 1], s[:, 1]) is None
    assert_merged(first, v, s)


@on_each_backend
def test_masked_tokens_are_left_alone(backend):
    device = backend.device
    v, s = states(2, device, torch.float16)
    mask, first = torch.tensor([1, 1, 0, 0, 1, 0], device=device).bool(), (v[:, 0].clone(), s[:, 0].clone())
    jitattn.merge_state_in_place(*first, v[:, 1], s[:, 1], mask)
    assert_merged((first[0][mask], first[1][mask]), v[mask], s[mask])
    assert first[0][~mask].view(torch.int16).equal(v[~mask, 0].view(torch.int16))
    assert first[1][~mask].equal(s[~mask, 0])


@on_each_backend
@pytest.mark.parametrize("dim", [4, 72, 512])
def test_views_and_any_head_size(backend, dim):
    v, s = torch.randn(3, 11, 2, dim + 8).to(backend.device, torch.float16), torch.randn(2, 3, 11).to(backend.device)
    s = s.permute(2, 0, 1)
    for first in (0, 1, 8):
        cut = v.permute(1, 2, 0, 3)[..., first : first + dim]
        assert_merged(jitattn.merge_states(cut, s), cut, s)
        assert_merged(jitattn.merge_state(cut[:, 0], s[:, 0], cut[:, 1], s[:, 1]), cut, s)


@pytest.mark.parametrize("backend", [EMULATED_SM80, EMULATED_AMPERE], indirect=True)
def test_a_merge_is_one_kernel_that_warm_up_builds(backend, monkeypatch):
    monkeypatch.setattr(kernel, "load", load := mock.Mock(wraps=kernel.load))
    monkeypatch.setattr("jitattn.families.torch.merge.merge", None)
    v, s = states(2, dtype=torch.float16)
    assert_merged(jitattn.merge_states(v, s), v, s)
    [(recipe, _)] = [call.args for call in load.call_args_list]
    assert recipe in recipes_for(Variant("float16", "float16", 64, 64), "sm_80", (jitattn.Backend(backend.name),))


def test_gradients_and_compiling():
    v, s = (each[3:].clone().requires_grad_() for each in states(2))
    expected = ((s * math.log(2)).softmax(1)[..., None] * v).sum(1)
    for merge in (jitattn.merge_states, torch.compile(jitattn.merge_states, backend="aot_eager", fullgraph=True)):
        gradients = (torch.autograd.grad(out.sum(), (v, s), retain_graph=True) for out in (merge(v, s)[0], expected))
        torch.testing.assert_close(*gradients)


@on_each_backend
def test_a_state_of_nan_is_not_taken_for_an_empty_one(backend):
    v, s = states(2, backend.device, torch.float16)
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
