"""vLLM's engine and its server generate with the backend, on the platform of vllm_on_cpu.py."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

import jitattn
from jitattn.core.errors import JitAttnError, NotBuiltError
from jitattn.core.options import Op
from jitattn.core.problem import Device
from jitattn.dispatch import lookup
from jitattn.integrations import preload
from jitattn.integrations.vllm import common, latent
from tests.integrations.models import decoder
from tests.integrations.servers import serving
from tools.servers.__main__ import main
from tools.servers.vllm.settings import CASES

OPTIONS = {
    "attention_backend": "JITATTN",
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,  # so that prefills come in chunks, and share steps with decodes
    "block_size": 16,
    "kv_cache_memory_bytes": 2**24,
}
MLA = {"q_lora_rank": 128, "num_key_value_heads": 4, "first_k_dense_replace": 2, "head_dim": 64}
ON_A_CPU = [str(case) for case in CASES if case.model not in ("llama", "gemma2", "gptoss", "deepseek4")]


@pytest.fixture
def start(tmp_path):
    engines = []

    def engine(model, **options):
        if not isinstance(model, str):
            model.save_pretrained(tmp_path)
            model = str(tmp_path)
        plain = {"compilation_config": {"custom_ops": ["none"]}, "kernel_config": {"enable_jit_warmup": False}}
        options = OPTIONS | plain | {"dtype": "bfloat16", "skip_tokenizer_init": True, "max_logprobs": -1} | options
        engines.append(LLM(model, **options))
        return engines[-1]

    yield engine
    for each in engines:
        each.llm_engine.engine_core.shutdown()


def assert_generates_as_exactly_as_eager(model, start):
    engine, sampling = start(model.bfloat16()), SamplingParams(max_tokens=4, logprobs=-1, detokenize=False, seed=0)
    for prompts in serving.PROMPTS:
        results = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling)
        for prompt, result in zip(prompts, results, strict=True):
            steps = result.outputs[0].logprobs
            got = torch.tensor([[step[token].logprob for token in range(len(step))] for step in steps])
            serving.assert_as_exact_as_eager(model, prompt, result.outputs[0].token_ids, got)
    assert results[0].num_cached_tokens


@pytest.mark.parametrize(("family", "fields"), [("llama", {}), ("gemma2", {"sliding_window": 20})])
def test_the_engine_is_as_exact_as_eager(family, fields, start, preloading):
    preloading(common)
    assert_generates_as_exactly_as_eager(decoder(family, **fields), start)


@pytest.mark.parametrize(("workspace", "merges"), [(512, False), (48, True)])
def test_mla_merges_a_cached_prefix_only_if_the_prompt_exceeds_the_workspace(workspace, merges, start, monkeypatch):
    problems, prepare = [], lookup.prepare
    monkeypatch.setattr(lookup, "prepare", lambda call, *rest: problems.append(call.problem) or prepare(call, *rest))
    monkeypatch.setattr(MLACommonMetadataBuilder, "determine_chunked_prefill_workspace_size", lambda *_: workspace)
    assert_generates_as_exactly_as_eager(decoder("deepseek_v3", **MLA), start)
    prefills = [each for each in problems if each.op is Op.FORWARD and not each.variant.page_size]
    assert any(each.return_softmax_lse for each in prefills) == merges
    assert merges or any(each.max_seqlen_k > each.max_seqlen_q for each in prefills)


def test_the_engine_does_not_start_without_its_kernels(start, monkeypatch, tmp_path):
    monkeypatch.setattr(preload, "device_of", lambda _: Device("cuda", 0, "sm_90a", 132))
    jitattn.configure(cache_dir=tmp_path / "empty", compile="forbid")
    with pytest.raises(NotBuiltError, match="The server lacks") as raised:
        start(decoder("gemma2", sliding_window=20))
    assert str(raised.value).count("[[layer]]") == 2


@pytest.mark.parametrize(
    ("family", "fields", "options"),
    [
        ("llama", {}, {"block_size": 96}),
        ("mistral", {"sliding_window": 64}, {"disable_sliding_window": True, "max_model_len": 64}),
        ("gemma2", {"sliding_window": 20}, {"kv_cache_dtype": "fp8"}),
        ("deepseek_v3", MLA, {"kv_cache_dtype": "fp8"}),
        ("deepseek_v32", MLA, {"block_size": 64}),
    ],
)
def test_the_engine_loads_only_what_warm_up_builds_for_it(family, fields, options, start, monkeypatch, tmp_path):
    """The model is saved in float32, so vLLM chooses its dtype."""
    loaded = set()
    monkeypatch.setattr(common, "preload", lambda entries, _: loaded.update(entries))
    start(decoder(family, **{"head_dim": 128} | fields), dtype="auto", **options)
    wanted = serving.kernels_of_entries(loaded)
    assert wanted
    assert wanted <= serving.kernels_of(tmp_path, server="vllm", kv_dtype=options.get("kv_cache_dtype"))


def test_mla_of_other_sizes_is_refused_at_start_up(start):
    with pytest.raises(ValueError, match="head_size not supported"):
        start(decoder("deepseek_v3", **MLA, kv_lora_rank=16))


def pin_triton(monkeypatch, layers):
    """As a model does that names a backend in its own code."""

    build = Attention.__init__

    def build_pinned(*arguments, prefix, **keywords):
        keywords["attn_backend"] = TritonAttentionBackend if extract_layer_index(prefix) in layers else None
        build(*arguments, prefix=prefix, **keywords)

    monkeypatch.setattr(Attention, "__init__", build_pinned)
    monkeypatch.setattr(DefaultModelLoader, "load_weights", mock.Mock(side_effect=InterruptedError))


def test_a_model_that_would_ignore_the_flag_is_refused_before_weights_load(start, monkeypatch):
    pin_triton(monkeypatch, (0, 1))
    with pytest.raises(JitAttnError, match=r"LlamaForCausalLM.*on TRITON_ATTN whatever the flag"):
        start(decoder("llama"))


def test_a_layer_that_ignores_the_flag_is_reported(start, monkeypatch, warnings):
    pin_triton(monkeypatch, (1,))
    with pytest.raises(InterruptedError):
        start(decoder("llama"))
    assert "1 of the layers of LlamaForCausalLM run on TRITON_ATTN, and not on jitattn." in warnings()


@pytest.mark.parametrize("case", ON_A_CPU)
def test_the_models_that_a_gpu_runs(case, tmp_path):
    """Shrunken. Those with context parallelism have two ranks."""
    assert not main(["check", "--cpu", "--jobs", "1", "--cases", f"^{case}$", "--logs", str(tmp_path)])


def test_an_encoder(start, preloading):
    preloading(common)
    name, prompts = "sentence-transformers/all-MiniLM-L6-v2", serving.PROMPTS[0][1:]
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
    engine = start(name, runner="pooling", dtype="float16", max_model_len=32, skip_tokenizer_init=False)
    for prompt, result in zip(prompts, engine.embed([{"prompt_token_ids": each} for each in prompts]), strict=True):
        want = model(torch.tensor([prompt]))[0][0].mean(0)
        torch.testing.assert_close(torch.tensor(result.outputs.embedding), want / want.norm(), atol=2e-3, rtol=0)


def test_the_server_generates_eager_s_text():
    command = [Path(sys.executable).with_name("vllm"), "serve", serving.PRETRAINED, "--dtype", "float16"]
    command += ["--compilation-config", '{"custom_ops": ["none"]}', "--kernel-config", '{"enable_jit_warmup": false}']
    for name, value in OPTIONS.items():
        command += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    serving.assert_serves_eager_s_text(command, "/health")


@pytest.mark.parametrize(
    ("family", "fields", "options", "invariant", "refusal"),
    [
        ("llama", {"head_dim": 1024}, {}, "0", "head_size"),
        ("llama", {}, {"kv_cache_dtype": "fp8_e5m2"}, "0", "kv_cache_dtype"),
        ("deepseek_v32", MLA, {"block_size": 64}, "1", "VLLM_BATCH_INVARIANT is set"),
    ],
)
def test_what_is_refused_before_weights_load(family, fields, options, invariant, refusal, start, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", invariant)
    monkeypatch.setattr(DefaultModelLoader, "load_weights", lambda *_: pytest.fail("weights were loaded"))
    with pytest.raises(ValueError, match=refusal):
        start(decoder(family, **fields), **options)


@pytest.mark.parametrize("invariant", [0, 1])
@pytest.mark.parametrize(("family", "fields"), [("gemma2", {"sliding_window": 20}), ("deepseek_v3", MLA)])
def test_the_invariant_mode_reads_the_cache_whole_in_each_call(family, fields, invariant, start, monkeypatch):
    """MLA's projected form reads no cache, and vLLM merges its results."""
    problems, prepare = [], lookup.prepare
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(invariant))
    monkeypatch.setattr(lookup, "prepare", lambda call, *rest: problems.append(call.problem) or prepare(call, *rest))
    engine, sampling = start(decoder(family, **fields).bfloat16()), SamplingParams(max_tokens=2, detokenize=False)
    for prompts in serving.PROMPTS:
        engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling)
    calls = [each for each in problems if each.op is Op.FORWARD]
    assert {each.num_splits for each in calls} == {invariant}
    assert all(each.variant.page_size for each in calls) == (invariant or family == "gemma2")
    sizes = {each.layouts.weights.shape[1:] for each in problems if each.op is Op.PROJECT}
    assert sizes == (set() if invariant or family == "gemma2" else {(128, 512), (512, 128)})


@pytest.mark.parametrize(("ranks", "adapters", "is_taken"), [(1, None, True), (2, None, False), (1, object(), False)])
def test_mla_s_products_stay_vllm_s_where_those_do_more(ranks, adapters, is_taken):
    layer = MLAAttention.__new__(MLAAttention)
    vars(layer)["impl"] = mock.Mock(dcp_world_size=ranks)
    latent.take_projections(layer, mock.Mock(lora_config=adapters))
    assert (vars(layer).keys() > {"_prepare_mqa_query", "_v_up_proj"}) == is_taken
