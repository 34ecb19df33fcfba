"""The MLA wrapper."""

import math
from types import SimpleNamespace

import pytest
import torch

from tests.api.wrappers.batches import FP8, MLA, ints, latent_arguments, latent_batch, latent_inputs, workspace
from tests.api.wrappers.reference import verify

LENGTHS = ((1, 70), (3, 20), (1, 0))
SIZES = {"num_heads": 16, "head_dim_ckv": 512, "head_dim_kpe": 64, "page_size": 16, "q_data_type": torch.float16}
SETTINGS = {"causal": True, "sm_scale": 0.04}


def planned(batch, **settings):
    wrapper = MLA(workspace(batch.device))
    wrapper.plan(*latent_arguments(batch, **settings))
    return wrapper


@pytest.mark.parametrize(("causal", "page_size"), [(True, 16), (False, 1)])
def test_results(backend, causal, page_size):
    batch = latent_batch(LENGTHS, backend.device, page_size=page_size)
    verify(
        batch, planned(batch, causal=causal).run(*latent_inputs(batch), return_lse=True), causal=causal, sm_scale=0.04
    )


@pytest.mark.parametrize("joined", [False, True])
def test_query_and_cache_as_pairs_or_joined(joined):
    batch = latent_batch(LENGTHS, "cpu")
    inputs = latent_inputs(batch)
    query, cache = (torch.cat(pair, -1) if joined else pair for pair in (inputs[:2], inputs[2:]))
    out, lse = planned(batch).run(query=query, kv_cache=cache, return_lse=True, return_lse_base_on_e=True)
    verify(batch, (out, lse / math.log(2)), **SETTINGS)


@pytest.mark.parametrize("form", ["list", "table"])
def test_metadata(form):
    batch = latent_batch(LENGTHS, "cpu")
    pages = batch.indices.split(batch.page_indptr.diff().tolist())
    table = torch.nn.utils.rnn.pad_sequence(pages, batch_first=True, padding_value=-1)
    fields = {"cum_seq_lens_q": batch.qo_indptr, "block_tables": table, "seq_lens": ints(batch.keys)}
    if form == "list":
        fields = dict(
            zip(("qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr"), latent_arguments(batch), strict=False)
        )
    for given in (fields, {"metadata": SimpleNamespace(**fields)}):
        wrapper = MLA(workspace())
        wrapper.plan(**given, **SIZES, **SETTINGS)
        verify(batch, wrapper.run(*latent_inputs(batch)), **SETTINGS)


def test_each_part_of_an_fp8_cache_has_its_scale():
    batch = latent_batch(LENGTHS, "cpu", kv_dtype=FP8)
    result = planned(batch).run(*latent_inputs(batch), return_lse=True, ckv_scale=0.5, kpe_scale=2.0)
    verify(batch, result, k_scale=2.0, v_scale=0.5, **SETTINGS)


@pytest.mark.parametrize(("given", "missing"), [((), "ckv"), (("kpe_scale",), "ckv"), (("ckv_scale",), "kpe")])
def test_an_fp8_cache_needs_both_scales(given, missing):
    batch = latent_batch(LENGTHS, "cpu", kv_dtype=FP8)
    wrapper, inputs = planned(batch), latent_inputs(batch)
    verify(batch, wrapper.run(*inputs, ckv_scale=1.0, kpe_scale=1.0), **SETTINGS)
    with pytest.raises(ValueError, match=f"{missing}_scale is None, but an fp8 cache"):
        wrapper.run(*inputs, **dict.fromkeys(given, 1.0))


@pytest.mark.parametrize(("cache", "scales"), [({}, {}), ({"kv_dtype": FP8}, {"ckv_scale": 1.0})], ids=["16", "fp8"])
def test_no_positional_part(cache, scales):
    batch = latent_batch(LENGTHS, "cpu", head_dim=0, **cache)
    verify(batch, planned(batch).run(*latent_inputs(batch), return_lse=True, **scales), **SETTINGS)


def test_bad_input():
    batch = latent_batch(LENGTHS, "cpu")
    wrapper, arguments, (q_nope, q_pe, ckv, kpe) = planned(batch), latent_arguments(batch), latent_inputs(batch)
    with pytest.raises(ValueError, match=r"kv_len_arr\[1\] is 33, but must be from 0 to 32"):
        wrapper.plan(*arguments[:3], ints([70, 33, 0]), *arguments[4:])
    with pytest.raises(TypeError, match="sm_scale"):
        wrapper.plan(*latent_arguments(batch, sm_scale=None))
    with pytest.raises(ValueError, match=r"q_pe has shape \(5, 16, 512\)"):
        wrapper.run(q_pe, q_nope, ckv, kpe)
    with pytest.raises(ValueError, match="kpe_cache has shape"):
        wrapper.run(q_nope, q_pe, ckv, kpe[:, :8])
    with pytest.raises(TypeError, match="both query and its parts"):
        wrapper.run(q_nope, q_pe, ckv, kpe, query=(q_nope, q_pe))
    for name, value in (("ckv_scale", 2.0), ("bmm2_scale", 0.0), ("o_scale", 2.0), ("page_table", batch.indices)):
        with pytest.raises(NotImplementedError, match=name):
            wrapper.run(q_nope, q_pe, ckv, kpe, **{name: value})
    wrapper.plan(*arguments, lse_mode="basee")
    with pytest.raises(ValueError, match="lse_mode is 'basee'"):
        wrapper.run(q_nope, q_pe, ckv, kpe, return_lse=True)
