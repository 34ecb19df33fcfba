"""A prepared call serves every call with the same layouts and scalars, so checks and choices are paid for once."""

import functools
import logging
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import empty_strided

from jitattn.core import counts, settings
from jitattn.core.errors import JitAttnError
from jitattn.core.log import logger, warn_once
from jitattn.core.options import ATTENTION, Op
from jitattn.core.problem import Arguments, Call, Problem
from jitattn.dispatch.describe import Description, Maker
from jitattn.dispatch.selection import Selection, forced_backend, select, select_for_variant
from jitattn.families.family import Family, Step
from jitattn.families.registry import OWN, Backend
from jitattn.runtime import kernel, launcher
from jitattn.runtime.launch import Launch


class PreparedCall(NamedTuple):
    """Its fields are in the order of its steps. Most calls make their `out`, and have launches and nothing else."""

    makers: Sequence[tuple[str, Maker]] = ()  # copies, results and scratch, which join the call's tensors
    before: Sequence[Callable[[Call], object]] = ()
    launches: bytes = b""  # the launcher enqueues all of them in one step
    pick: Callable[[Call], Sequence[Any]] = tuple  # their tensors
    after: Sequence[Callable[[Call], object]] = ()
    differentiable: tuple[str, ...] = ()

    def run(self, call: Call) -> None:
        makers, before, launches, pick, after, _ = self
        for name, make in makers:
            call[name] = make(call)
        for step in before:
            step(call)
        if launches:
            launcher.launch(launches, *pick(call))
        for step in after:
            step(call)


def selection_for(description: Description) -> tuple[Selection, Family | None]:
    """Families are promised a row of q, so a call with none gets no family."""
    problem = description.problem
    forced = forced_backend(problem.backend)
    if description.has_backward and forced in (None, *OWN):
        forward = Problem(**{name: value for name, value in vars(problem).items() if name != "needs_gradients"})
        selection, family = selection_for(replace(description, problem=forward, has_backward=False))
        # On torch's own operations, an empty tensor would drop out of autograd's graph.
        if selection.backend is not Backend.TORCH or description.is_empty or 0 in problem.layouts.k.shape:
            return selection._replace(backward=select(forward.replace(op=Op.BACKWARD), forced)[0]), family
    if not description.is_empty:
        return select(problem, forced)
    if problem.needs_gradients:
        return select(problem, forced)[0], None
    return select_for_variant(problem.variant, problem.device, forced), None


def prepare(description: Description) -> PreparedCall:
    """Obtains every kernel before anything runs, so that a call that fails has not written to a cache."""
    problem, append, selections = description.problem, description.append, description.selections
    forced, choose = forced_backend(problem.backend), selections.select if selections else select
    is_usual = selections and not description.is_empty
    selection, family = choose(problem, forced) if is_usual else selection_for(description)
    is_torch = selection.backend is Backend.TORCH
    if problem.op in ATTENTION:
        if is_torch and forced is None and not (problem.op is Op.BACKWARD and 0 in problem.layouts.k.shape):
            _report_fallback(problem, selection)
        chosen = settings.current()
        if chosen.record or chosen.lockfile or chosen.compile != "allow":
            from jitattn.aot import recording

            recording.note(problem)
    work = [(problem, family)] if family else []
    if append and append.batch:
        appender, family = choose(append, Backend.TORCH if is_torch else forced)
        if appender.backend is Backend.TORCH and not is_torch:
            _report_fallback(problem, appender)
        work.insert(0, (append, family))
    try:
        prepared = _assembled(description, work)
    except JitAttnError as error:
        if problem.device.kind == "cuda" and torch.cuda.is_current_stream_capturing():
            raise JitAttnError(
                f"{problem.variant.name} was not prewarmed before CUDA graph capture. "
                f"Run `jitattn warmup`, or make the call once before capturing it. {error}"
            ) from error
        raise
    if logger.isEnabledFor(logging.DEBUG) and problem.op is Op.FORWARD:
        return _logged(prepared, problem, selection)
    return prepared


def _logged(prepared: PreparedCall, problem: Problem, selection: Selection) -> PreparedCall:
    shapes = ", ".join(f"{name} {layout.shape}" for name, layout in vars(problem.layouts).items())
    line = f"{problem.variant.name} on {selection.backend}: {shapes}"
    return prepared._replace(before=(lambda _: logger.debug("%s", line), *prepared.before))


def _report_fallback(problem: Problem, selection: Selection) -> None:
    if problem.device.kind != "cpu":
        counts.add("fallbacks")
        logger.info("%s with q %s falls back to %s", problem.variant.name, problem.layouts.q.shape, selection)
        what = "a backward pass" if problem.op is Op.BACKWARD else "a call"
        advice = " For inference, call under torch.no_grad()." * problem.needs_gradients
        warn_once(f"No kernel serves {what}, so it runs much more slowly, on {selection}.{advice}")


def _assembled(description: Description, work: Sequence[tuple[Problem, Family]]) -> PreparedCall:
    launches, scratch_bytes = b"", 0
    picked: tuple[str, ...] = ()
    before: tuple[Callable[[Call], object], ...] = ()
    after = before
    for problem, family in work:
        steps: Sequence[Any] = family.steps(problem)
        device, names, needed = problem.device, tuple(vars(problem.layouts)), 0
        for step in steps:
            if type(step) is Launch and step.scratch_bytes > needed:
                needed = step.scratch_bytes
        if needed:
            scratch_bytes, names = max(scratch_bytes, needed), (*names, "partials")
        renamed = description.renamed.get(problem.op)
        sources = tuple(map(renamed.get, names, names)) if renamed else names
        if type(steps[0]) is not Launch or device.kind == "cpu":
            on_the_host = _on_the_host(steps, names, sources)
            before, after = (before, after + on_the_host) if launches else (before + on_the_host, after)
            continue
        slots = ("",) * len(picked) + names
        for step in steps:
            recipe = replace(step.recipe, arch=device.stand_in) if device.stand_in else step.recipe
            launches += kernel.load(recipe, device.index).pack(step, slots)
        if problem.op is Op.FORWARD and 0 in problem.layouts.k.shape:
            sources = _without_keys(names, sources)
        picked += sources
    makers = description.makers
    if scratch_bytes:
        makers = [*makers, ("partials", _scratch(scratch_bytes, description.device))]
    if "out" in description.renamed.get(Op.FORWARD, ()):
        after += (_unstage,)
    # Thousands of these are kept, so they share what they can: the garbage collector visits whatever is their own.
    return PreparedCall(tuple(makers), before, launches, _picker(*picked), after, description.differentiable)


def _without_keys(names: Sequence[str], sources: Sequence[str]) -> tuple[str, ...]:
    """An empty k or v has no address for a tensor map, so q stands in."""
    q = sources[names.index("q")]
    return tuple(q if name in ("k", "v") else each for name, each in zip(names, sources, strict=True))


@functools.lru_cache(maxsize=1024)
def _scratch(size: int, device: torch.device) -> Maker:
    return lambda _: empty_strided((size,), (1,), dtype=torch.uint8, device=device)


def _unstage(call: Call) -> None:
    call["out"].copy_(call["staged_out"])


@functools.lru_cache(maxsize=1024)
def _picker(*names: str) -> Callable[[Call], Sequence[Any]]:
    return operator.itemgetter(*names) if names else tuple


def _on_the_host(
    steps: Sequence[Step], names: Sequence[str], sources: Sequence[str]
) -> tuple[Callable[[Call], object], ...]:
    return tuple(functools.partial(_run_step, step, names, sources) for step in steps)


def _run_step(step: Step, names: Sequence[str], sources: Sequence[str], call: Call) -> None:
    tensors = {name: call[source] for name, source in zip(names, sources, strict=True)}
    if isinstance(step, Launch):
        from jitattn.runtime import interpreter

        interpreter.run(step, tensors)
    else:
        step(Arguments(**tensors, hooks=call.get("hooks")))
