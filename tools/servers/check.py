"""Grade a server's log probabilities against float32, with jitattn and with the server's default backend.

An engine must obtain no kernel once it has started, and need none that `jitattn warmup --server` leaves out.
A server that is asked over HTTP may not compile, and has only such a bundle.
In the invariant cases, a token's log probabilities must also have the same bits however it is asked for.
"""

import argparse
import concurrent.futures as futures
import copy
import importlib
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import jitattn
from tools.benchmark.run import Figure, Run
from tools.servers import bits, images, models
from tools.servers.ask import ask
from tools.servers.case import Answer, Case
from tools.servers.process import EngineError

MOST_OF_DEFAULT = 1.25
# Where the server has no backend to compare with, transformers in bfloat16 stands in. An fp8 cache has four bits less.
MOST_OF_EAGER, MOST_OF_EAGER_IN_FP8 = 2, 2 * 16
TELLING = 0.15  # with a larger error in the baseline, a wrong kernel could pass


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", default="", metavar="REGEX", type=re.compile, help="only those whose names match")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="engines at a time")


def _log_probabilities(model: Any, answer: Answer, folder: Path) -> torch.Tensor:
    tokens = torch.tensor([answer.prompt + answer.tokens[:-1]], device=model.device)
    more = images.model_inputs(folder, answer.images, tokens) if answer.images else {}
    table = model(input_ids=tokens, **more).logits[0, -len(answer.tokens) :].float().log_softmax(-1).cpu()
    return torch.cat([row[list(step)] for row, step in zip(table, answer.log_probabilities, strict=True)])


def _error(answers: list[Answer], model: Any, folder: Path, stand_in: Any = None) -> float:
    """The mean, over the likeliest tokens of each step. With `stand_in`, it is that model's error at those tokens."""
    errors = []
    for answer in answers:
        given = torch.tensor([p for step in answer.log_probabilities for p in step.values()])
        got = given if stand_in is None else _log_probabilities(stand_in, answer, folder)
        errors.append((got - _log_probabilities(model, answer, folder)).abs())
    return float(torch.cat(errors).mean())


def _figure(case: Case, error: float, baseline: float | str, limit: float) -> Figure:
    if isinstance(baseline, str):
        return Figure(str(case), error, "", failure=f"the default backend: {baseline}")
    failure = "" if error + baseline < 2 * TELLING else "the errors are too large to compare"  # or NaN
    return Figure(str(case), error, "", baseline, limit, failure)


def _figures(cases: list[Case], settings: ModuleType, folder: Path, run: Run) -> Iterator[Figure]:
    on_gpu = run.device == "cuda"
    engines = dict.fromkeys(each for case in cases for each in (case, case.baseline)[: 1 + on_gpu])
    saved, errors = threading.Event(), dict[Case, float | str]()
    with futures.ThreadPoolExecutor(run.options.jobs) as pool:
        jobs = {pool.submit(ask, each, settings, folder, run, saved): each for each in engines}
        try:
            names = dict.fromkeys(case.model for case in cases)
            exact = {name: models.make(name, folder / name, run.device, models.shrink(run)) for name in names}
        finally:
            saved.set()
        for job in futures.as_completed(jobs):
            case = jobs[job]
            try:
                answers, note, counts = job.result()
                errors[case] = _error(answers, exact[case.model], folder / case.model)
                print(f"  {case}: {errors[case]:.4f} with {note}", flush=True)
                yield from bits.figures(case, counts, on_gpu)
            except (EngineError, jitattn.JitAttnError, torch.OutOfMemoryError) as error:  # engines share the GPU
                errors[case] = str(error)
            for each in (each for each in cases if case in (each, each.baseline) and each in errors):
                if isinstance(ours := errors[each], str):
                    yield from [Figure(str(each), failure=ours)] * (each == case)
                elif not on_gpu:
                    model = exact[case.model]
                    eager = _error(answers, model, folder / case.model, copy.deepcopy(model).bfloat16())
                    yield _figure(each, ours, eager, MOST_OF_EAGER if case.cache == "auto" else MOST_OF_EAGER_IN_FP8)
                elif each.baseline in errors:
                    yield _figure(each, ours, errors[each.baseline], MOST_OF_DEFAULT)


def main(run: Run, folder: Path) -> None:
    settings = importlib.import_module(f"tools.servers.{run.options.server}.settings")
    cases = [case for case in settings.CASES if run.options.cases.search(str(case))]
    if run.device == "cpu" and run.options.server == "sglang":
        print("Deterministic inference is left out, as SGLang refuses it on a CPU.")
        cases = [case for case in cases if not case.invariant]
    if torch.cuda.device_count() == 1 and any(case.extra == "dcp" for case in cases):
        print("Context parallelism is left out, as it takes two GPUs.")
        cases = [case for case in cases if case.extra != "dcp"]
    run.report(_figures(cases, settings, folder, run))
