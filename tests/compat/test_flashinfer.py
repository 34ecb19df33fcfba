"""Against FlashInfer's formulas in tests/api/wrappers/reference.py, which shares no code with the product."""

import copy
import functools

import numpy as np
import pytest
import torch

import jitattn
from jitattn.compat import flashinfer
from jitattn.core.options import Op
from jitattn.families import sm90
from tests.api.wrappers.batches import DECODES, FP8, Batch, ints, latent_batch, offsets, packed, workspace
from tests.api.wrappers.reference import verify
from tests.support.backends import CUDA, EMULATED_CUDA, TORCH, TRITON, on
from tools.benchmark import compat as benchmark

everywhere, emulated_too = on(TORCH, CUDA, TRITON), on(TORCH, EMULATED_CUDA, CUDA, TRITON)
SCORES = [{"window_left": 9, "logits_soft_cap": 2.0, "sm_scale": 0.2}, {"pos_encoding_mode": "ALIBI"}]
SPACE, Q, K = workspace(), torch.zeros(4, 2, 64).half(), torch.zeros(8, 2, 64).half()


@emulated_too
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_single_calls_and_their_repeats(backend, layout):
    for seed in range(2):  # a repeated call takes another way
        batch = Batch(((40, 70),), backend.device, layout=layout, seed=seed)
        result = flashinfer.single_prefill_with_kv_cache_return_lse(
            *batch.inputs("ragged"), causal=True, kv_layout=layout
        )
        verify(batch, result, causal=True)
        batch = Batch(((1, 70),), backend.device, layout=layout, seed=seed)
        out, lse = flashinfer.single_decode_with_kv_cache(batch.q()[0], *batch.ragged(), layout, return_lse=True)
        verify(batch, (out[None], lse[None]))


@on(TORCH, TRITON)
@pytest.mark.parametrize("settings", [*SCORES, {"pos_encoding_mode": "ROPE_LLAMA", "rope_theta": 500.0}], ids=str)
def test_single_calls_score_as_asked(backend, settings):
    batch = Batch(((20, 33),), backend.device)
    verify(batch, flashinfer.single_prefill_with_kv_cache_return_lse(*batch.inputs("ragged"), **settings), **settings)
    batch, settings = Batch(((1, 33),), backend.device), settings | {"q_scale": 0.5, "v_scale": 2.0}
    out, lse = flashinfer.single_decode_with_kv_cache(batch.q()[0], *batch.ragged(), return_lse=True, **settings)
    verify(batch, (out[None], lse[None]), **settings)


@everywhere
def test_a_single_mask_replaces_causal(backend):
    batch = Batch(((21, 37),), backend.device)
    masks = batch.random_masks()
    for name, mask in (("custom_mask", masks[0]), ("packed_custom_mask", packed(masks))):
        given = {name: mask.to(backend.device), "causal": True}
        verify(batch, flashinfer.single_prefill_with_kv_cache_return_lse(*batch.inputs("ragged"), **given), masks=masks)


@everywhere
def test_single_fp8_scales_are_for_each_head(backend):
    batch = Batch(((20, 33),), backend.device, dtype=FP8)
    scales = torch.tensor([0.5, 1.0, 2.0, 0.25]), torch.tensor([0.5, 1.0]), torch.tensor([2.0, 1.0])
    given = *batch.inputs("ragged"), *(each.to(backend.device) for each in scales)
    result = flashinfer.single_prefill_with_kv_cache_return_lse(*given)
    verify(batch, result, q_scale=scales[0][:, None], k_scale=scales[1], v_scale=scales[2])
    assert flashinfer.single_prefill_with_kv_cache(*given, torch.float16).equal(result[0].half())


def test_a_single_call_is_jitattns_own(pretend):
    prepared = pretend()
    flashinfer.single_decode_with_kv_cache(Q[0], K, K)
    jitattn.flash_attn_func(Q[None, :1], K[None], K[None], causal=True, num_splits=0)
    (family, ours), (own_family, own) = prepared
    assert (family, ours.variant, vars(ours.layouts).keys()) == (own_family, own.variant, vars(own.layouts).keys())


@everywhere
@pytest.mark.parametrize("kind", ["paged", "decode"])
def test_sinks_and_the_scale_by_position(backend, kind):
    batch, sinks = Batch(DECODES, backend.device), torch.arange(4.0, device=backend.device)
    name = "BatchAttentionWithAttentionSinkWrapper" if kind == "paged" else "BatchDecodeWithAttentionSinkWrapper"
    wrapper = batch.planned(kind, getattr(flashinfer, name)(workspace(backend.device)))
    verify(batch, wrapper.run_return_lse(*batch.inputs(kind), sinks, 0.2), sinks=sinks, sm_scale=0.2)
    verify(batch, wrapper.run(*batch.inputs(kind), sinks), sinks=sinks)


@everywhere
def test_batch_attention(backend):
    batch, wrapper = Batch(device=backend.device), flashinfer.BatchAttention(device=backend.device)
    tables = batch.qo_indptr, batch.page_indptr, batch.indices, ints(batch.keys)
    wrapper.plan(*tables, 4, 2, 64, 64, 16, True, None, None, batch.dtype, batch.dtype)
    verify(batch, wrapper.run(*batch.inputs("paged")), causal=True)


@everywhere
@pytest.mark.parametrize("page_size", [1, 16])
def test_a_fast_plan_in_place_of_plan(backend, page_size):
    first, batch = (Batch(each, backend.device, page_size=page_size) for each in (((1, 5),) * 4, DECODES))
    buffers = (ints([0] * size, backend.device) for size in (5, 200, 4))
    wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(workspace(backend.device), *buffers)
    first.planned("decode", wrapper).plan = functools.partial(flashinfer.fast_decode_plan, wrapper)
    on_host = torch.cat((batch.page_indptr, ints([0, 0])))
    batch.planned("decode", wrapper, indptr=first.page_indptr, global_override_indptr_cpu=on_host)
    verify(batch, wrapper.run_return_lse(*batch.inputs("decode")))


def in_levels(own, shared, device, **fields):
    """One batch that stores the prefix and the requests' own keys, the two levels' tables, and the batch they mean."""
    stored = Batch(((0, shared), *own), device, **fields)
    meant = copy.copy(stored)
    meant.lengths, meant.qs = own, stored.qs[1:]
    meant.ks, meant.vs = ([torch.cat((parts[0], each)) for each in parts[1:]] for parts in (stored.ks, stored.vs))
    tables = (
        [stored.qo_indptr[[0, -1]], stored.qo_indptr[1:]],
        [stored.page_indptr[:2], stored.page_indptr[1:]],
        [stored.indices] * 2,
        [stored.last_page_len[:1], stored.last_page_len[1:]],
    )
    return stored, tables, meant


@emulated_too
@pytest.mark.parametrize("own", [((1, 20), (1, 0), (1, 3)) * 14, ((9, 9), (0, 4), (30, 41))], ids=["decode", "append"])
@pytest.mark.sampled(every=2)
def test_a_cascade_is_attention_over_all_levels(backend, own, monkeypatch):
    if backend.name == "cuda":  # the merge is a Triton kernel
        monkeypatch.delenv("JITATTN_BACKEND")
        jitattn.configure()
    stored, tables, meant = in_levels(own, 1100, backend.device, layout="HND")
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, workspace(backend.device), "HND")
    wrapper.plan(*tables, 4, 2, 64, 16, causal=True)
    verify(meant, wrapper.run(*stored.inputs("paged")), causal=True)


@pytest.mark.gpu
def test_a_captured_cascade_follows_a_new_plan():
    (stored, tables, _), (later, new_tables, meant) = (
        in_levels(((1, keys),) * 40, 40 * keys, "cuda", pool=300, seed=keys) for keys in (7, 33)
    )
    buffers = [ints([0] * 300, "cuda") for _ in range(2)]
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, workspace("cuda"), "NHD", True, None, None, buffers)
    wrapper.plan(*tables, 4, 2, 64, 16)
    inputs, graph = stored.inputs("paged"), torch.cuda.CUDAGraph()
    wrapper.run(*inputs)
    with torch.cuda.graph(graph):
        out = wrapper.run(*inputs)
    wrapper.plan(*new_tables, 4, 2, 64, 16)
    for target, source in zip(inputs, later.inputs("paged"), strict=True):
        target.copy_(source)
    graph.replay()
    verify(meant, out)


@pytest.mark.parametrize("for_graphs", [False, True])
def test_a_shared_prefix_fills_the_gpu(pretend, for_graphs):
    steps = {family.name: family.steps for family in sm90.FAMILIES}
    prepared, pages = pretend(), [torch.arange(1024).int(), torch.arange(1024, 2048).int()]
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, SPACE, "NHD", for_graphs, None, None, pages)
    queries, indptrs = [ints([0, 64]), offsets([1] * 64)], [ints([0, 1024]), offsets([16] * 64)]
    wrapper.plan(queries, indptrs, pages, [ints([16]), ints([16] * 64)], 32, 8, 128, 16)
    wrapper.run(torch.empty(64, 32, 128).half(), torch.empty(2048, 2, 16, 8, 128, dtype=torch.float16))
    (first, prefix), (second, _), (_, merge) = prepared
    assert (first, second, merge.op) == ("sm90/prefill", "sm90/decode", Op.MERGE)
    (launch,) = steps[first](prefix)
    assert launch.grid[0] == launch.values["max_splits"] == 132


def test_a_cascade_does_not_run_half_a_plan():
    stored, (queries, *tables), _ = in_levels(((1, 5), (1, 7)), 20, "cpu")
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, SPACE)
    wrapper.plan(queries, *tables, 4, 2, 64, 16)
    with pytest.raises(ValueError, match="qo_indptr_arr has 1 entries"):
        wrapper.plan(queries[:1], *tables, 4, 2, 64, 16)
    with pytest.raises(ValueError, match=r"end at \[1, 2\]"):
        wrapper.plan([ints([0, 1]), queries[1]], *tables, 4, 2, 64, 16)
    with pytest.raises(RuntimeError, match="its last one raised"):
        wrapper.run(*stored.inputs("paged"))


@on(TORCH, TRITON)
def test_the_older_shared_prefix_wrappers(backend):
    stored, tables, meant = in_levels(((1, 20), (1, 3)), 50, backend.device)
    (_, *own), space = (each[1] for each in tables), workspace(backend.device)
    inputs = stored.q(), stored.ks[0].to(backend.device), stored.vs[0].to(backend.device), stored.cache()
    decode = flashinfer.BatchDecodeWithSharedPrefixPagedKVCacheWrapper(space)
    decode.begin_forward(*own, 4, 2, 64, 16)
    verify(meant, decode.forward(*inputs))
    prefill = flashinfer.BatchPrefillWithSharedPrefixPagedKVCacheWrapper(space)
    prefill.begin_forward(tables[0][1], *own, 4, 2, 64, 16)
    verify(meant, prefill.forward(*inputs, causal=True, sm_scale=0.2), sm_scale=0.2)


@emulated_too
@pytest.mark.parametrize(("rows", "keys", "inner"), [(16, 16, False), (7, 4, True)])
def test_block_sparse_never_reads_hidden_blocks(backend, rows, keys, inner):
    batch = Batch(((40, 96),), backend.device)
    visible = batch.normal(-(-40 // rows), 96 // keys) > 0
    visible[:, 1] = visible[1] = False
    entries = (batch.normal(*visible.shape, rows, keys) > (0 if inner else -9)) & visible[..., None, None]
    wrapper = flashinfer.BlockSparseAttentionWrapper(workspace(backend.device))
    tables = offsets(visible.sum(1).tolist()), visible.nonzero()[:, 1].int().to(backend.device)
    wrapper.plan(*tables, 40, 96, rows, keys, 4, 2, 64, mask=entries[visible].to(backend.device) if inner else None)
    q, k, v = batch.inputs("ragged")
    k[keys : 2 * keys] = v[keys : 2 * keys] = torch.nan
    verify(batch, wrapper.run(q, k, v, return_lse=True), masks=[entries.transpose(1, 2).reshape(-1, 96)[:40]])


@everywhere
def test_variable_blocks(backend):
    batch = Batch(((30, 50),), backend.device, layout="HND")
    rows, keys, visible = ints([[3, 27], [20, 10]]), ints([[1, 40, 9], [25, 0, 25]]), batch.normal(2, 2, 3) > -0.3
    seen = torch.stack([visible[h].repeat_interleave(rows[h], 0).repeat_interleave(keys[h], 1) for h in range(2)])
    wrapper = flashinfer.VariableBlockSparseAttentionWrapper(workspace(backend.device))
    wrapper.plan(*(each.to(backend.device) for each in (visible, rows, keys)), 4, 2, 64)
    q = batch.q().transpose(0, 1).contiguous()
    out = torch.empty_like(q)
    _, lse = wrapper.run(q, *batch.ragged(), out=out, return_lse=True)
    verify(batch, (out.transpose(0, 1), lse.T), mask_mod=lambda b, h, p, j: seen[h // 2, p - 20, j])


def new_tokens(batch):
    """The arguments of an append of all the keys of a batch, around the cache."""
    tables = [each.to(batch.device) for each in (batch.indices, batch.page_indptr, batch.last_page_len)]
    lengths = flashinfer.get_seq_lens(*tables[1:], batch.page_size)
    assert lengths.tolist() == batch.keys
    return flashinfer.get_batch_indices_positions(batch.kv_indptr.to(batch.device), lengths, sum(batch.keys)), tables


@on(TORCH, CUDA)
@pytest.mark.parametrize(("layout", "dtype"), [("NHD", torch.float16), ("HND", FP8)])
def test_appending(backend, layout, dtype):
    batch = Batch(device=backend.device, layout=layout, kv_dtype=dtype)
    (places, tables), wanted = new_tokens(batch), batch.cache().float().nan_to_num()
    cache = torch.zeros_like(wanted).to(dtype)
    flashinfer.append_paged_kv_cache(*map(batch.packed_tokens, (batch.ks, batch.vs)), *places, cache, *tables, layout)
    assert cache.float().equal(wanted)


def test_appending_latents():
    batch = latent_batch(((1, 20), (1, 3)), "cpu")
    (places, tables), wanted = new_tokens(batch), [each[:, :, 0].nan_to_num() for each in batch.pair()[::-1]]
    caches, new = [torch.zeros_like(each) for each in wanted], [torch.cat(each)[:, 0] for each in (batch.vs, batch.ks)]
    flashinfer.append_paged_mla_kv_cache(*new, *places, *caches, *tables)
    assert all(map(torch.equal, caches, wanted))


def test_new_tokens_are_the_last_of_their_requests():
    requests, positions = flashinfer.get_batch_indices_positions(ints([0, 2, 2, 3]), ints([5, 7, 1]), 4)
    assert (requests.tolist(), positions.tolist()) == ([0, 0, 2, -1], [3, 4, 0, 0])


@pytest.mark.parametrize("order", ["big", "little"])
def test_packing_bits(order):
    parts = (torch.rand(40, generator=torch.Generator().manual_seed(0)) < 0.5).split([3, 0, 16, 21])
    wanted = [np.packbits(part.numpy(), bitorder=order).tolist() for part in parts]
    assert [flashinfer.packbits(part, order).tolist() for part in parts] == wanted
    bits, starts = flashinfer.segment_packbits(torch.cat(parts), offsets(map(len, parts)), order)
    assert [each.tolist() for each in bits.split(starts.diff().tolist())] == wanted


def sparse_plan(column=0, **keywords):
    flashinfer.BlockSparseAttentionWrapper(SPACE).plan(ints([0, 1]), ints([column]), 4, 8, 4, 4, 2, 2, 64, **keywords)


prefill = functools.partial(flashinfer.single_prefill_with_kv_cache, Q, K, K)


@pytest.mark.parametrize(
    ("call", "keywords", "error", "message"),
    [
        (prefill, {"kv_cache_sf": (K, K)}, NotImplementedError, "single_prefill_with_kv_cache got kv_cache_sf"),
        (prefill, {"o_dtype": FP8}, NotImplementedError, "got o_dtype=.* Convert the result"),
        (prefill, {"kv_layout": "DHN"}, ValueError, "kv_layout is 'DHN'"),
        (prefill, {"custom_mask": torch.ones(8, 4).bool()}, ValueError, r"custom_mask has shape \(8, 4\)"),
        (flashinfer.single_decode_with_kv_cache, {"q": Q, "k": K, "v": K}, ValueError, r"must be \(heads, dim\)"),
        (sparse_plan, {"block_mask": Q}, NotImplementedError, "Wrapper.plan got block_mask, .* Use indptr"),
        (sparse_plan, {"column": 2}, ValueError, "indices runs from 2 to 2"),
        (sparse_plan, {"mask": torch.ones(1, 4, 2)}, ValueError, r"must be \(1, 4, 4\)"),
    ],
)
def test_errors_name_the_argument(call, keywords, error, message):
    with pytest.raises(error, match=message):
        call(**keywords)


def test_the_benchmark_checks_what_it_times():
    figures = [*benchmark.cascade("cpu"), *benchmark.on_the_host("cpu")]
    assert len(figures) == 15 and not any(figure.failure for figure in figures)
