"""vLLM's engine, in this process."""

import time
from typing import Any
from unittest import mock

import jitattn
from tools.servers.case import TOP, Answer, Prompt, Step
from tools.servers.images import picture

_engines: list[Any] = []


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


def _steps(steps: list[Any]) -> list[Step]:
    """vLLM adds the token that came next, wherever it ranks."""
    tops = (sorted(step.items(), key=lambda each: -each[1].logprob)[:TOP] for step in steps)
    return [{token: entry.logprob for token, entry in top} for top in tops]


def answer(batch: list[Prompt], new_tokens: int, banned: int = 0) -> list[Answer]:
    """The first `banned` tokens are never drawn, since the reference would take one for a part of an image."""
    prompts: list[dict[str, Any]] = [{"prompt_token_ids": each.tokens} for each in batch]
    for prompt, each in zip(prompts, batch, strict=True):
        prompt |= {"multi_modal_data": {"image": list(map(picture, each.images))}} if each.images else {}
    bias, answers = dict.fromkeys(range(banned), -100.0) or None, []
    results = _generate(prompts, [new_tokens] * len(batch), logprobs=TOP, logit_bias=bias)
    for each, result in zip(batch, results, strict=True):
        (output,) = result.outputs
        tokens, steps = [*output.token_ids], _steps(output.logprobs)
        answers.append(Answer(result.prompt_token_ids, each.images, tokens, steps, result.num_cached_tokens))
    return answers


def prefill(prompts: list[list[int]]) -> list[list[Step]]:
    """What each token but the last of each prompt predicts."""
    results = _generate([{"prompt_token_ids": each} for each in prompts], [1] * len(prompts), prompt_logprobs=TOP)
    return [_steps(each.prompt_logprobs[1:]) for each in results]


def forget() -> None:
    if not _engines[0].reset_prefix_cache():
        raise RuntimeError("the cache was not emptied")


def set_budget(tokens: int) -> None:
    """Of each step from now on. The patch fails if a release has no such attribute."""
    scheduler = _engines[0].llm_engine.engine_core.engine_core.scheduler
    mock.patch.object(scheduler, "max_num_scheduled_tokens", tokens).start()


def split_keys() -> None:
    """For the control, before `start`: all of vLLM stays invariant but attention."""
    mock.patch("jitattn.integrations.vllm.backend.num_splits", lambda: 0).start()


def drafts() -> tuple[int, int]:
    """How many tokens were accepted, and how many steps had drafts."""
    counts = {each.name: each.value for each in _engines[0].get_metrics() if hasattr(each, "value")}
    return counts["vllm:spec_decode_num_accepted_tokens"], counts["vllm:spec_decode_num_drafts"]


def obtained() -> dict[str, int]:
    return {name: count for name, count in jitattn.stats().items() if isinstance(count, int) and count}


def backends() -> str:
    layers = _engines[0].llm_engine.vllm_config.compilation_config.static_forward_context.values()
    return ", ".join(sorted({each.attn_backend.get_name() for each in layers if hasattr(each, "attn_backend")}))
