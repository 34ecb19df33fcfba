"""The calls that vLLM and SGLang make, on their cache layouts and in graphs. Neither server is needed."""

import inspect
from dataclasses import replace

import pytest
import torch

import jitattn
from jitattn.integrations.vllm import flash_attn_varlen_func
from tests.support.backends import COMPILED, CUDA, TORCH, for_cases
from tests.support.call import prepare
from tests.support.case import FP8, LONG, SHORT, Case, decodes
from tests.support.check import verify_rows
from tests.support.memory import bits

# vLLM's KVCacheLayout: the order in memory of layers, blocks, heads, slots and channels. The first is its default.
LAYOUTS = ("LBNHC", "LBHNC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")
RENAMED = {"page_table": "block_table", "qv": "q_v", "sinks": "s_aux"}

VLLM = Case(LONG, page_size=16, packed_k=False, descales="expanded")
SGLANG = Case(LONG, "kvcache", page_size=1, descales="expanded")
FIXED_SHAPES = {"capacity": 3008, "max_seqlen": "inflated"}

# A graph is captured on the first lengths. vLLM pads a batch with empty requests, and SGLang with one key.
MIXED = [((1, 1),) * 4, ((300, 300), (1, 3000), (2, 70), (0, 0)), ((1, 17), (1, 2049), (0, 0), (0, 0))]
DECODES = [decodes(1, 1, 1, 1), decodes(3000, 17, 1500, 1), decodes(300, 129, 1, 1)]


def vllm_s_cache(k, v, layout):
    """Copies of the pages, side by side in the second of three layers. The other layers hold NaN."""
    blocks, slots, heads, dim = k.shape
    sizes = {"L": 3, "B": blocks, "H": heads, "N": slots, "C": 2 * dim}
    memory = torch.full([sizes[axis] for axis in layout], torch.nan, device=k.device).to(k.dtype)
    cache = memory.permute([layout.index(axis) for axis in "LBHNC"])[1]
    bits(cache).copy_(torch.cat((bits(k), bits(v)), -1).transpose(1, 2))
    return cache


def as_vllm(call, layout=LAYOUTS[0]):
    arguments = {RENAMED.get(name, name): value for name, value in call.arguments.items() if name != "attention_chunk"}
    if call.case.page_size and not call.case.qv:
        cache = vllm_s_cache(arguments["k"], arguments["v"], layout)
        arguments["k"], arguments["v"] = cache.transpose(1, 2).split(call.case.head_dim, dim=-1)
    neutral = dict.fromkeys(("scheduler_metadata", "dynamic_causal", "mask_mod", "aux_tensors"))
    return neutral | arguments | {"window_size": list(call.case.window), "fa_version": 3}


def as_sglang(call):
    """It passes offsets of new keys that it does not pass, and no bound on the keys."""
    return call.arguments | {"cu_seqlens_k_new": call.arguments["cu_seqlens_q"], "num_splits": 0, "ver": 3}


@pytest.mark.parametrize("layout", LAYOUTS)
@for_cases([VLLM], (TORCH, *COMPILED))
def test_each_of_vllm_s_cache_layouts(backend, case, layout):
    call = prepare(case, backend.device)
    arguments = as_vllm(call, layout)
    out, lse = flash_attn_varlen_func(**arguments)
    assert out is arguments["out"]
    verify_rows(call, *call.rows_of((out, lse)))


@for_cases(
    [
        replace(VLLM, window=(99, 0), sinks="bfloat16", alibi="per_head"),
        replace(VLLM, kv_dtype=FP8),
        replace(VLLM, lengths=SHORT, dtype=FP8, softcap=3.0),
        replace(VLLM, lengths=SHORT, score_mod="linear", mask_mod="documents"),
        Case(LONG, causal=False, window=(30, 30), views="sliced"),  # an encoder's call
    ],
    (TORCH, CUDA),
)
def test_vllm_s_other_arguments(backend, case):
    call = prepare(case, backend.device)
    verify_rows(call, *call.rows_of(flash_attn_varlen_func(**as_vllm(call))))


@for_cases(
    [
        replace(VLLM, lengths=MIXED[0], total_q=320, **FIXED_SHAPES),
        replace(VLLM, lengths=DECODES[0], capacity=3008, max_seqlen="absent", options=(("max_seqlen_q", 1),)),
        replace(SGLANG, lengths=DECODES[0], capacity=3008),
    ],
    COMPILED,
)
def test_a_server_s_graph_replays_with_new_requests(backend, case):
    function, form = (jitattn.flash_attn_with_kvcache, as_sglang) if case.cached else (flash_attn_varlen_func, as_vllm)
    buffers, graph = form(prepare(case, backend.device)), torch.cuda.CUDAGraph()
    function(**buffers)
    with torch.cuda.graph(graph):
        result = function(**buffers)
    for seed, lengths in enumerate(MIXED if case.total_q else DECODES):
        call = prepare(replace(case, lengths=lengths, seed=seed), backend.device)
        for name, value in form(call).items():
            if torch.is_tensor(value) and not name.endswith("descale"):  # which are expanded, and unused at 16 bits
                buffers[name].copy_(value)
        graph.replay()
        verify_rows(call, *call.rows_of(result))


@for_cases([SGLANG, replace(SGLANG, views="sliced", window=(99, 0), sinks="bfloat16")], (TORCH, *COMPILED))
def test_sglang_s_call(backend, case):
    call = prepare(case, backend.device)
    verify_rows(call, *call.rows_of(jitattn.flash_attn_with_kvcache(**as_sglang(call))))


def test_the_default_scale_leaves_q_v_out():
    call = prepare(replace(VLLM, lengths=SHORT, qv=True, head_dim=64, head_dim_v=256, scale=64**-0.5), "cpu")
    verify_rows(call, *call.rows_of(flash_attn_varlen_func(**as_vllm(call) | {"softmax_scale": None})))


def test_the_order_of_arguments_and_the_forms_of_the_result():
    order = """q k v max_seqlen_q cu_seqlens_q max_seqlen_k cu_seqlens_k seqused_k q_v dropout_p softmax_scale causal
        window_size softcap alibi_slopes deterministic return_attn_probs block_table return_softmax_lse out
        scheduler_metadata q_descale k_descale v_descale num_splits"""
    assert inspect.getfullargspec(flash_attn_varlen_func).args == order.split()
    x, offsets = torch.randn(5, 2, 16), torch.tensor([0, 5], dtype=torch.int32)
    out, lse = flash_attn_varlen_func(x, x, x, 5, offsets, 5, offsets, return_attn_probs=True)
    assert lse.shape == (2, 5)
    assert torch.equal(flash_attn_varlen_func(x, x, x, 5, offsets, 5, offsets), out)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"seqused_k": None}, ValueError),
        ({"cu_seqlens_k": torch.zeros(6, dtype=torch.int32)}, ValueError),
        ({"causal": torch.ones(5, dtype=torch.int32)}, TypeError),
        ({"dynamic_causal": torch.ones(5)}, NotImplementedError),
        ({"gather_kv_indices": torch.ones(5)}, NotImplementedError),
        ({"dropout_p": -0.1}, ValueError),
        ({"cp_world_size": 2}, NotImplementedError),
        ({"output_scale": torch.ones(())}, NotImplementedError),
        ({"misspelt": 1}, TypeError),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_nothing_that_changes_the_result_is_dropped(change, error):
    arguments = as_vllm(prepare(replace(VLLM, lengths=SHORT), "cpu"))
    with pytest.raises(error, match=next(iter(change))):
        flash_attn_varlen_func(**arguments | change)
