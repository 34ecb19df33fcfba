"""Each mistake names its argument, and leaves the plan and the results as they were."""

import inspect

import pytest
import torch

from tests.api.wrappers.batches import (
    DECODES,
    FP8,
    MLA,
    PAGED,
    WRAPPERS,
    Batch,
    ints,
    latent_arguments,
    latent_batch,
    workspace,
)
from tests.api.wrappers.reference import verify

LENGTHS = ((3, 20), (2, 16))
BITS = torch.ones(92, dtype=torch.bool)

BAD_PLANS = [
    ({"qo_indptr": ints([0, 5, 3])}, ValueError, "qo_indptr falls from 5 to 3 at entry 2"),
    ({"qo_indptr": ints([1, 3, 5])}, ValueError, "qo_indptr starts at 1"),
    ({"qo_indptr": ints([])}, ValueError, "qo_indptr is empty"),
    ({"qo_indptr": [0, 3, 5]}, TypeError, "qo_indptr has type list"),
    ({"qo_indptr": torch.tensor([0.0, 3, 5])}, TypeError, "qo_indptr has dtype torch.float32"),
    ({"qo_indptr": torch.tensor([0, 3, 2**32 + 5])}, ValueError, "qo_indptr runs from 0 to 4294967301"),
    ({"qo_indptr": ints([[0, 3, 5]])}, ValueError, "qo_indptr has shape .* one axis"),
    ({"paged_kv_indptr": ints([0, 2, 1])}, ValueError, "paged_kv_indptr falls"),
    ({"paged_kv_indptr": ints([-1, 1, 2])}, ValueError, "paged_kv_indptr runs from -1"),
    ({"paged_kv_indptr": ints([0, 2])}, ValueError, r"paged_kv_indptr has shape \(2,\), but must be \(3,\)"),
    ({"paged_kv_indptr": ints([0, 2**28, 2**28])}, ValueError, "a request has 4294967284 tokens"),
    ({"paged_kv_indices": ints([0, 1])}, ValueError, "paged_kv_indices has 2 entries, but paged_kv_indptr ends at 3"),
    ({"paged_kv_last_page_len": ints([4, 0])}, ValueError, r"last_page_len\[1\] is 0, but must be from 1"),
    ({"paged_kv_last_page_len": ints([17, 1])}, ValueError, r"last_page_len\[0\] is 17"),
    ({"paged_kv_last_page_len": ints([4])}, ValueError, "paged_kv_last_page_len has shape"),
    ({"seq_lens": ints([20, 17])}, ValueError, r"seq_lens\[1\] is 17, but must be from 0 to 16"),
    ({"seq_lens": ints([-1, 1])}, ValueError, r"seq_lens\[0\] is -1"),
    ({"seq_lens_q": ints([2, 2])}, NotImplementedError, "seq_lens_q is not the differences of qo_indptr"),
    ({"num_qo_heads": 3}, ValueError, "num_qo_heads is 3, but must be a multiple of num_kv_heads, 2"),
    ({"page_size": 0}, ValueError, "page_size is 0"),
    ({"pos_encoding_mode": "ROPE"}, ValueError, "pos_encoding_mode is 'ROPE'"),
    ({"sm_scale": float("nan")}, ValueError, "sm_scale is nan"),
    ({"logits_soft_cap": -1.0}, ValueError, "logits_soft_cap is -1.0"),
    ({"window_left": 1.5}, TypeError, "window_left is 1.5"),
    ({"causal": "no"}, TypeError, "causal has type str"),
    ({"q_data_type": "half-float"}, TypeError, "q_data_type is 'half-float'"),
    ({"kv_data_type": torch.float8_e5m2}, TypeError, "kv_data_type is torch.float8_e5m2"),
    ({"kv_data_type": torch.bfloat16}, TypeError, "kv_data_type is torch.bfloat16"),
    ({"o_data_type": FP8}, NotImplementedError, "o_data_type is torch.float8_e4m3fn"),
    ({"custom_mask": BITS[:-1]}, ValueError, "custom_mask has 91 entries, but the lengths call for 92"),
    ({"custom_mask": BITS.repeat(2)}, ValueError, "custom_mask has 184 entries"),
    ({"custom_mask": BITS.float()}, TypeError, "custom_mask has dtype torch.float32"),
    ({"packed_custom_mask": BITS.byte()}, ValueError, "packed_custom_mask has 92 entries, but the lengths call for 12"),
    ({"packed_custom_mask": BITS[:12]}, TypeError, "packed_custom_mask has dtype torch.bool"),
    ({"casual": True}, TypeError, "unexpected keyword argument 'casual'"),
]

Q, CACHE = Batch(LENGTHS).inputs("paged")

BAD_RUNS = [
    ({"q": Q[:4]}, ValueError, r"q has shape \(4, 4, 64\) .* the plan is for \(5, 4, 64\)"),
    ({"q": Q.repeat(2, 1, 1)}, ValueError, r"q has shape \(10, 4, 64\)"),
    ({"q": Q[:, :2]}, ValueError, r"q has shape \(5, 2, 64\)"),
    ({"q": Q[None]}, ValueError, r"q has shape \(1, 5, 4, 64\)"),
    ({"q": Q.bfloat16()}, TypeError, "q has dtype torch.bfloat16, but the plan is for torch.float16. Pass q_data_type"),
    ({"q": Q.to("meta")}, ValueError, "q is on meta"),
    ({"q": None}, TypeError, "q has type NoneType"),
    ({"paged_kv_cache": CACHE.transpose(2, 3)}, ValueError, r"K has shape \(6, 2, 16, 64\) .* Check the layout"),
    ({"paged_kv_cache": CACHE[:, :, :8]}, ValueError, r"the plan is for \(any, 16, 2, 64\)"),
    ({"paged_kv_cache": CACHE[:, :1]}, ValueError, r"must be \(pages, 2, page_size, heads, dim\)"),
    ({"paged_kv_cache": (CACHE[:, 0], CACHE[:, 1, ..., :32])}, ValueError, "V has shape"),
    ({"paged_kv_cache": CACHE.to(FP8)}, TypeError, "Pass kv_data_type"),
    ({"paged_kv_cache": None}, TypeError, "paged_kv_cache has type NoneType"),
    ({"lse": torch.empty(4, 5)}, ValueError, r"lse has shape \(4, 5\)"),
    ({"lse": torch.empty(5, 4).half()}, TypeError, "lse has dtype torch.float16"),
    ({"lse": torch.empty(8).as_strided((5, 4), (1, 1))}, ValueError, "lse has strides"),
    ({"return_lse": True, "lse_base": "e"}, ValueError, "lse_base is 'e'"),
    ({"return_lse": True, "softmax": False}, ValueError, "no LSE"),
    ({"k_scale": torch.ones(2)}, TypeError, "k_scale is a tensor"),
    ({"v_scale": float("inf")}, ValueError, "v_scale is inf"),
    ({"k_rope_offset": ints([0, 0])}, ValueError, "k_rope_offset is given, but pos_encoding_mode is 'NONE'"),
    ({"causal": True}, TypeError, "unexpected keyword argument 'causal'"),
]


@pytest.mark.parametrize(("given", "error", "complaint"), BAD_PLANS, ids=[case[2] for case in BAD_PLANS])
def test_a_bad_plan(given, error, complaint):
    batch = Batch(LENGTHS)
    wrapper = batch.planned("paged", causal=True)
    with pytest.raises(error, match=complaint):
        batch.planned("paged", wrapper, **given)
    verify(batch, wrapper.run(Q, CACHE), causal=True)


@pytest.mark.parametrize(("given", "error", "complaint"), BAD_RUNS, ids=[case[2] for case in BAD_RUNS])
def test_a_bad_run(given, error, complaint):
    wrapper, out = Batch(LENGTHS).planned("paged"), torch.empty_like(Q)
    wrapper.run(Q, CACHE, out=out)
    with pytest.raises(error, match=complaint):
        wrapper.run(**{"q": Q, "paged_kv_cache": CACHE, "out": out.zero_()} | given)
    assert not out.any()


@pytest.mark.parametrize("wrapper", [*WRAPPERS.values(), MLA])
def test_a_run_before_any_plan(wrapper):
    with pytest.raises(RuntimeError, match="Call plan first"):
        wrapper(workspace()).run(*(Q, Q, Q) if wrapper is WRAPPERS["ragged"] else (Q, CACHE))


def test_tensors_that_suited_one_plan_are_checked_against_the_next():
    batch = Batch(LENGTHS)
    wrapper, inputs = batch.planned("ragged"), batch.inputs("ragged")
    wrapper.run(*inputs)
    for changed, complaint in (
        ({"kv_indptr": ints([0, 20, 37])}, r"k has shape \(36, 2, 64\) .* \(37 or more, 2, 64\)"),
        ({"qo_indptr": ints([0, 3, 6])}, "q has shape"),
        ({"num_kv_heads": 1}, "k has shape"),
        ({"q_data_type": "bfloat16", "kv_data_type": None}, "q has dtype"),
    ):
        with pytest.raises((TypeError, ValueError), match=complaint):
            batch.planned("ragged", wrapper, **changed).run(*inputs)


def test_other_mistakes():
    with pytest.raises(ValueError, match="kv_layout is 'nhd'"):
        PAGED(workspace(), "nhd")
    with pytest.raises(TypeError, match="float_workspace_buffer has type NoneType"):
        PAGED(None)
    batch = Batch(DECODES, kv_dtype=FP8)
    wrapper, inputs = batch.planned("decode"), batch.inputs("decode")
    with pytest.raises(ValueError, match="q_len_per_req is 2"):
        wrapper.run(*inputs, q_len_per_req=2)
    with pytest.raises(ValueError, match=r"k_scale has shape \(2,\), but must be one number, or \(4, 2\)"):
        wrapper.run(*inputs, k_scale=torch.ones(2))
    with pytest.raises(NotImplementedError, match="3 extra positional arguments"):
        wrapper.run(*inputs, 1.0, 1.0, 1.0)


@pytest.mark.parametrize("kind", ["paged", "decode"])
def test_block_tables_may_repeat_the_indices_but_not_replace_them(kind):
    batch = Batch(((1, 20), (1, 32)))
    table = batch.indices.view(2, 2)
    verify(batch, batch.run(kind, block_tables=table))
    with pytest.raises(NotImplementedError, match="block_tables"):
        batch.planned(kind, WRAPPERS[kind](workspace(), backend="trtllm-gen"), block_tables=table)


def test_mla_takes_one_form_of_the_batch():
    with pytest.raises(TypeError, match=r"Got some of qo_indptr, .* seq_lens\. Pass one form alone"):
        MLA(workspace()).plan(*latent_arguments(latent_batch(((1, 9),), "cpu")), seq_lens=ints([3]))


UNSERVED = {
    **dict.fromkeys(("prefix_len_ptr", "token_pos_in_items_ptr", "max_item_len_ptr"), ints([0])),
    **dict.fromkeys(("v_indptr", "o_indptr", "kv_cache_sf"), ints([0])),
    **dict.fromkeys(("variant_owns_mask", "use_token_head_sf", "v_sf_swizzled", "uses_spcompress"), True),
    **dict.fromkeys(("o_scale", "skip_softmax_threshold_scale_factor", "window_right"), 2),
    "jit_args": ["variant"],
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_what_is_not_served_raises_by_name(kind):
    batch, wrapper = Batch(DECODES), WRAPPERS[kind]
    for function, call in (
        (wrapper, lambda **given: wrapper(workspace(), **given)),
        (wrapper.plan, lambda **given: batch.planned(kind, **given)),
        (wrapper.run, lambda **given: batch.planned(kind).run(*batch.inputs(kind), **given)),
    ):
        names = UNSERVED.keys() & inspect.signature(function).parameters
        assert names
        for name in names:
            with pytest.raises(NotImplementedError, match=name):
                call(**{name: UNSERVED[name]})
