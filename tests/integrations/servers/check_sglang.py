"""SGLang's own plugin loader and flag, and its own kit of attention tests, on a CPU.

`sgl_kernel` loads only with a GPU, so it is replaced. SGLang's Triton kernels run in the interpreter.
"""
# ruff: noqa: E402

import argparse
import contextlib
import copy
import json
import os
import sys
import unittest
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers

from tests.integrations.servers.stand_ins import sgl_kernel


def merge_state_v2(a, a_lse, b, b_lse):
    lse = a_lse.logaddexp(b_lse)
    return (a * (a_lse - lse).exp()[..., None] + b * (b_lse - lse).exp()[..., None]).to(a.dtype), lse


sys.modules["sgl_kernel"] = sgl_kernel
sgl_kernel.merge_state_v2 = merge_state_v2

from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.managers.mm_utils import MultimodalInputs
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.multimodal.processors.base_processor import Modality, MultimodalDataItem
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
from sglang.test.kits.attention_unittest.attention_methods import dense_attention as kit
from sglang.test.kits.attention_unittest.attention_methods import mla_attention as mla_kit
from sglang.test.kits.attention_unittest.runner_modes.speculative_target_verify_runner import run_dense_spec_verify_case
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from jitattn.core.errors import InputError, JitAttnError
from jitattn.core.options import Op
from jitattn.dispatch import lookup
from jitattn.integrations import plugins, towers
from jitattn.integrations.sglang import backend, registering, writing
from tests.integrations.servers.serving import assert_attends_within

load_plugins()
CASES = (
    *kit.make_dense_cases("jitattn"),
    *kit.make_swa_no_prefix_input_config_cases("jitattn"),
    *kit.make_swa_prefix_input_config_cases("jitattn"),
)
DECODE = kit.DenseAttentionCase("decode", "jitattn", kit.ForwardMode.DECODE, 4, 2, 16, (14, 15, 16))
VERIFY = replace(DECODE, forward_mode=kit.ForwardMode.TARGET_VERIFY, prefix_lens=(4, 7), extend_lens=(3, 3))
FP8, TWO_WAY = torch.float8_e4m3fn, {"use_bidirectional_attention": "vision"}
POOL = {"size": 8, "page_size": 1, "layer_num": 2, "device": "cpu", "enable_memory_saver": False}
ONLY_FOR_THE_DRAFT = {"attention_backend": "triton", "speculative_draft_attention_backend": "jitattn"}
FP8_WEIGHTS = {"quant_method": "fp8", "activation_scheme": "dynamic"}
FP8_SCHEME = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
WITH_AN_FP8_CACHE = (
    FP8_WEIGHTS | {"kv_cache_quant_algo": "FP8"},
    {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_scheme": FP8_SCHEME},
    {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}, "kv_cache_scheme": FP8_SCHEME},
)


def quantised(method, dtype="float16"):
    return {"dtype": dtype, "quantization_config": method}


def drafts(topk):
    flags = {"algorithm": "STANDALONE", "num_steps": 3, "eagle_topk": topk, "num_draft_tokens": 4}
    return {f"speculative_{name}": value for name, value in flags.items()}


class NoSkipping(unittest.TestCase):
    def skipTest(self, reason):
        pytest.fail(reason)


@pytest.fixture(autouse=True)
def a_model_in_the_runner(monkeypatch):
    """The kit makes its layer after the backend, where a server has loaded its model before."""
    make_runner = kit.MockModelRunner.__init__

    def with_model(runner, *, case, head_dim, **options):
        make_runner(runner, case=case, head_dim=head_dim, **options)
        runner.model_config.is_local_attention_model = False  # the kit takes a window for chunks
        window = case.sliding_window_size or -1
        runner.model.attn = kit.RadixAttention(case.num_heads, head_dim, 1.0, case.num_kv_heads, 0, 0, -1, window)

    monkeypatch.setattr(kit.MockModelRunner, "__init__", with_model)
    monkeypatch.setattr(kit, "_SWA_DECODE_EXTEND_WINDOW", {"jitattn"})
    with torch.no_grad():
        yield


@pytest.fixture
def runner():
    return kit.build_dense_attention_fixture(NoSkipping(), DECODE, device="cpu").runner


def test_the_flag_is_accepted():
    plugins.register_with_sglang()  # a second time
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    assert parser.parse_args(["--model-path", "x", "--attention-backend", "jitattn"]).attention_backend == "jitattn"
    for_towers = ["--model-path", "x", "--mm-attention-backend", "jitattn"]
    assert parser.parse_args(for_towers).mm_attention_backend == "jitattn"


def test_fa3_is_replaced_only_on_request(runner, monkeypatch):
    assert ATTENTION_BACKENDS["fa3"].__module__.startswith("sglang.")
    monkeypatch.setitem(ATTENTION_BACKENDS, "fa3", ATTENTION_BACKENDS["fa3"])  # restores it afterwards
    monkeypatch.setenv("JITATTN_SGLANG_REPLACE_FA3", "1")
    plugins.register_with_sglang()
    assert isinstance(ATTENTION_BACKENDS["fa3"](runner), backend.JitAttnBackend)
    monkeypatch.setenv("JITATTN_SGLANG_REPLACE_FA3", "maybe")
    with pytest.raises(InputError, match="'maybe', but must be 1 or 0"):
        ATTENTION_BACKENDS["fa3"](runner)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_extend_and_decode(case, preloading):
    preloading(backend)
    kit.run_dense_attention_case(NoSkipping(), case, device="cpu")


@pytest.mark.parametrize("changes", [{}, {"page_size": 1}, {"sliding_window_size": 4}], ids=str)
def test_decode_from_the_buffers_of_a_graph(changes, preloading):
    preloading(backend)
    made = kit.build_dense_attention_fixture(NoSkipping(), replace(DECODE, **changes), device="cpu")
    made.backend.init_cuda_graph_state(max_bs=8, max_num_tokens=8)
    with kit.forward_context(kit.ForwardContext(attn_backend=made.backend)):
        for in_capture in (True, False):
            made.backend.init_forward_metadata_out_graph(made.forward_batch, in_capture=in_capture)
        made.backend.init_forward_metadata_in_graph(made.forward_batch)
        got = made.actual_module(made.input_hidden, made.forward_batch)
    torch.testing.assert_close(got, kit.expected_dense_fixture_output(made), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("is_half_a_batch", [False, True])
def test_a_replay_s_lengths_and_pages_are_filled_inside_its_graph(is_half_a_batch):
    """The hook runs again for each replay here, as it does under --debug-cuda-graph."""
    made = kit.build_dense_attention_fixture(NoSkipping(), replace(DECODE, page_size=1), device="cpu")
    served, batch = made.backend, made.forward_batch
    batch.tbo_parent_token_range = (0, 3) if is_half_a_batch else None
    served.init_cuda_graph_state(max_bs=8, max_num_tokens=8)
    smaller = copy.copy(batch)
    smaller.batch_size, smaller.seq_lens, smaller.req_pool_indices = 1, batch.seq_lens[:1], batch.req_pool_indices[:1]
    for each in (batch, smaller):
        served.init_forward_metadata_out_graph(each, in_capture=True)
        served.init_forward_metadata_in_graph(each)
    step, captured = served.decode_cuda_graph_metadata[3], batch.seq_lens.tolist()

    batch.seq_lens -= 5
    batch.req_pool_indices.copy_(batch.req_pool_indices.flip(0))
    served.init_forward_metadata_out_graph(batch)
    assert step.cache_seqlens_int32.tolist() == (batch.seq_lens.tolist() if is_half_a_batch else captured)
    served.init_forward_metadata_in_graph(batch)
    assert step.cache_seqlens_int32.tolist() == batch.seq_lens.tolist()
    assert torch.equal(step.page_table[:, :9], served.req_to_token[batch.req_pool_indices, :9])


@pytest.mark.parametrize("mode", [kit.ForwardMode.DECODE, kit.ForwardMode.EXTEND], ids=str)
def test_a_slice_of_the_projection_is_not_copied(mode, preloading, monkeypatch):
    preloading(backend)
    monkeypatch.setattr(backend, "flash_attn_with_kvcache", spy := mock.Mock(wraps=backend.flash_attn_with_kvcache))
    case = DECODE if mode.is_decode() else replace(DECODE, forward_mode=mode, extend_lens=(3, 1, 5))
    made, slices = kit.build_dense_attention_fixture(NoSkipping(), case, device="cpu"), []

    def with_a_slice(_, arguments):
        q, *rest = arguments
        slices.append(torch.cat((q, torch.full_like(q, torch.nan)), 1)[:, : q.shape[1]])
        return *slices, *rest

    made.actual_module.attn.register_forward_pre_hook(with_a_slice)
    torch.testing.assert_close(
        kit.run_dense_fixture_eager(made), kit.expected_dense_fixture_output(made), atol=2e-3, rtol=2e-3
    )
    q = spy.call_args.kwargs["q"]
    assert (type(q), q.data_ptr()) == (torch.Tensor, slices[0].data_ptr())


@pytest.mark.parametrize(
    ("is_prefill", "num_splits", "head_dim", "dtype"),
    [(True, 0, 128, FP8), (False, 0, 128, torch.bfloat16), (False, 1, 128, FP8), (True, 0, 512, torch.bfloat16)],
)
def test_the_queries_over_an_fp8_cache(is_prefill, num_splits, head_dim, dtype, runner):
    made, layer = ATTENTION_BACKENDS["jitattn"](runner), kit.RadixAttention(4, head_dim, 1.0, 2, 0)
    made.kv_cache_dtype, made.num_splits = FP8, num_splits
    layer.k_scale, layer.v_scale = torch.tensor(2.0), torch.tensor(3.0)
    step = {"logical_batch_size": 3, "kv_head_num": 2, "is_prefill": is_prefill}
    q, _, _, *descales = made.prepare_paged_mha_query(torch.ones(3, 4 * head_dim).bfloat16(), None, None, layer, **step)
    assert (q.dtype, [each.tolist() for each in descales]) == (dtype, [[[2, 2]] * 3, [[3, 3]] * 3])


def written(new, dtype, scale=None):
    """The slots of tokens, and a cache that holds them. The last token is padding, for the reserved slot."""
    slots, held = torch.tensor([7, 2, 0]), new.float()
    held = (held / (scale or 1)).clamp(-448, 448) if dtype == FP8 else held
    return KVWriteLoc(slots), held.new_zeros(9, *new.shape[1:]).index_copy(0, slots[:2], held[:2]).to(dtype).float()


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
@pytest.mark.parametrize("scale", [None, torch.tensor(0.25)])
def test_a_write_neither_overflows_nor_touches_the_reserved_slot(scale, dtype):
    writing.serve_writes(torch.bfloat16, dtype)
    pool = MHATokenToKVPool(**POOL, dtype=dtype, head_num=2, head_dim=64, enable_alt_stream=False)
    new = torch.linspace(-600, 600, 3 * 256).bfloat16().view(3, 2, 2, 64)
    slots, expected = written(new, dtype, scale)
    pool.set_kv_buffer(kit.RadixAttention(4, 64, 1.0, 2, 1), slots, new[:, 0], new[:, 1], scale, scale)
    assert torch.equal(torch.stack(pool.get_kv_buffer(1), 1).float(), expected)
    assert not any(each.float().any() for each in pool.get_kv_buffer(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_a_write_of_latents(dtype):
    writing.serve_writes(torch.bfloat16, dtype)
    pool = MLATokenToKVPool(**POOL, dtype=dtype, kv_lora_rank=512, qk_rope_head_dim=64)
    new = torch.linspace(-600, 600, 3 * 576).bfloat16().view(3, 1, 576)
    slots, expected = written(new, dtype)
    pool.set_mla_kv_buffer(kit.RadixAttention(4, 576, 1.0, 1, 1), slots, new[..., :512], new[..., 512:])
    assert torch.equal(pool.get_key_buffer(1).float(), expected)


def test_a_cache_whose_kernel_is_not_loaded_stays_with_sglang(runner, monkeypatch):
    monkeypatch.setattr(writing, "_served", set())
    monkeypatch.setattr(writing, "scatter", None)
    ATTENTION_BACKENDS["jitattn"](runner)
    pool = MHATokenToKVPool(**POOL, dtype=FP8, head_num=2, head_dim=64, enable_alt_stream=False)
    k = torch.ones(1, 2, 64, dtype=torch.bfloat16)
    pool.set_kv_buffer(kit.RadixAttention(4, 64, 1.0, 2, 1), KVWriteLoc(torch.tensor([3])), k, k)
    assert torch.equal(pool.get_key_buffer(1)[3].float(), k[0].float())


@pytest.mark.parametrize(("dtype", "is_ours"), [(torch.bfloat16, True), (FP8, False)], ids=str)
def test_under_deterministic_inference_sglang_writes_all_of_an_fp8_cache(dtype, is_ours, runner, monkeypatch):
    monkeypatch.setattr(writing, "_served", set())
    runner.dtype, runner.kv_cache_dtype = torch.bfloat16, dtype
    runner.kv_cache_dtype_str = "fp8_e4m3" if dtype == FP8 else "auto"
    with kit.get_context().override_server_args(enable_deterministic_inference=True):
        assert ATTENTION_BACKENDS["jitattn"](runner).num_splits == 1
    assert bool(writing._served) == is_ours


@pytest.mark.parametrize("prefix_lens", [(0, 0, 0), (0, 2, 0)])
def test_a_prefill_reads_pages_only_if_it_has_a_prefix(prefix_lens, preloading, monkeypatch):
    preloading(backend)
    monkeypatch.setattr(backend, "flash_attn_with_kvcache", spy := mock.Mock(wraps=backend.flash_attn_with_kvcache))
    case = replace(DECODE, forward_mode=kit.ForwardMode.EXTEND, extend_lens=(3, 1, 5), prefix_lens=prefix_lens)
    made = kit.build_dense_attention_fixture(NoSkipping(), case, device="cpu")
    torch.testing.assert_close(
        kit.run_dense_fixture_eager(made), kit.expected_dense_fixture_output(made), atol=2e-3, rtol=2e-3
    )
    assert spy.called == any(prefix_lens)


@pytest.mark.parametrize("head_dim", [64, 512])
def test_a_prefill_has_the_numbers_of_an_fp8_cache_without_reading_it(head_dim, preloading, monkeypatch):
    preloading(backend)
    case = replace(DECODE, forward_mode=kit.ForwardMode.EXTEND, extend_lens=(14, 1, 5), prefix_lens=(0, 0, 0))
    made = kit.build_dense_attention_fixture(NoSkipping(), case, head_dim=head_dim, dtype=torch.bfloat16, device="cpu")
    runner, batch, layer, pool = made.runner, made.forward_batch, made.actual_module.attn, made.runner.token_to_kv_pool
    runner.kv_cache_dtype, runner.kv_cache_dtype_str, pool.dtype, pool.store_dtype = FP8, "fp8_e4m3", FP8, torch.uint8
    for buffers in (pool.k_buffer, pool.v_buffer):
        buffers[0] = torch.zeros_like(buffers[0], dtype=torch.uint8)
    layer.k_scale, layer.v_scale = torch.tensor(0.3), torch.tensor(3.0)
    served = ATTENTION_BACKENDS["jitattn"](runner)
    q, k, v = torch.randn(20, 8, head_dim).bfloat16().split((4, 2, 2), 1)
    served.init_forward_metadata(batch)
    with mock.patch.object(backend, "flash_attn_with_kvcache", None):
        unpaged = served.forward_extend(q, k, v, layer, batch)
    served._call(backend.flash_attn_with_kvcache)
    assert torch.equal(unpaged, served.forward_extend(q, None, None, layer, batch))


@pytest.mark.parametrize("case", mla_kit.make_mla_cases("jitattn"), ids=lambda case: case.name)
def test_mla_reads_an_fp8_cache_in_place(case, preloading, monkeypatch):
    """Against the same attention in float32, over the values that the cache holds. The queries are not rounded."""
    preloading(backend)
    make_runner = mla_kit.MockMLAModelRunner.__init__

    def with_model(runner, **options):
        make_runner(runner, **options)
        runner.model = kit.RadixAttention(case.num_heads, 576, 1.0, 1, 0, v_head_dim=512)

    monkeypatch.setattr(mla_kit.MockMLAModelRunner, "__init__", with_model)
    monkeypatch.setattr(backend, "flash_attn_with_kvcache", spy := mock.Mock(wraps=backend.flash_attn_with_kvcache))
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "dtype": torch.bfloat16}
    made = mla_kit.build_mla_attention_fixture(NoSkipping(), case, device="cpu", fp8_kv_cache=True, **sizes)
    layer, calls = made.actual_module.attn_mqa, []
    layer.register_forward_hook(lambda _, arguments, out: calls.append((arguments[0], out)))
    mla_kit.run_mla_fixture_eager(made)

    assert spy.call_args.kwargs["v_cache"].dtype == FP8
    ((q, out),) = calls
    q, cache = q.float().unflatten(1, (-1, 576)), made.runner.token_to_kv_pool.get_key_buffer(0)
    slots, want = made.runner.req_to_token_pool.req_to_token[made.forward_batch.req_pool_indices], []
    for queries, own, length in zip(q.split(case.input_lens), slots, case.seq_lens, strict=True):
        keys = cache.float()[own[:length], 0]
        ahead = torch.full((len(queries), length), -torch.inf).triu(length - len(queries) + 1)
        want.append((queries @ keys.T * layer.scaling + ahead[:, None]).softmax(-1) @ keys[:, :512])
    torch.testing.assert_close(out, torch.cat(want).flatten(1).bfloat16())


@pytest.mark.parametrize("topk", [1, 2])
def test_verifying_draft_tokens(topk, preloading, monkeypatch):
    preloading(backend)
    context = type(kit.get_context())
    override, chosen = context.override_server_args, {"speculative_eagle_topk": topk}  # which the kit leaves at 0
    monkeypatch.setattr(context, "override_server_args", lambda self, **usual: override(self, **usual | chosen))
    make_batch, algorithm = kit.ForwardBatch.__init__, {"spec_algorithm": kit.SpeculativeAlgorithm.EAGLE}
    monkeypatch.setattr(kit.ForwardBatch, "__init__", lambda self, **usual: make_batch(self, **usual | algorithm))
    run_dense_spec_verify_case(NoSkipping(), VERIFY, topk=topk, device="cpu")


@pytest.mark.parametrize(
    ("owner", "changes", "refusal"),
    [
        ("layer", {"head_dim": 520}, "up to 512"),
        ("runner", {"kv_cache_dtype": torch.float8_e5m2, "kv_cache_dtype_str": "fp8_e5m2"}, "fp8_e5m2"),
        (
            "runner",
            {"kv_cache_dtype": torch.float8_e4m3fn, "kv_cache_dtype_str": "mxfp8", "dtype": torch.bfloat16},
            "mxfp8",
        ),
        ("runner", {"kv_cache_dtype": torch.float8_e4m3fn, "dtype": torch.float16}, "a model in torch.float16"),
        ("runner", {"dtype": torch.float32}, "float32"),
        ("layer", {"head_dim": 100}, "multiples of 8"),
        ("layer", {"window_anchor_at_start": True}, "anchored"),
    ],
)
def test_what_is_refused_at_start_up(owner, changes, refusal, runner):
    vars({"runner": runner, "model_config": runner.model_config, "layer": runner.model.attn}[owner]).update(changes)
    with pytest.raises(JitAttnError, match=refusal):
        ATTENTION_BACKENDS["jitattn"](runner)


@pytest.mark.parametrize("mode", [{"enable_deterministic_inference": True}, {"rl_on_policy_target": "fsdp"}], ids=str)
@pytest.mark.parametrize(
    ("chosen", "refusal"),
    [
        ({}, None),
        ({"attention_backend": "fa3"}, None),
        (drafts(1), None),
        (drafts(2), "a tree of drafts"),
        (drafts(2) | {"attention_backend": "fa3"}, "a tree of drafts"),
        (drafts(2) | {"attention_backend": "triton"}, None),
        ({"tp_size": 2, "dcp_size": 2}, "context parallelism"),
    ],
    ids=str,
)
def test_the_flags_of_deterministic_inference(chosen, refusal, mode, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", os.environ | {"JITATTN_SGLANG_REPLACE_FA3": "1"})  # SGLang sets variables too
    monkeypatch.setitem(ATTENTION_BACKENDS, "fa3", ATTENTION_BACKENDS["fa3"])
    plugins.register_with_sglang()
    config = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], num_key_value_heads=1)
    config.save_pretrained(tmp_path)  # and no weights
    draft = {"speculative_draft_model_path": str(tmp_path)} if "speculative_algorithm" in chosen else {}
    flags = ServerArgs(
        model_path=str(tmp_path), device="cpu", **{"attention_backend": "jitattn"} | chosen | mode | draft
    )
    with pytest.raises(JitAttnError, match=refusal) if refusal else contextlib.nullcontext():
        flags.resolve_once()
        assert not resolved_view(flags).disable_radix_cache


@pytest.mark.parametrize(
    ("head_dim", "chosen", "refusal"),
    [
        (72, {}, None),
        (100, {}, "multiples of 8"),
        (512, {}, None),
        (520, {}, "up to 512"),
        (72, {"kv_cache_dtype": "fp8_e4m3", "dtype": "bfloat16"}, None),
        (72, {"kv_cache_dtype": "fp8_e4m3", "dtype": "float16"}, "fp8_e4m3 with a model in torch.float16"),
        (72, {"kv_cache_dtype": "fp8_e5m2", "dtype": "bfloat16"}, "fp8_e5m2"),
        (72, {"dtype": "float32"}, "a model in torch.float32"),
        (100, {"attention_backend": "triton", "decode_attention_backend": "jitattn"}, "multiples of 8"),
        (100, {"attention_backend": "triton"}, None),
    ],
    ids=str,
)
def test_a_head_size_or_a_dtype_is_refused_with_the_flags(head_dim, chosen, refusal, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"], head_dim=head_dim).save_pretrained(tmp_path)
    flags = ServerArgs(model_path=str(tmp_path), device="cpu", **{"attention_backend": "jitattn"} | chosen)
    with pytest.raises(JitAttnError, match=refusal) if refusal else contextlib.nullcontext():
        flags.resolve_once()


@pytest.mark.parametrize(
    ("family", "fields", "chosen", "refusal"),
    [
        ("v3", {}, {}, None),
        ("v3", {"kv_lora_rank": 256}, {}, "keys of 320"),
        ("v3", {}, {"kv_cache_dtype": "fp8_e4m3"}, None),
        ("v3", {}, {"tp_size": 2, "dcp_size": 2}, "context parallelism"),
        ("v32", {}, {"kv_cache_dtype": "fp8_e4m3"}, None),
        ("v32", {}, {"dtype": "float16"}, "sparse layers in torch.float16"),
        ("v32", {}, {"decode_attention_backend": "dsa"}, "only one of prefill and decode"),
        ("v32", {}, {"dsa_decode_backend": "fa3"}, "--dsa-decode-backend"),
        ("v32", {}, {"enable_deterministic_inference": True}, "batch mates"),
        ("v32", {}, {"enable_hisparse": True}, "HiSparse"),
        ("v32", {}, {"tp_size": 2, "dcp_size": 2}, "context parallelism"),
        ("v32", {"architectures": ["DeepseekV3ForCausalLM"]}, {}, "sparse layers of DeepseekV3ForCausalLM"),
    ],
    ids=str,
)
def test_what_of_mla_is_refused_with_the_flags(family, fields, chosen, refusal, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    fields = {"architectures": [f"Deepseek{family.upper()}ForCausalLM"], "dtype": "bfloat16"} | fields
    transformers.AutoConfig.for_model(f"deepseek_{family}", **fields).save_pretrained(tmp_path)
    flags = ServerArgs(model_path=str(tmp_path), device="cpu", attention_backend="jitattn", **chosen)
    with pytest.raises(JitAttnError, match=refusal) if refusal else contextlib.nullcontext():
        flags.resolve_once()


@pytest.mark.parametrize(
    ("family", "fields", "chosen", "refusal"),
    [
        ("llama", {"head_dim": 72}, {}, None),
        ("llama", {"head_dim": 100}, {}, "multiples of 8.* in the draft"),
        ("llama", {"head_dim": 100}, {"speculative_draft_attention_backend": "triton"}, None),
        ("llama", {"head_dim": 100}, {"attention_backend": "triton"}, None),
        ("llama", {"head_dim": 100}, ONLY_FOR_THE_DRAFT, "multiples of 8.* in the draft"),
        ("llama", {}, {"speculative_draft_kv_cache_dtype": "fp8_e5m2"}, "fp8_e5m2.* in the draft"),
        ("llama", {"dtype": "float16"}, {"kv_cache_dtype": "fp8_e4m3"}, "float16 in the draft"),
        *(("llama", quantised(each), {}, "checkpoint makes fp8.* in the draft") for each in WITH_AN_FP8_CACHE),
        ("llama", quantised(WITH_AN_FP8_CACHE[0]), ONLY_FOR_THE_DRAFT, "checkpoint makes fp8.* in the draft"),
        ("llama", quantised(WITH_AN_FP8_CACHE[0]), {"speculative_draft_attention_backend": "triton"}, None),
        ("llama", quantised(WITH_AN_FP8_CACHE[0], "bfloat16"), {}, None),
        ("llama", quantised(FP8_WEIGHTS), {}, None),
        ("llama", quantised({"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}), {}, None),
        ("deepseek_v3", {"kv_lora_rank": 256}, {}, "keys of 320 in the draft"),
        ("deepseek_v32", {}, ONLY_FOR_THE_DRAFT, "a draft's sparse layers"),
    ],
    ids=str,
)
def test_a_draft_is_refused_with_the_flags(family, fields, chosen, refusal, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    for folder, (kind, own) in {"target": ("llama", {}), "draft": (family, fields)}.items():
        usual = {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]], "dtype": "bfloat16"}
        transformers.AutoConfig.for_model(kind, **usual | own).save_pretrained(tmp_path / folder)
    paths = {"model_path": str(tmp_path / "target"), "speculative_draft_model_path": str(tmp_path / "draft")}
    flags = ServerArgs(**paths, device="cpu", **{"attention_backend": "jitattn"} | drafts(1) | chosen)
    with pytest.raises(JitAttnError, match=refusal) if refusal else contextlib.nullcontext():
        flags.resolve_once()


@pytest.mark.parametrize("local_layers", [[0], []], ids=str)
def test_a_draft_s_anchored_windows_are_refused_with_the_flags(local_layers, monkeypatch, tmp_path):
    """SGLang makes this draft's config from the target's."""
    inkling2 = pytest.importorskip("sglang.srt.configs.inkling2", reason="SGLang 0.5 anchors no window")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    sizes = {"hidden_size": 256, "num_hidden_layers": 2}
    draft = sizes | {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64, "intermediate_size": 64}
    draft |= {"max_position_embeddings": 4096, "q_bias": False, "o_bias": False, "rms_norm_eps": 1e-6}
    draft |= {"rope_theta": 1e4, "sliding_window_size": 16, "local_layer_ids": local_layers, "block_size": 4}
    draft |= {"markov_rank": 8, "markov_head_type": "rnn_hidden", "target_layer_ids": [0, 2]}
    config = {"model_type": inkling2.Inkling2MMConfig.model_type, "architectures": ["Inkling2ForConditionalGeneration"]}
    config |= {"text_config": sizes | {"n_layers_per_attn_res_block": 1}, "mtp_config": draft}
    (tmp_path / "config.json").write_text(json.dumps(config))
    chosen = ONLY_FOR_THE_DRAFT | {"speculative_algorithm": "DSPARK", "disable_radix_cache": True}
    flags = ServerArgs(model_path=str(tmp_path), device="cuda", **chosen)  # DSpark refuses a CPU
    refusal = pytest.raises(JitAttnError, match="anchored windows in the draft")
    with refusal if local_layers else contextlib.nullcontext():
        flags.resolve_once()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("case", [CASES[0], DECODE, replace(DECODE, sliding_window_size=4)])
def test_deterministic_inference_never_splits_keys(case, deterministic, monkeypatch):
    prepare, context = mock.Mock(wraps=lookup.prepare), type(kit.get_context())
    override, chosen = context.override_server_args, {"enable_deterministic_inference": deterministic}
    monkeypatch.setattr(context, "override_server_args", lambda self, **usual: override(self, **usual | chosen))
    monkeypatch.setattr(lookup, "prepare", prepare)
    kit.run_dense_attention_case(NoSkipping(), case, device="cpu")
    problems = [each.args[0].problem for each in prepare.call_args_list]
    assert {each.num_splits for each in problems if each.op is Op.FORWARD} == {int(deterministic)}


def test_a_window_that_keeps_the_prompt_is_refused_under_deterministic_inference(runner):
    runner.model.is_prefill_aware_swa = lambda: True
    deterministic = kit.get_context().override_server_args(enable_deterministic_inference=True)
    with deterministic, pytest.raises(JitAttnError, match="keep the prompt"):
        ATTENTION_BACKENDS["jitattn"](runner)


@pytest.mark.parametrize("chosen", ["jitattn", "triton"])
def test_an_anchored_window_is_refused_once_the_model_is_built(chosen, runner):
    runner.model.attn.window_anchor_at_start = True
    vars(runner.model_config).update(is_draft_model=False, dtype=torch.bfloat16)
    refusal = pytest.raises(JitAttnError, match="anchored") if chosen == "jitattn" else contextlib.nullcontext()
    with kit.get_context().override_server_args(attention_backend=chosen), refusal:
        assert registering._build_model(lambda _: runner.model, runner.model_config) is runner.model


@pytest.mark.parametrize(
    ("dtype", "algorithm", "flag", "is_refused"),
    [
        (torch.float16, "FP8", "auto", True),
        (torch.float16, None, "auto", False),
        (torch.bfloat16, "FP8", "auto", False),
        (torch.bfloat16, "FP8", "bf16", False),
    ],
    ids=str,
)
def test_a_checkpoint_s_fp8_cache_is_refused_once_a_float16_model_is_built(dtype, algorithm, flag, is_refused, runner):
    runner.model.quant_config = argparse.Namespace(kv_cache_quant_algo=algorithm)
    vars(runner.model_config).update(is_draft_model=False, dtype=dtype)
    refusal = pytest.raises(JitAttnError, match="checkpoint makes fp8") if is_refused else contextlib.nullcontext()
    with kit.get_context().override_server_args(attention_backend="jitattn", kv_cache_dtype=flag), refusal:
        assert registering._build_model(lambda _: runner.model, runner.model_config) is runner.model


def test_nothing_else_is_claimed(runner):
    """Kernels read a ragged batch's lengths on the device."""
    made = ATTENTION_BACKENDS["jitattn"](runner)
    claimed = {name for name in dir(made) if name.startswith("supports_") and getattr(made, name)}
    assert claimed == {"supports_ragged_verify_graph", "supports_full_cuda_graph_chunked_prefix"}


def test_another_model_s_own_mask_is_refused(runner):
    runner.model.prepare_attn_masks, runner.model_config.hf_config.model_type = None, "unknown"
    ATTENTION_BACKENDS["jitattn"](runner)
    runner.model_config.is_multimodal = True
    with pytest.raises(JitAttnError, match="image tokens"):
        ATTENTION_BACKENDS["jitattn"](runner)


@pytest.mark.parametrize("case", [CASES[0], DECODE], ids=lambda case: case.name)
def test_heads_of_512(case, preloading):
    preloading(backend)
    kit.run_dense_attention_case(NoSkipping(), case, head_dim=512, device="cpu")


@pytest.mark.parametrize("head_dim", [256, 512])
@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_spans_over_a_scaled_fp8_cache(family, window, head_dim, preloading, monkeypatch):
    """The first request's cached prefix ends within an image. The last one has two frames of a video, and a sound."""
    preloading(backend)
    lengths = {"prefix_lens": (6, 3, 0), "extend_lens": (14, 5, 20), "sliding_window_size": window}
    case = replace(DECODE, forward_mode=kit.ForwardMode.EXTEND, **lengths)
    made = kit.build_dense_attention_fixture(NoSkipping(), case, head_dim=head_dim, dtype=torch.bfloat16, device="cpu")
    runner, batch, layer = made.runner, made.forward_batch, made.actual_module.attn
    runner.kv_cache_dtype, runner.kv_cache_dtype_str, runner.prefill_attention_backend_str = FP8, "fp8_e4m3", "jitattn"
    config, layer.k_scale, layer.v_scale = runner.model_config, torch.tensor(0.5), torch.tensor(3.0)
    config.is_multimodal, config.hf_config.model_type = True, family
    config.hf_text_config.use_bidirectional_attention = "vision"
    served, spans = ATTENTION_BACKENDS["jitattn"](runner), [[(2, 17)], [], [(1, 4), (7, 12)]]
    k, v = (torch.randn(each.shape).to(FP8) for each in served.get_paged_mha_kv_cache(layer))
    monkeypatch.setattr(served, "get_paged_mha_kv_cache", lambda _: (k, v))
    items = {"IMAGE": spans[0], "VIDEO": spans[2], "AUDIO": [(14, 18)]}
    image, video, sound = (MultimodalDataItem(modality=Modality[name], offsets=items[name]) for name in items)
    batch.mm_inputs = [MultimodalInputs(mm_items=[image]), None, MultimodalInputs(mm_items=[video, sound])]
    q = torch.randn(39, 4, head_dim).to(FP8).bfloat16()
    served.init_forward_metadata(batch)
    got = served.forward_extend(q, None, None, layer, batch).view_as(q).split(case.extend_lens)

    slots = runner.req_to_token_pool.req_to_token[batch.req_pool_indices]
    for request, (queries, length) in enumerate(zip(q.float().split(case.extend_lens), case.seq_lens, strict=True)):
        rows, columns = torch.arange(length - len(queries), length)[:, None], torch.arange(length)
        seen = columns <= rows
        for first, last in spans[request] * (family == "gemma3" or window is not None):
            seen |= (first <= rows) & (rows <= last) & (first <= columns) & (columns <= last)
        seen &= rows - columns <= (window or length)
        keys, values = (each.flatten(0, 1).float()[slots[request, :length]].repeat_interleave(2, 1) for each in (k, v))
        weights = (
            (torch.einsum("qhd,khd->hqk", queries, keys * 0.5) * layer.scaling).where(seen, -torch.inf).softmax(-1)
        )
        want, size = (torch.einsum("hqk,khd->qhd", weights, 3 * each) for each in (values, values.abs()))
        assert ((got[request] - want).abs() <= 2 * 2**-8 * size).all()  # P and the result are rounded to bfloat16


def flags_for(family, folder, monkeypatch, text=None, **chosen):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    name = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[family]
    transformers.AutoConfig.for_model(family, architectures=[name], text_config=text).save_pretrained(folder)
    flags = ServerArgs(model_path=str(folder), device="cpu", chunked_prefill_size=512, **chosen)
    flags.resolve_once()
    return resolved_view(flags)


@pytest.mark.parametrize(
    ("family", "text", "chosen", "is_whole"),
    [
        ("gemma3", None, {"enable_multimodal": True}, True),
        ("gemma3", None, {}, False),
        ("gemma4", TWO_WAY, {}, True),
        ("gemma4", TWO_WAY, {"prefill_attention_backend": "triton"}, False),
        ("gemma4", None, {}, False),
    ],
    ids=str,
)
def test_no_chunk_or_graph_cuts_an_image(family, text, chosen, is_whole, monkeypatch, tmp_path):
    chosen = chosen | {"attention_backend": "jitattn", "cuda_graph_backend_prefill": "breakable"}
    flags = flags_for(family, tmp_path, monkeypatch, text, **chosen)
    assert flags.attention_backend == "jitattn"
    found = flags.chunked_prefill_size, flags.cuda_graph_config.prefill.backend
    assert found == ((-1, "disabled") if is_whole else (512, "breakable"))


@pytest.mark.parametrize(
    ("family", "text", "chosen", "refusal"),
    [
        ("gemma4", TWO_WAY, {"attention_backend": "jitattn", "enable_deterministic_inference": True}, "two-way masks"),
        ("gemma4_unified", TWO_WAY, {"attention_backend": "jitattn"}, "own mask"),
        ("llava", None, {"attention_backend": "triton", "mm_attention_backend": "jitattn"}, "the tower of llava"),
    ],
    ids=str,
)
def test_what_of_images_is_refused_with_the_flags(family, text, chosen, refusal, monkeypatch, tmp_path):
    with pytest.raises(JitAttnError, match=refusal):
        flags_for(family, tmp_path, monkeypatch, text, **chosen)


@pytest.mark.parametrize("form", ["batch", "padded", "offsets", "metadata"])
def test_a_tower_s_calls(form, preloading):
    from sglang.srt.layers.attention import vision

    from jitattn.integrations.sglang.towers import TowerAttention

    preloading(towers)
    torch.set_default_dtype(torch.bfloat16)
    layer = TowerAttention(num_heads=4, num_kv_heads=4, head_dim=72)
    torch.set_default_dtype(torch.float32)
    q, k, v = torch.randn(3, 40, 4, 72).bfloat16()
    call, pieces = {"bsz": 2, "seq_len": 20, "cu_seqlens": None, "attention_mask": None}, [(0, 20), (20, 40)]
    if form == "padded":
        is_patch, pieces = torch.arange(20) < torch.tensor([[13], [20]]), [(0, 13), (20, 40)]
        call["attention_mask"] = (is_patch[:, None] & is_patch[..., None])[:, None]
    elif form != "batch":
        offsets, pieces = torch.tensor([0, 3, 29, 40]), [(0, 3), (3, 29), (29, 40)]
        call |= {"bsz": 1, "seq_len": 40, "cu_seqlens": offsets}
    if form == "metadata":
        call |= {"cu_seqlens": None, "forward_metadata": vision.VisionAttentionMetadata(offsets, offsets.diff(), 26)}
    assert_attends_within(pieces, layer.forward(q=q, k=k, v=v, softmax_scale=0.3, **call), q, k, v, 0.3)
