"""`vllm serve`, asked for one completion at a time."""

import json
from typing import Any

from tools.servers import loopback
from tools.servers.case import TOP, Answer, Prompt


def start(arguments: dict[str, Any], environment: dict[str, str]) -> None:
    options = arguments | {"enable_prompt_tokens_details": True}
    loopback.serve(["vllm.entrypoints.cli.main", "serve", options.pop("model")], options, environment, "/health")


def answer(prompts: list[Prompt], new_tokens: int, banned: int = 0) -> list[Answer]:
    return [_answer(each.tokens, new_tokens) for each in prompts]


def _answer(prompt: list[int], new_tokens: int) -> Answer:
    body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "logprobs": TOP}
    result = json.loads(loopback.ask("/v1/completions", body | {"return_tokens_as_token_ids": True}))
    found, details = result["choices"][0]["logprobs"], result["usage"].get("prompt_tokens_details") or {}
    tokens = [int(each.removeprefix("token_id:")) for each in found["tokens"]]
    steps = [{int(each.removeprefix("token_id:")): p for each, p in step.items()} for step in found["top_logprobs"]]
    return Answer(prompt, (), tokens, steps, details.get("cached_tokens", 0))


def backends() -> str:
    return "the server"
