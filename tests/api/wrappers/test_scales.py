"""fp8 scales by position and for each query head, sinks over ragged keys, and offsets past the batch."""

import pytest
import torch

from tests.api.wrappers.batches import DECODES, FP8, SHORT, Batch, ints
from tests.api.wrappers.marks import emulated_cuda, not_interpreted
from tests.api.wrappers.reference import verify

Q, K, V = torch.tensor([0.5, 1.0, 2.0, 0.25]), torch.tensor([0.5, 1.0]), torch.tensor([2.0, 1.0])


def check_head_scales(device, kind, **settings):
    batch = Batch(DECODES if kind == "decode" else SHORT, device, dtype=FP8)
    result = batch.planned(kind, **settings).run_return_lse(*batch.inputs(kind), *(s.to(device) for s in (Q, K, V)))
    verify(batch, result, q_scale=Q[:, None], k_scale=K, v_scale=V, **settings)


@not_interpreted
@pytest.mark.parametrize("kind", ["ragged", "paged", "decode"])
def test_scales_for_each_head_by_position(backend, kind):
    check_head_scales(backend.device, kind)


@not_interpreted
def test_a_heads_scale_comes_before_the_cap_and_alibi(backend):
    check_head_scales(backend.device, "ragged", causal=True, logits_soft_cap=1.5, pos_encoding_mode="ALIBI")


@emulated_cuda
def test_so_it_does_in_a_kernel(backend):
    check_head_scales("cpu", "decode", logits_soft_cap=1.5)


@not_interpreted
def test_a_16_bit_cache_takes_scales_in_tensors(backend):
    batch, scales = Batch(device=backend.device), {"k_scale": 0.5, "v_scale": 2.0}
    given = {name: torch.tensor(scale, device=backend.device) for name, scale in scales.items()}
    verify(batch, batch.planned("paged").run_return_lse(*batch.inputs("paged"), **given), **scales)


def test_a_scale_is_given_once():
    batch = Batch(dtype=FP8)
    with pytest.raises(TypeError, match="both by position and as k_scale"):
        batch.planned("ragged").run(*batch.inputs("ragged"), Q, K, V, k_scale=2.0)


@not_interpreted
def test_sinks_over_ragged_keys(backend):
    batch, sinks = Batch(device=backend.device), torch.arange(4.0, device=backend.device)
    verify(batch, batch.planned("ragged").run_return_lse(*batch.inputs("ragged"), sinks=sinks), sinks=sinks)


@pytest.mark.parametrize(
    ("kind", "name"), [("ragged", "kv_indptr"), ("paged", "paged_kv_indptr"), ("decode", "indptr")]
)
def test_offsets_past_the_batch_are_ignored(kind, name):
    batch = Batch(DECODES)
    verify(batch, batch.run(kind, **{name: torch.cat((batch.arguments(kind)[name], ints([-5, 0])))}))
