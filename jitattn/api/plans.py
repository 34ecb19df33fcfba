"""A plan runs every call that has the same layouts and scalars, so checks and choices are paid for once."""

import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, empty_like, empty_strided  # the quickest of torch's allocators to call

from jitattn import counts, settings
from jitattn.api.call import FIRST_THAT_SERVES, Options, Tensors
from jitattn.api.describe import Description, Substitute, contiguous_copy
from jitattn.backends import selector
from jitattn.backends.protocol import AppendRunner, Runner
from jitattn.backends.selector import BACKENDS, Backend, Selection
from jitattn.errors import JitAttnError
from jitattn.log import logger, warn_once
from jitattn.problem import AppendOperands, AppendProblem, Extras, Operands, Problem

# Takes the fields of `Tensors`, in their order, and returns out and lse.
Plan: TypeAlias = Callable[[Sequence[Any], Extras], tuple[Tensor, Tensor | None]]

_OPERANDS = len(Operands._fields)
_named = tuple.__new__  # makes a NamedTuple in half the time of its constructor

_Q, _OUT, _LSE, _SEQUSED_K = map(Tensors._fields.index, ("q", "out", "lse", "seqused_k"))

# Picks the append's operands from the tensors that attention gets, followed by the three that the append's step adds.
_SOURCES = (*Tensors._fields, "cache_seqlens", "q_to_rotate", "rotated_q")
_RENAMED = {
    "k": "k_new",
    "v": "v_new",
    "k_cache": "k",
    "v_cache": "v",
    "new_seqlens": "seqused_k",
    "q": "q_to_rotate",
}
_append_operands = operator.itemgetter(*(_SOURCES.index(_RENAMED.get(name, name)) for name in AppendOperands._fields))


def _forced(options: Options) -> Backend | None:
    if options.backend is None:
        return selector.forced_backend()
    return None if options.backend == FIRST_THAT_SERVES else BACKENDS[options.backend]


def selection_for(description: Description, options: Options) -> Selection:
    forced, problem = _forced(options), description.problem
    if description.is_empty and not problem.needs_gradients:  # backends are promised a row of q
        return selector.select_for_variant(problem.variant, problem.device, forced)
    return selector.select(problem, forced)


def make_plan(description: Description, options: Options, device: torch.device) -> Plan:
    """Obtains every kernel before anything runs, so that a call that fails has not written to a cache."""
    problem, append = description.problem, description.append
    selection = selection_for(description, options)
    if selection.backend is Backend.TORCH and _forced(options) is None:
        _report_fallback(problem, selection)
    if settings.current().watches_calls:
        from jitattn.warming import calls

        calls.note(problem)

    try:
        runner = (
            (lambda *_: None) if description.is_empty else selector.implementation(selection.backend).prepare(problem)
        )
        append_runner = _prepare_append(append, problem, selection.backend) if append and append.batch else None
    except JitAttnError as error:
        if problem.device.kind == "cuda" and torch.cuda.is_current_stream_capturing():
            raise JitAttnError(
                f"{problem.variant.name} was not prewarmed before CUDA graph capture. "
                f"Run `jitattn warmup`, or make the call once before capturing it. {error}"
            ) from error
        raise

    # The steps are wrapped around attention from the last to the first, so the usual call pays for none of them.
    plan = _attention(problem, _staged(runner) if description.stages_out else runner, device)
    plan = _substituting(description.late_substitutes, plan)
    if append and append_runner:
        plan = _appending(append, append_runner, device, plan)
    plan = _substituting(description.substitutes, plan)
    return _logged(problem, selection.backend, plan) if logger.isEnabledFor(logging.DEBUG) else plan


def _prepare_append(append: AppendProblem, problem: Problem, attention: Backend) -> AppendRunner:
    selection = selector.select_for_append(append, attention)
    if selection.reasons:
        _report_fallback(problem, selection)
    return selector.appender(selection.backend).prepare_append(append)


def _report_fallback(problem: Problem, selection: Selection) -> None:
    on_gpu = problem.device.kind != "cpu"
    if on_gpu:
        counts.add("fallbacks")
        logger.info("%s with q %s falls back to %s", problem.variant.name, problem.layouts.q.shape, selection)
    if problem.needs_gradients:
        warn_once(
            "A call that needs gradients runs on the torch backend, as jitattn's kernels have no backward pass. "
            "For inference, call under torch.inference_mode() or torch.no_grad()."
        )
    elif on_gpu:
        warn_once(f"No kernel serves a call, so it runs much more slowly, on {selection}.")


def _attention(problem: Problem, runner: Runner, device: torch.device) -> Plan:
    out_layout, lse_layout = problem.layouts.out, problem.layouts.lse
    shape, strides, dtype = out_layout.shape, out_layout.strides, getattr(torch, out_layout.dtype)
    like_q = out_layout == problem.layouts.q  # `empty_like` has no arguments to parse, which saves a microsecond

    def plan(tensors: Sequence[Any], extras: Extras) -> tuple[Tensor, Tensor | None]:
        operands = list(tensors[:_OPERANDS])
        out, lse = operands[_OUT], operands[_LSE]
        if out is None:
            out = empty_like(operands[_Q]) if like_q else empty_strided(shape, strides, dtype=dtype, device=device)
            operands[_OUT] = out
        if lse is None and lse_layout is not None:
            lse = operands[_LSE] = empty_strided(
                lse_layout.shape, lse_layout.strides, dtype=torch.float32, device=device
            )
        runner(_named(Operands, operands), extras)
        return out, lse

    return plan


def _staged(runner: Runner) -> Runner:
    def run(operands: "Operands[Tensor]", extras: Extras) -> None:
        staged = contiguous_copy(operands.out)  # not empty, since padding rows keep their contents
        runner(operands._replace(out=staged), extras)
        operands.out.copy_(staged)

    return run


def _substituting(substitutes: dict[str, Substitute], then: Plan) -> Plan:
    if not substitutes:
        return then
    places = [(Tensors._fields.index(field), make) for field, make in substitutes.items()]

    def plan(tensors: Sequence[Any], extras: Extras) -> tuple[Tensor, Tensor | None]:
        given, changed = _named(Tensors, tensors), list(tensors)
        for place, make in places:
            changed[place] = make(given)
        return then(changed, extras)

    return plan


def _appending(problem: AppendProblem, runner: AppendRunner, device: torch.device, then: Plan) -> Plan:
    rotated = problem.layouts.rotated_q

    def plan(tensors: Sequence[Any], extras: Extras) -> tuple[Tensor, Tensor | None]:
        cache_seqlens = tensors[_SEQUSED_K]
        changed = [*tensors, cache_seqlens, None, None]
        changed[_SEQUSED_K] = empty_like(cache_seqlens)
        if rotated is not None:
            q = changed[-2] = tensors[_Q]
            changed[-1] = changed[_Q] = empty_strided(rotated.shape, rotated.strides, dtype=q.dtype, device=device)
        runner(*_append_operands(changed))
        return then(changed, extras)

    return plan


def _logged(problem: Problem, backend: Backend, then: Plan) -> Plan:
    shapes = ", ".join(f"{field} {layout.shape}" for field, layout in problem.layouts._asdict().items() if layout)

    def plan(tensors: Sequence[Any], extras: Extras) -> tuple[Tensor, Tensor | None]:
        logger.debug("%s on %s: %s", problem.variant.name, backend, shapes)
        return then(tensors, extras)

    return plan
