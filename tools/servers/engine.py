"""What runs in an engine's process."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from typing import Any, NamedTuple
from unittest import mock

import jitattn
from tools.servers.images import picture

TOP = 5  # log probabilities a token
_engines: list[Any] = []
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Answer(NamedTuple):
    prompt: list[int]  # with its images expanded
    images: tuple[int, ...]
    tokens: list[int]
    log_probabilities: list[dict[int, float]]
    cached: int


def load() -> None:
    from vllm import LLM  # noqa: F401


def start(arguments: dict[str, Any]) -> None:
    from vllm import LLM

    _engines.append(LLM(**arguments))


def _generate(prompts: list[dict[str, Any]], new_tokens: list[int], **more: Any) -> Any:
    from vllm import SamplingParams

    asked = [SamplingParams(max_tokens=n, temperature=0, ignore_eos=True, detokenize=False, **more) for n in new_tokens]
    return _engines[0].generate(prompts, asked, use_tqdm=False)


def seconds(prompts: list[list[int]], new_tokens: list[int]) -> float:
    began = time.perf_counter()
    _generate([{"prompt_token_ids": each} for each in prompts], new_tokens)
    return time.perf_counter() - began


def decode_rate(prompts: list[list[int]], new_tokens: int, unclocked: int) -> float:
    """Tokens a second, from when each request has `unclocked` tokens until the first ends."""
    core, marks = _engines[0].llm_engine, []
    step, scheduler = core.step, core.engine_core.engine_core.scheduler

    def clocked_step() -> Any:
        outputs = step()
        counts = [request.num_output_tokens for request in scheduler.running]
        if len(counts) == len(prompts) and min(counts) >= unclocked:
            marks.append((time.perf_counter(), sum(counts)))
        return outputs

    with mock.patch.object(core, "step", clocked_step):
        seconds(prompts, [new_tokens] * len(prompts))
    return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])


def answer(batches: list[Any], new_tokens: int, banned: int) -> list[Answer]:
    """The first `banned` tokens are never drawn, since the reference would take one for a part of an image."""
    answers = []
    for batch in batches:
        prompts = [{"prompt_token_ids": each.tokens} for each in batch]
        for prompt, each in zip(prompts, batch, strict=True):
            prompt |= {"multi_modal_data": {"image": list(map(picture, each.images))}} if each.images else {}
        bias = dict.fromkeys(range(banned), -100.0) or None
        results = _generate(prompts, [new_tokens] * len(batch), logprobs=TOP, logit_bias=bias)
        for each, result in zip(batch, results, strict=True):
            (output,) = result.outputs
            steps = [{token: entry.logprob for token, entry in step.items()} for step in output.logprobs]
            answers.append(
                Answer(result.prompt_token_ids, each.images, [*output.token_ids], steps, result.num_cached_tokens)
            )
    return answers


def drafts() -> tuple[int, int]:
    """How many tokens were accepted, and how many steps had drafts."""
    counts = {each.name: each.value for each in _engines[0].get_metrics() if hasattr(each, "value")}
    return counts["vllm:spec_decode_num_accepted_tokens"], counts["vllm:spec_decode_num_drafts"]


def obtained() -> dict[str, int]:
    return {name: count for name, count in jitattn.stats().items() if isinstance(count, int) and count}


def backends() -> str:
    layers = _engines[0].llm_engine.vllm_config.compilation_config.static_forward_context.values()
    return ", ".join(sorted({each.attn_backend.get_name() for each in layers if hasattr(each, "attn_backend")}))


def _serve(arguments: dict[str, Any], environment: dict[str, str]) -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = arguments | {"host": "127.0.0.1", "port": port, "enable_prompt_tokens_details": True}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", options.pop("model")]
    for name, value in options.items():
        text = json.dumps(value) if isinstance(value, dict) else str(value)
        command += [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
    server = subprocess.Popen(command, env=os.environ | environment)
    while server.poll() is None:
        try:
            _direct.open(f"http://127.0.0.1:{port}/health").close()
            return f"http://127.0.0.1:{port}"
        except OSError:
            time.sleep(0.5)
    raise RuntimeError("the server has ended")


def answer_over_http(
    arguments: dict[str, Any], environment: dict[str, str], batches: list[Any], new_tokens: int
) -> list[Answer]:
    address, answers = _serve(arguments, environment), []
    for prompt in (each.tokens for batch in batches for each in batch):
        body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "logprobs": TOP}
        data = json.dumps(body | {"return_tokens_as_token_ids": True}).encode()
        request = urllib.request.Request(f"{address}/v1/completions", data, {"Content-Type": "application/json"})
        with _direct.open(request) as response:
            result = json.load(response)
        found, details = result["choices"][0]["logprobs"], result["usage"].get("prompt_tokens_details") or {}
        tokens = [int(each.removeprefix("token_id:")) for each in found["tokens"]]
        steps = [{int(each.removeprefix("token_id:")): p for each, p in step.items()} for step in found["top_logprobs"]]
        answers.append(Answer(prompt, (), tokens, steps, details.get("cached_tokens", 0)))
    return answers
