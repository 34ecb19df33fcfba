"""SGLang's server generates with the backend, on SGLang's own platform for CPUs."""

import sys

import pytest
import torch

from tests.integrations.models import decoder
from tests.integrations.servers import serving

COMMAND = [sys.executable, "-m", "sglang.launch_server", "--device", "cpu"]
COMMAND += ["--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"]
COMMAND += ["--disable-overlap-schedule", "--max-total-tokens", "512", "--context-length", "128"]
COMMAND += ["--chunked-prefill-size", "32", "--max-running-requests", "4", "--skip-server-warmup"]
WINDOWED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(("family", "name"), [("gemma3_text", "jitattn"), ("gemma2", "fa3")])
def test_the_server_is_as_exact_as_eager(family, name, tmp_path, monkeypatch):
    monkeypatch.setenv("JITATTN_SGLANG_REPLACE_FA3", str(int(name == "fa3")))
    model = decoder(family, **WINDOWED, hidden_act="gelu_pytorch_tanh").bfloat16()
    model.save_pretrained(tmp_path)
    asked = {"sampling_params": {"max_new_tokens": 4, "temperature": 0}, "return_logprob": True, "top_logprobs_num": 97}
    command = [*COMMAND, "--model-path", tmp_path, "--attention-backend", name, "--skip-tokenizer-init"]
    with serving.running(command, "/model_info", serving.kernels_of(tmp_path, server="sglang")) as address:
        for prompts in serving.PROMPTS:
            results = serving.post(f"{address}/generate", asked | {"input_ids": prompts})
            for prompt, result in zip(prompts, results, strict=True):
                steps = [sorted(step, key=lambda each: each[1]) for step in result["meta_info"]["output_top_logprobs"]]
                got = torch.tensor([[each[0] for each in step] for step in steps])
                serving.assert_as_exact_as_eager(model, prompt, result["output_ids"], got)
    assert results[0]["meta_info"]["cached_tokens"]


def test_warm_up_covers_a_float32_model_whose_window_it_ignores(tmp_path):
    decoder("mistral").save_pretrained(tmp_path)
    command = [*COMMAND, "--model-path", tmp_path, "--attention-backend", "jitattn", "--skip-tokenizer-init"]
    with serving.running(command, "/model_info", serving.kernels_of(tmp_path, server="sglang")) as address:
        serving.post(f"{address}/generate", {"input_ids": [3, 4, 5], "sampling_params": {"max_new_tokens": 2}})


def test_the_server_generates_eager_s_text():
    options = ["--model-path", serving.PRETRAINED, "--attention-backend", "jitattn", "--dtype", "float16"]
    serving.assert_serves_eager_s_text([*COMMAND, *options], "/model_info")
