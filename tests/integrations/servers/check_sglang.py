"""SGLang's own plugin loader and flag, and its own kit of attention tests, on a CPU.

`sgl_kernel` loads only with a GPU, so it is replaced. SGLang's Triton kernels run in the interpreter.
"""
# ruff: noqa: E402

import argparse
import contextlib
import os
import sys
import unittest
from dataclasses import replace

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
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
from sglang.test.kits.attention_unittest.attention_methods import dense_attention as kit
from sglang.test.kits.attention_unittest.attention_methods import mla_attention as mla_kit
from sglang.test.kits.attention_unittest.runner_modes.speculative_target_verify_runner import run_dense_spec_verify_case

from jitattn.core.errors import InputError, JitAttnError
from jitattn.dispatch import lookup
from jitattn.integrations import plugins
from jitattn.integrations.sglang import backend

load_plugins()
CASES = (
    *kit.make_dense_cases("jitattn"),
    *kit.make_swa_no_prefix_input_config_cases("jitattn"),
    *kit.make_swa_prefix_input_config_cases("jitattn"),
)
DECODE = kit.DenseAttentionCase("decode", "jitattn", kit.ForwardMode.DECODE, 4, 2, 16, (14, 15, 16))
VERIFY = replace(DECODE, forward_mode=kit.ForwardMode.TARGET_VERIFY, prefix_lens=(4, 7), extend_lens=(3, 3))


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


@pytest.mark.parametrize("case", mla_kit.make_mla_cases("jitattn"), ids=lambda case: case.name)
def test_mla_reads_an_fp8_cache_in_place(case, preloading, monkeypatch):
    """Against the same attention in float32, over the values that the cache and the queries hold in fp8."""
    preloading(backend)
    make_runner = mla_kit.MockMLAModelRunner.__init__

    def with_model(runner, **options):
        make_runner(runner, **options)
        runner.model = kit.RadixAttention(case.num_heads, 576, 1.0, 1, 0, v_head_dim=512)

    monkeypatch.setattr(mla_kit.MockMLAModelRunner, "__init__", with_model)
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "dtype": torch.bfloat16}
    made = mla_kit.build_mla_attention_fixture(NoSkipping(), case, device="cpu", fp8_kv_cache=True, **sizes)
    layer, calls = made.actual_module.attn_mqa, []
    layer.register_forward_hook(lambda _, arguments, out: calls.append((arguments[0], out)))
    mla_kit.run_mla_fixture_eager(made)

    ((q, out),) = calls
    q, cache = q.to(torch.float8_e4m3fn).float().unflatten(1, (-1, 576)), made.runner.token_to_kv_pool.get_key_buffer(0)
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
        ("layer", {"head_dim": 512}, "end at 256"),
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
        (512, {}, "end at 256"),
        (72, {"kv_cache_dtype": "fp8_e4m3"}, None),
        (100, {"attention_backend": "triton", "decode_attention_backend": "jitattn"}, "multiples of 8"),
        (100, {"attention_backend": "triton"}, None),
    ],
    ids=str,
)
def test_a_head_size_is_refused_with_the_flags(head_dim, chosen, refusal, monkeypatch, tmp_path):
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
        ("v32", {}, {}, "sparse attention"),
    ],
    ids=str,
)
def test_what_of_mla_is_refused_with_the_flags(family, fields, chosen, refusal, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    fields = fields | {"architectures": [f"Deepseek{family.upper()}ForCausalLM"]}
    transformers.AutoConfig.for_model(f"deepseek_{family}", **fields).save_pretrained(tmp_path)
    flags = ServerArgs(model_path=str(tmp_path), device="cpu", attention_backend="jitattn", **chosen)
    with pytest.raises(JitAttnError, match=refusal) if refusal else contextlib.nullcontext():
        flags.resolve_once()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("case", [CASES[0], DECODE, replace(DECODE, sliding_window_size=4)])
def test_deterministic_inference_never_splits_keys(case, deterministic, monkeypatch):
    splits, prepare, context = set(), lookup.prepare, type(kit.get_context())
    override, chosen = context.override_server_args, {"enable_deterministic_inference": deterministic}
    monkeypatch.setattr(context, "override_server_args", lambda self, **usual: override(self, **usual | chosen))
    monkeypatch.setattr(
        lookup, "prepare", lambda call, *rest: splits.add(call.problem.num_splits) or prepare(call, *rest)
    )
    kit.run_dense_attention_case(NoSkipping(), case, device="cpu")
    assert splits == {int(deterministic)}


def test_a_window_that_keeps_the_prompt_is_refused_under_deterministic_inference(runner):
    runner.prefill_aware_swa = True
    deterministic = kit.get_context().override_server_args(enable_deterministic_inference=True)
    with deterministic, pytest.raises(JitAttnError, match="keep the prompt"):
        ATTENTION_BACKENDS["jitattn"](runner)


def test_nothing_else_is_claimed(runner):
    """Kernels read a ragged batch's lengths on the device."""
    made = ATTENTION_BACKENDS["jitattn"](runner)
    claimed = {name for name in dir(made) if name.startswith("supports_") and getattr(made, name)}
    assert claimed == {"supports_ragged_verify_graph", "supports_full_cuda_graph_chunked_prefix"}


def test_gemma_3_is_served_only_without_images(runner):
    from sglang.srt.models.gemma3_mm import Gemma3ForConditionalGeneration

    runner.model.gemma = Gemma3ForConditionalGeneration.__new__(Gemma3ForConditionalGeneration)
    torch.nn.Module.__init__(runner.model.gemma)
    ATTENTION_BACKENDS["jitattn"](runner)
    runner.model_config.is_multimodal = True
    with pytest.raises(JitAttnError, match="image tokens"):
        ATTENTION_BACKENDS["jitattn"](runner)
