"""`sglang.launch_server`, asked for a batch at a time."""

import json
from typing import Any

from tools.servers import images, loopback
from tools.servers.case import TOP, Answer, Prompt, Step

_results: list[dict[str, Any]] = []


def start(arguments: dict[str, Any], environment: dict[str, str]) -> None:
    loopback.serve(["sglang.launch_server"], arguments, environment, "/model_info")


def _generate(prompts: list[list[int]], new_tokens: int, **more: Any) -> list[dict[str, Any]]:
    sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True, "top_logprobs_num": TOP}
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
    return ", ".join(filter(None, (flags[f"{role}_backend"] for role in ("attention", "dsa_prefill", "dsa_decode"))))
