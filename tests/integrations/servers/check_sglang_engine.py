"""SGLang's server generates with the backend, on SGLang's own platform for CPUs."""

import json
import sys

import pytest
import torch

from tests.integrations.models import decoder
from tests.integrations.servers import serving
from tools.servers import ask, speed
from tools.servers.__main__ import main
from tools.servers.sglang.settings import CASES

COMMAND = [sys.executable, "-m", "sglang.launch_server", "--device", "cpu"]
COMMAND += ["--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"]
COMMAND += ["--disable-overlap-schedule", "--max-total-tokens", "512", "--context-length", "128"]
COMMAND += ["--chunked-prefill-size", "32", "--max-running-requests", "4", "--skip-server-warmup"]
ON_A_CPU = [str(case) for case in CASES if case.model not in ("llama", "gemma2", "gptoss", "deepseek", "deepseek4")]
WINDOWED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
MLA = {"q_lora_rank": 32, "num_key_value_heads": 4, "first_k_dense_replace": 2, "moe_layer_freq": 1, "head_dim": 64}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}  # a CPU needs it
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}


@pytest.mark.parametrize(("family", "name"), [("gemma3_text", "jitattn"), ("gemma2", "fa3")])
def test_the_server_is_as_exact_as_eager(family, name, tmp_path, monkeypatch):
    monkeypatch.setenv("JITATTN_SGLANG_REPLACE_FA3", str(int(name == "fa3")))
    model = decoder(family, **WINDOWED, hidden_act="gelu_pytorch_tanh").bfloat16()
    model.save_pretrained(tmp_path)
    assert_as_exact_as_eager(model, tmp_path, "--attention-backend", name)


def assert_as_exact_as_eager(model, folder, *options, new_tokens=4):
    """Gives each prompt with its result."""
    asked = {"sampling_params": {"max_new_tokens": new_tokens, "temperature": 0}, "return_logprob": True}
    asked["top_logprobs_num"], answers = model.config.vocab_size, []
    command = [*COMMAND, "--model-path", folder, "--skip-tokenizer-init", *options]
    with serving.running(command, "/model_info", serving.kernels_of(folder, server="sglang")) as address:
        for prompts in serving.PROMPTS:
            results = serving.post(f"{address}/generate", asked | {"input_ids": prompts})
            for prompt, result in zip(prompts, results, strict=True):
                answers.append((prompt, result))
                steps = [sorted(step, key=lambda each: each[1]) for step in result["meta_info"]["output_top_logprobs"]]
                got = torch.tensor([[each[0] for each in step] for step in steps])
                serving.assert_as_exact_as_eager(model, prompt, result["output_ids"], got)
    assert results[0]["meta_info"]["cached_tokens"]
    return answers


@pytest.mark.parametrize("projected_from", [8192, 16])
def test_mla(projected_from, tmp_path, monkeypatch):
    """A cached prefix of so many tokens is projected out of the latent. A shorter one is attended to in place."""
    monkeypatch.setenv("SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD", str(projected_from))
    model = decoder("deepseek_v3", **MLA, rope_parameters=YARN, max_position_embeddings=256).bfloat16()
    model.save_pretrained(tmp_path)
    assert_as_exact_as_eager(model, tmp_path, "--attention-backend", "jitattn")


@pytest.mark.parametrize("name", ["jitattn", "fa3"])
def test_draft_steps(name, tmp_path, monkeypatch):
    """They run in EAGLE's worker. Wrong ones would change only how many tokens are accepted."""
    monkeypatch.setenv("JITATTN_SGLANG_REPLACE_FA3", str(int(name == "fa3")))
    model = decoder("llama").half()  # in bfloat16, rounding would decide some drafts
    model.save_pretrained(tmp_path)
    drafts = {"algorithm": "STANDALONE", "draft-model-path": tmp_path, "num-steps": 3, "eagle-topk": 1}
    options = [f"--speculative-{key}={value}" for key, value in (drafts | {"num-draft-tokens": 4}).items()]
    answers = assert_as_exact_as_eager(model, tmp_path, "--attention-backend", name, *options, new_tokens=12)
    for prompt, result in answers[:-1]:  # in a cached prefix, the draft keeps one token of the earlier prompt
        tokens = torch.tensor([prompt + result["output_ids"]])
        # As in EAGLE, the draft never sees a prompt's first token.
        is_right = (model(tokens[:, 1:-1]).logits.argmax(-1) == tokens[:, 2:])[0, -11:].tolist()
        steps = place = 0
        while place < len(is_right):
            steps, place = steps + 1, place + [*is_right[place : place + 3], False].index(False) + 1
        assert result["meta_info"]["spec_verify_ct"] == steps < len(is_right)


@pytest.mark.parametrize("case", ["llama-draft", *ON_A_CPU])
def test_a_case_that_a_gpu_runs(case, tmp_path, monkeypatch):
    """Shrunken. The server must call only what it has preloaded, and preload only what warm-up builds."""
    check_calls = ask._check_calls

    def check_preloads(case, record, model, server):
        check_calls(case, record, model, server)
        built = serving.kernels_of(model, server=server, kv_dtype=ask._kv_dtype(case))
        assert serving.kernels_of(record) <= serving.kernels_of(record.with_suffix(".preloaded.toml")) <= built

    monkeypatch.setattr(ask, "_check_calls", check_preloads)
    assert not main(["check", "--server", "sglang", "--cpu", "--cases", f"^{case}$", "--logs", str(tmp_path)])


@pytest.mark.parametrize("setup", speed.CACHE_GIB)
def test_the_measurement_of_speed(setup, tmp_path, monkeypatch):
    monkeypatch.setenv("JITATTN_RECORD", str(tmp_path / "calls.toml"))
    options = ["--setups", setup, "--rounds", "1", "--logs", str(tmp_path), "--json", str(tmp_path / "speed.json")]
    assert not main(["speed", "--server", "sglang", "--cpu", *options])
    rounds = json.loads((tmp_path / "speed.json").read_text())[f"{setup}: rounds"]
    assert len(rounds) == 8
    assert all(rate > 0 for (rates,) in rounds.values() for rate in rates)


def test_warm_up_covers_a_float32_model_whose_window_it_ignores(tmp_path):
    decoder("mistral").save_pretrained(tmp_path)
    command = [*COMMAND, "--model-path", tmp_path, "--attention-backend", "jitattn", "--skip-tokenizer-init"]
    with serving.running(command, "/model_info", serving.kernels_of(tmp_path, server="sglang")) as address:
        serving.post(f"{address}/generate", {"input_ids": [3, 4, 5], "sampling_params": {"max_new_tokens": 2}})


def test_the_server_generates_eager_s_text():
    options = ["--model-path", serving.PRETRAINED, "--attention-backend", "jitattn", "--dtype", "float16"]
    serving.assert_serves_eager_s_text([*COMMAND, *options], "/model_info")
