"""Asks an engine for the same tokens in several ways, and counts those whose log probabilities differ in any bit."""

import dataclasses
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import NamedTuple

from tools.benchmark.run import Figure
from tools.servers.case import Answer, Case, Prompt, Step
from tools.servers.process import EngineError, Process


class Count(NamedTuple):
    differing: int
    total: int


def _count(ours: list[list[Step]], theirs: list[list[Step]]) -> Count:
    """Values are compared without their tokens, since a tie for the last place may go either way."""
    pairs = [pair for requests in zip(ours, theirs, strict=True) for pair in zip(*requests, strict=True)]
    return Count(sum(sorted(a.values()) != sorted(b.values()) for a, b in pairs), len(pairs))


def counts(
    process: Process, engine: ModuleType, prompts: list[Prompt], new_tokens: int, budgets: Sequence[int]
) -> dict[str, Count]:
    """Each way is held against the prompts asked one by one, with an empty cache."""

    def decoded(batch: list[Prompt], starts: Sequence[Prompt] = ()) -> list[Answer]:
        process.call(engine.forget)
        if starts:
            process.call(engine.answer, starts, 1)
        answers: list[Answer] = process.call(engine.answer, batch, new_tokens)
        if starts and not any(each.cached for each in answers):
            raise EngineError("no prefix was found in the cache")
        return answers

    def prefilled(batch: list[list[int]]) -> list[list[Step]]:
        process.call(engine.forget)
        return process.call(engine.prefill, batch)

    def steps(answers: list[Answer]) -> list[list[Step]]:
        return [each.log_probabilities for each in answers]

    alone = [answer for each in prompts for answer in decoded([each])]
    texts = [each.prompt + each.tokens for each in alone]
    whole = [rows for each in texts for rows in prefilled([each])]

    def together() -> Count:
        return _count(steps(alone) + whole, steps(decoded(prompts)) + prefilled(texts))

    found = {"decoded and prefilled": _count(steps(alone), [rows[-new_tokens:] for rows in whole])}
    found["in a batch"] = together()
    starts = [Prompt(each.tokens[: len(each.tokens) * 3 // 4 + 1]) for each in prompts]
    found["after a cached prefix"] = _count(steps(alone), steps(decoded(prompts, starts)))
    for budget in budgets:
        process.call(engine.set_budget, budget)
        found[f"in steps of {budget} tokens"] = together()
    return found


def figures(case: Case, found: dict[str, Count], on_gpu: bool) -> Iterator[Figure]:
    """The control must differ, or the comparison would show nothing.

    The server's own backend is only reported. So is `torch`, which serves a CPU and promises no such bits.
    """
    is_held = on_gpu and not case.default and case.extra != "control"
    for way, (differing, total) in found.items():
        figure = Figure(f"{case}: {way}", differing, f"of {total} tokens differ")
        yield dataclasses.replace(figure, limit=0) if is_held else figure
    if case.extra == "control" and not any(each.differing for each in found.values()):
        yield Figure(f"{case}: bits", failure="splitting the keys changed none")
