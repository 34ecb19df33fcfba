"""A prepared call serves every call with the same layouts and scalars, so checks and choices are paid for once."""

import functools
import logging
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import empty_strided

from jitattn.compiler.recipe import Recipe
from jitattn.core import counts, settings
from jitattn.core.errors import JitAttnError
from jitattn.core.log import logger, warn_once
from jitattn.core.options import ATTENTION, Op
from jitattn.core.problem import Arguments, Call, Device, Problem
from jitattn.dispatch.describe import Description, Maker
from jitattn.dispatch.layers import Layer
from jitattn.dispatch.selection import Selection, forced_backend, select, select_for_variant
from jitattn.families.family import Family, Step
from jitattn.families.registry import OWN, Backend
from jitattn.runtime import kernel, launcher
from jitattn.runtime.launch import Launch

_TORCH, _FORWARD = Backend.TORCH, Op.FORWARD  # an enum is slow to give its members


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
    problem, layer = description.problem, description.layer
    if layer and (answer := layer.selections.recall(problem)):
        return answer
    forced = forced_backend(problem.backend)
    if description.has_backward and forced in (None, *OWN):
        forward = Problem(**{name: value for name, value in vars(problem).items() if name != "needs_gradients"})
        selection, family = selection_for(replace(description, problem=forward, has_backward=False))
        # On torch's own operations, an empty tensor would drop out of autograd's graph.
        if selection.backend is not Backend.TORCH or description.is_empty or 0 in problem.layouts.k.shape:
            return selection._replace(backward=select(forward.replace(op=Op.BACKWARD), forced)[0]), family
    if not description.is_empty:
        return layer.selections.select(problem, forced) if layer else select(problem, forced)
    if problem.needs_gradients:
        return select(problem, forced)[0], None
    return select_for_variant(problem.variant, problem.device, forced), None


def _selection_for_append(append: Problem, layer: Layer | None) -> tuple[Selection, Family]:
    if layer is None:
        return select(append, forced_backend(append.backend))
    return layer.selections.recall(append) or layer.selections.select(append, forced_backend(append.backend))


def prepare(description: Description) -> PreparedCall:
    """Obtains every kernel before anything runs, so that a call that fails has not written to a cache."""
    problem, append = description.problem, description.append
    selection, family = selection_for(description)
    is_torch = selection.backend is _TORCH
    if problem.op in ATTENTION:
        if is_torch and forced_backend(problem.backend) is None:
            _report_fallback(problem, selection)
        chosen = settings.current()
        if chosen.record or chosen.lockfile or chosen.compile != "allow":
            from jitattn.aot import recording

            recording.note(problem)
    work = [(problem, family)] if family else []
    if append and append.batch:
        appender, family = select(append, _TORCH) if is_torch else _selection_for_append(append, description.layer)
        if appender.backend is _TORCH and not is_torch:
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
    needs_no_kernel = problem.op is Op.BACKWARD and 0 in problem.layouts.k.shape
    if problem.device.kind != "cpu" and not needs_no_kernel:
        counts.add("fallbacks")
        logger.info("%s with q %s falls back to %s", problem.variant.name, problem.layouts.q.shape, selection)
        what = "a backward pass" if problem.op is Op.BACKWARD else "a call"
        advice = " For inference, call under torch.no_grad()." * problem.needs_gradients
        warn_once(f"No kernel serves {what}, so it runs much more slowly, on {selection}.{advice}")


class _Operands:
    """Where the steps of a problem find their tensors, and the kernels that they have used. No size changes these."""

    def __init__(self, description: Description, problem: Problem, has_scratch: bool, earlier: "_Operands | None"):
        """`earlier` are those of the launches that go before."""
        self.names = (*vars(problem.layouts), *["partials"] * has_scratch)
        self.sources = tuple(map(description.renamed.get(problem.op, {}).get, self.names, self.names))
        picked = earlier.picked if earlier else ()
        lacks_keys = problem.op is Op.FORWARD and 0 in problem.layouts.k.shape
        self.slots = ("",) * len(picked) + self.names
        own = _without_keys(self.names, self.sources) if lacks_keys else self.sources
        self.picked: tuple[str, ...] = picked + own
        self.pick = _picker(*self.picked)
        self.kernels: dict[Recipe, kernel.Kernel] = {}

    def load(self, recipe: Recipe, device: Device) -> kernel.Kernel:
        built = replace(recipe, arch=device.stand_in) if device.stand_in else recipe
        return self.kernels.setdefault(recipe, kernel.load(built, device.index))


def _assembled(description: Description, work: Sequence[tuple[Problem, Family]]) -> PreparedCall:
    known: dict[Hashable, _Operands] = description.layer.operands if description.layer else {}
    launches, scratch_bytes, launched = b"", 0, None
    before: tuple[Callable[[Call], object], ...] = ()
    after = before
    for problem, family in work:
        steps: Sequence[Any] = family.steps(problem)
        device, needed = problem.device, 0
        for step in steps:
            if type(step) is Launch and step.scratch_bytes > needed:
                needed = step.scratch_bytes
        if needed > scratch_bytes:
            scratch_bytes = needed
        if (operands := known.get(key := (problem.op, needed > 0, launched))) is None:
            operands = known[key] = _Operands(description, problem, needed > 0, launched)
        if type(steps[0]) is not Launch or device.kind == "cpu":
            on_the_host = _on_the_host(steps, operands.names, operands.sources)
            before, after = (before, after + on_the_host) if launches else (before + on_the_host, after)
            continue
        for step in steps:
            loaded = operands.kernels.get(step.recipe) or operands.load(step.recipe, device)
            launches += loaded.pack(step, operands.slots)
        launched = operands
    makers = tuple(description.makers)
    if scratch_bytes:
        makers += (("partials", _scratch(scratch_bytes, description.device)),)
    if "out" in description.renamed.get(_FORWARD, ()):
        after += (_unstage,)
    pick = launched.pick if launched else tuple
    # Thousands of these are kept, so they share what they can: the garbage collector visits whatever is their own.
    return tuple.__new__(PreparedCall, (makers, before, launches, pick, after, description.differentiable))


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
    return operator.itemgetter(*names)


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
