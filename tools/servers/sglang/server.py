"""`sglang.launch_server`, asked for a batch at a time."""

import json
import time
from typing import Any

from tools.servers import images, loopback
from tools.servers.case import TOP, Answer, Prompt, Step

_results: list[dict[str, Any]] = []


def start(arguments: dict[str, Any], environment: dict[str, str] | None = None) -> None:
    loopback.serve(["sglang.launch_server"], arguments, environment or {}, "/model_info")
    loopback.ask("/freeze_gc", {})  # without its warm-up, the server may ask for that before it listens


def _body(prompts: list[list[int]], new_tokens: list[int], **more: Any) -> dict[str, Any]:
    sampling = [{"max_new_tokens": count, "temperature": 0, "ignore_eos": True, **more} for count in new_tokens]
    return {"input_ids": prompts, "sampling_params": sampling}


def seconds(prompts: list[list[int]], new_tokens: list[int]) -> float:
    began = time.perf_counter()
    loopback.ask("/generate", _body(prompts, new_tokens))
    return time.perf_counter() - began


def decode_rate(prompts: list[list[int]], new_tokens: int, unclocked: int) -> float:
    """Tokens a second, from when each request has its first token until all end. The prompts must be in the cache.

    Only a request's first and last tokens are streamed, or HTTP would set the pace. So `unclocked` is unused.
    """
    body = _body(prompts, [new_tokens] * len(prompts), stream_interval=new_tokens) | {"stream": True}
    counts, marks = dict[int, int](), []
    with loopback.reply("/generate", body) as lines:
        for event in (json.loads(line.removeprefix(b"data:")) for line in lines if line.startswith(b"data: {")):
            counts[event["index"]] = event["meta_info"]["completion_tokens"]
            if len(counts) == len(prompts):
                marks.append((time.perf_counter(), sum(counts.values())))
    return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])


def _generate(prompts: list[list[int]], new_tokens: int, **more: Any) -> list[dict[str, Any]]:
    body = _body(prompts, [new_tokens] * len(prompts)) | {"return_logprob": True, "top_logprobs_num": TOP}
    results: list[dict[str, Any]] = json.loads(loopback.ask("/generate", body | more))
    _results.extend(each["meta_info"] for each in results)
    return results


def _steps(tops: list[Any]) -> list[Step]:
    return [{token: probability for probability, token, _ in step} for step in tops]


def answer(prompts: list[Prompt], new_tokens: int, banned: int = 0) -> list[Answer]:
    """An answer ends at one of the first `banned` tokens, since the reference would take it for a part of an image."""
    more: dict[str, Any] = {"return_prompt_token_ids": True}
    if any(each.images for each in prompts):
        more["image_data"] = [[*map(images.as_url, each.images)] for each in prompts]
    answers = []
    for prompt, result in zip(prompts, _generate([each.tokens for each in prompts], new_tokens, **more), strict=True):
        tokens, details = result["output_ids"], result["meta_info"]
        count = next((place + 1 for place, token in enumerate(tokens) if token < banned), len(tokens))
        steps = _steps(details["output_top_logprobs"][:count])
        answers.append(
            Answer(result["prompt_token_ids"], prompt.images, tokens[:count], steps, details["cached_tokens"])
        )
    return answers


def prefill(prompts: list[list[int]]) -> list[list[Step]]:
    """What each token but the last of each prompt predicts."""
    return [_steps(each["meta_info"]["input_top_logprobs"][1:]) for each in _generate(prompts, 1, logprob_start_len=0)]


def forget() -> None:
    loopback.ask("/flush_cache?timeout=60", {})  # it waits for the scheduler to be idle


def drafts() -> tuple[int, int]:
    """How many tokens were accepted, and how many steps had drafts. The prefill and each step give one of their own."""
    steps = sum(each.get("spec_verify_ct", 0) for each in _results)
    return sum(each["completion_tokens"] - 1 for each in _results) - steps if steps else 0, steps


def backends() -> str:
    flags = json.loads(loopback.ask("/server_info"))
    names = (flags[f"{role}_backend"] for role in ("attention", "dsa_prefill", "dsa_decode", "dsv4_prefill"))
    return ", ".join(name for name in names if name not in (None, "auto"))
