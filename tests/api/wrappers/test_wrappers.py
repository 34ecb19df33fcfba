"""Results of the prefill and decode wrappers."""

import math

import pytest
import torch

import jitattn
from tests.api.wrappers.batches import DECODE, DECODES, FP8, PAGED, RAGGED, Batch, ints, workspace
from tests.api.wrappers.marks import not_interpreted, skip_unserved
from tests.api.wrappers.reference import verify

SETTINGS = {
    "full": {},
    "window": {"window_left": 3},
    "causal_window": {"causal": True, "window_left": 0},
    "cap": {"causal": True, "logits_soft_cap": 1.5, "sm_scale": 0.3},
    "zero_scale": {"causal": True, "sm_scale": 0.0},
    "rope": {"causal": True, "pos_encoding_mode": "ROPE_LLAMA", "rope_theta": 500.0, "rope_scale": 2.0},
    "causal_alibi": {"causal": True, "pos_encoding_mode": "ALIBI", "logits_soft_cap": 1.5},
    "signed_alibi": {"pos_encoding_mode": "ALIBI"},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings(backend, lengths, name):
    skip_unserved(backend, **SETTINGS[name])
    batch = Batch(lengths, backend.device, heads=6)  # the slopes of six heads take both of their formulas
    verify(batch, batch.run("paged", **SETTINGS[name]), **SETTINGS[name])


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("kind", ["ragged", "paged", "decode"])
def test_layouts(backend, lengths, kind, layout):
    batch = Batch(DECODES if kind == "decode" else lengths, backend.device, layout=layout, dtype=torch.bfloat16)
    verify(batch, batch.run(kind, **{} if kind == "decode" else {"causal": True}), causal=True)


@not_interpreted
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize(("page_size", "form"), [(1, "no_axis"), (1, "pair_no_axis"), (2, "whole"), (19, "pair")])
def test_forms_of_the_cache(backend, lengths, layout, page_size, form):
    """With 2 heads and pages of 2, only `kv_layout` tells the axes apart."""
    batch = Batch(lengths, backend.device, page_size=page_size, layout=layout)
    axis = -3 if layout == "NHD" else -2
    forms = {
        "whole": batch.cache(),
        "pair": batch.pair(),
        "no_axis": batch.cache().squeeze(axis),
        "pair_no_axis": [half.squeeze(axis) for half in batch.pair()],
    }
    verify(batch, batch.planned("paged", causal=True).run(batch.q(), forms[form]), causal=True)


@not_interpreted
@pytest.mark.parametrize("kind", ["ragged", "paged"])
def test_values_of_another_size(backend, lengths, kind):
    batch = Batch(lengths, backend.device, head_dim=192, head_dim_v=128)
    verify(batch, batch.run(kind, causal=True), causal=True)


@not_interpreted
@pytest.mark.parametrize("name", ["window", "rope", "signed_alibi"])
def test_decode_settings(backend, name):
    batch, settings = Batch(DECODES, backend.device), SETTINGS[name].copy()
    settings.pop("causal", None)
    skip_unserved(backend, **settings)
    verify(batch, batch.run("decode", **settings), **settings)


@not_interpreted
@pytest.mark.parametrize("is_causal", [None, False])
def test_several_tokens_a_request_in_decoding(backend, is_causal):
    batch = Batch(((3, 40), (3, 3), (3, 17)), backend.device)
    verify(batch, batch.run("decode", q_len_per_req=3, is_causal=is_causal), causal=is_causal is None)


@pytest.mark.parametrize("kind", ["ragged", "paged"])
def test_rope_offsets(backend, lengths, kind):
    batch, settings = Batch(lengths, backend.device), {"causal": True, "pos_encoding_mode": "ROPE_LLAMA"}
    skip_unserved(backend, **settings)
    offsets = {
        "q_rope_offset": torch.randint(100_000, (sum(batch.queries),), generator=batch.random).int().to(batch.device),
        "k_rope_offset": ints(range(99_000, 99_000 + len(lengths)), batch.device),
    }
    result = batch.planned(kind, **settings).run(*batch.inputs(kind), return_lse=True, **offsets)
    verify(batch, result, **settings, **offsets)


@not_interpreted
@pytest.mark.parametrize("mode", ["NONE", "ALIBI"])
def test_sinks(backend, lengths, mode):
    batch, settings = Batch(lengths, backend.device), {"causal": True, "pos_encoding_mode": mode}
    sinks = 3 * batch.normal(batch.heads).to(batch.device)
    result = batch.planned("paged", **settings).run(*batch.inputs("paged"), sinks=sinks, return_lse=True)
    verify(batch, result, sinks=sinks, **settings)


@not_interpreted
@pytest.mark.parametrize("kind", ["ragged", "paged"])
@pytest.mark.parametrize(("dtype", "kv_dtype"), [(torch.float16, None), (torch.bfloat16, FP8), (FP8, FP8)], ids=str)
def test_scales_count_for_any_dtype_and_anew_at_each_run(backend, lengths, kind, dtype, kv_dtype):
    batch = Batch(lengths, backend.device, dtype=dtype, kv_dtype=kv_dtype)
    wrapper = batch.planned(kind, causal=True)
    for scales in ({"q_scale": 1.5, "k_scale": 0.5, "v_scale": 2.0}, {"k_scale": 0.75, "v_scale": 0.25}, {}):
        verify(batch, wrapper.run(*batch.inputs(kind), return_lse=True, **scales), causal=True, **scales)


@not_interpreted
def test_scales_as_tensors(backend):
    batch = Batch(DECODES, backend.device, kv_dtype=FP8)
    scales = {"k_scale": (batch.normal(4, 2).abs() + 0.1).to(batch.device), "v_scale": torch.tensor(2.0)}
    verify(batch, batch.planned("decode").run(*batch.inputs("decode"), return_lse=True, **scales), **scales)


@not_interpreted
def test_fp8_queries_give_either_16_bit_output(backend, lengths):
    batch = Batch(lengths, backend.device, dtype=FP8)
    wrapper = batch.planned("paged", causal=True, o_data_type=torch.float16)
    out = wrapper.run(*batch.inputs("paged"))
    assert out.dtype == torch.float16
    verify(batch, out, causal=True)
    given = torch.empty_like(out)
    assert wrapper.run(*batch.inputs("paged"), out=given) is given
    assert given.equal(out)


@not_interpreted
def test_the_lse_of_eight_equal_keys_is_three(backend):
    batch = Batch(((1, 8),), backend.device)
    q, cache = batch.inputs("paged")
    wrapper = batch.planned("paged", causal=True)
    for base, wanted in (("log2", 3.0), ("ln", math.log(8))):
        _, lse = wrapper.run_return_lse(q.zero_(), cache, lse_base=base)
        torch.testing.assert_close(lse.cpu(), torch.full((1, 4), wanted), rtol=0, atol=1e-3)


@pytest.mark.parametrize("layout", ["NH", "HN"])
@pytest.mark.parametrize("base", ["log2", "ln"])
def test_given_results_are_filled_in_place(layout, base):
    batch = Batch()
    q, cache = batch.inputs("paged")
    shape = q.shape[:2] if layout == "NH" else q.shape[1::-1]
    out, lse = torch.empty(len(q), 8, 64, dtype=q.dtype)[:, ::2], torch.empty(*shape, 2)[..., 0]
    wrapper, form = batch.planned("paged"), {"lse_base": base, "lse_layout": layout}
    assert wrapper.run(q, cache, out=out, lse=lse, **form) is out
    verify(batch, (out, (lse if layout == "NH" else lse.T) / (1 if base == "log2" else math.log(2))))
    made = wrapper.run(q, cache, return_lse=True, **form)[1]
    assert made.is_contiguous()
    assert made.equal(lse)


@pytest.mark.parametrize("kind", ["ragged", "paged", "decode"])
def test_forward_replaces_the_settings_of_the_plan(kind):
    batch = Batch(DECODES) if kind == "decode" else Batch()
    wrapper, inputs = batch.planned(kind, window_left=1), batch.inputs(kind)
    settings = {"logits_soft_cap": 2.0, "sm_scale": 0.2, "window_left": 6, "pos_encoding_mode": "ROPE_LLAMA"}
    settings |= {"rope_theta": 50.0, "rope_scale": 3.0} | ({} if kind == "decode" else {"causal": True})
    settings |= {} if kind == "ragged" else {"k_scale": 0.5, "v_scale": 2.0}
    verify(batch, wrapper.forward(*inputs, **settings), **settings)
    verify(batch, wrapper.forward_return_lse(*inputs, **settings), **settings)
    verify(batch, wrapper.forward(*inputs))
    wrapper.end_forward()


def test_a_window_for_one_run():
    batch = Batch()
    wrapper = batch.planned("paged", causal=True, window_left=2)
    for given, window in ((5, 5), (None, 2), (-1, -1), (2, 2)):
        verify(batch, wrapper.run(*batch.inputs("paged"), window_left=given), causal=True, window_left=window)


def test_stated_lengths_overrule_the_last_pages():
    batch = Batch(DECODES)
    verify(batch, batch.run("decode", last_page_len=ints([16] * 4), seq_lens=ints(batch.keys).to(torch.uint32)))


def test_int64_and_strided_tables_are_converted():
    batch = Batch()
    tables = {name: value for name, value in batch.arguments("paged").items() if torch.is_tensor(value)}
    verify(
        batch, batch.run("paged", **{name: table.long().repeat_interleave(2)[::2] for name, table in tables.items()})
    )


def test_pages_may_start_anywhere_in_a_longer_list():
    batch, junk = Batch(DECODES), ints([-1, 2**30, -7])
    verify(batch, batch.run("decode", indptr=batch.page_indptr + 3, indices=torch.cat((junk, batch.indices, junk))))


@not_interpreted
@pytest.mark.parametrize("lengths", [(), ((0, 0),), ((0, 4),), ((2, 0),)], ids=str)
@pytest.mark.parametrize("mode", ["NONE", "ALIBI"])
def test_empty_batches(backend, lengths, mode):
    rows, keys = (sum(pair[side] for pair in lengths) for side in (0, 1))
    wrapper = RAGGED(workspace(backend.device))
    tables = ints([0, rows][: len(lengths) + 1]), ints([0, keys][: len(lengths) + 1])
    wrapper.plan(*tables, 4, 2, 64, causal=True, pos_encoding_mode=mode)
    q, k = (torch.ones(n, heads, 64, dtype=torch.float16, device=backend.device) for n, heads in ((rows, 4), (keys, 2)))
    out, lse = wrapper.run(q, k, k, return_lse=True)
    assert out.equal(torch.zeros_like(q))
    assert lse.cpu().equal(torch.full((rows, 4), -math.inf))


@not_interpreted
@pytest.mark.parametrize("how", ["batch_invariant", "disable_split_kv", "fixed_split_size"])
def test_unsplit_keys_give_the_bits_of_flash_attn_with_kvcache(backend, how):
    batch = Batch(((1, 3000), (1, 70)), backend.device)
    wrapper = DECODE(workspace(batch.device), batch_invariant=how == "batch_invariant")
    batch.planned("decode", wrapper, **{} if how == "batch_invariant" else {how: 1})
    table = torch.nn.utils.rnn.pad_sequence(batch.indices.split(batch.page_indptr.diff().tolist()), batch_first=True)
    tables = {"page_table": table.to(batch.device), "cache_seqlens": ints(batch.keys, batch.device)}
    wanted = jitattn.flash_attn_with_kvcache(batch.q()[:, None], *batch.pair(), **tables, causal=True, num_splits=1)
    assert wrapper.run(*batch.inputs("decode")).equal(wanted[:, 0])


def test_wrappers_with_like_tensors_keep_their_own_settings():
    batch = Batch()
    wrappers = {name: batch.planned("paged", **SETTINGS[name]) for name in SETTINGS}
    for name, wrapper in 2 * list(wrappers.items()):
        verify(batch, wrapper.run(*batch.inputs("paged")), **SETTINGS[name])


def test_a_known_run_follows_the_settings_and_can_be_explained():
    batch = Batch(DECODES, dtype=torch.float32)
    wrapper, inputs = batch.planned("decode"), batch.inputs("decode")
    wrapper.run(*inputs)
    assert jitattn.explain(wrapper.run, *inputs).backend is jitattn.Backend.TORCH
    jitattn.configure(backend="cuda")
    with pytest.raises(jitattn.JitAttnError, match="cuda"):
        wrapper.run(*inputs)


@pytest.mark.parametrize("place", range(3))
def test_a_repeated_run_notices_an_input_that_needs_gradients(place):
    batch = Batch()
    wrapper, inputs = batch.planned("ragged"), batch.inputs("ragged")
    assert not wrapper.run(*inputs).requires_grad
    inputs[place].requires_grad_()
    (gradient,) = torch.autograd.grad(wrapper.run(*inputs).square().sum(), inputs[place])
    assert gradient.any()


def test_scalars_that_equal_an_earlier_plans_are_still_checked():
    batch = Batch()
    wrapper = batch.planned("paged", num_kv_heads=1)
    for wrong in (True, 1.0, [1]):
        with pytest.raises(TypeError, match="num_kv_heads is"):
            batch.planned("paged", wrapper, num_kv_heads=wrong)


def test_gradients_flow_after_a_run_without_them():
    batch = Batch(((3, 5),), dtype=torch.float32)
    wrapper, (q, k, v) = batch.planned("ragged"), batch.inputs("ragged")
    wrapper.run(q, k, v, return_lse=True)
    _, lse = wrapper.run(q.requires_grad_(), k, v, return_lse=True)
    scores = torch.einsum("ihd,jhd->ihj", q, k.repeat_interleave(2, 1)) / 8
    (wanted,) = torch.autograd.grad(scores.logsumexp(-1).sum() / math.log(2), q)
    torch.testing.assert_close(torch.autograd.grad(lse.sum(), q)[0], wanted)


@pytest.mark.parametrize(
    ("method", "given"),
    [
        ("run_return_lse", {}),
        ("run_return_lse", {"window_left": 3, "v_scale": 2.0}),
        ("forward", {"causal": True, "pos_encoding_mode": "ALIBI"}),
    ],
    ids=["plain", "window", "forward"],
)
def test_a_run_compiles_into_one_graph_that_follows_new_plans(method, given):
    torch.compiler.reset()
    wrapper = PAGED(workspace())
    layer = torch.compile(
        lambda *inputs: getattr(wrapper, method)(*inputs, **given), fullgraph=True, backend="aot_eager"
    )
    for lengths in (((2, 20), (3, 9)), ((3, 9), (2, 20))):
        batch = Batch(lengths, kv_dtype=FP8)
        batch.planned("paged", wrapper, causal=True)
        verify(batch, layer(*batch.inputs("paged")), **{"causal": True} | given)
