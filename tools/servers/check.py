"""Grade vLLM's log probabilities against float32, with jitattn and with vLLM's default backend.

An engine must obtain no kernel once it has started, and need none that `jitattn warmup --server vllm` leaves out.
The server that is asked over HTTP may not compile, and has only such a bundle.
"""

import argparse
import concurrent.futures as futures
import contextlib
import copy
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import jitattn
from tools.benchmark.run import Figure, Run
from tools.servers import engine, images, models, settings
from tools.servers.process import EngineError

MOST_OF_DEFAULT = 1.25
# Where vLLM has no backend to compare with, transformers in bfloat16 stands in. An fp8 cache has four bits less.
MOST_OF_EAGER, MOST_OF_EAGER_IN_FP8 = 2, 2 * 16
TELLING = 0.15  # with a larger error in the baseline, a wrong kernel could pass
LEAST_ACCEPTED = 0.03  # drafts a step. Chance gives one in the vocabulary.


class Case(NamedTuple):
    model: str
    mode: str = "decode-graphs"  # in settings.MODES
    cache: str = "auto"
    extra: str = ""  # http, draft, mtp, or dcp for context parallelism on two ranks
    default: bool = False

    def __str__(self) -> str:
        parts = self.model, self.mode, self.cache, self.extra, "default" * self.default
        return "-".join(part for part in parts if part not in ("", "auto", "decode-graphs"))

    @property
    def baseline(self) -> "Case":
        return Case(self.model, cache=self.cache, default=True)


# The slowest to start come first.
CASES = (
    *(Case(model, "compiled") for model in ("llama", "deepseek", "gemma3")),
    Case("llama", extra="http"),
    Case("deepseek32"),
    Case("deepseek32", cache="fp8_ds_mla"),
    Case("glm5"),
    Case("glm5", extra="mtp"),
    Case("gemma4"),
    Case("gptoss"),
    Case("deepseek", extra="mtp"),
    Case("deepseek", cache="fp8"),
    Case("llama", extra="draft"),
    Case("llama", "full-graphs"),
    Case("llama", cache="fp8"),
    Case("gemma2", "eager"),
    Case("one-kv-head", extra="dcp"),
    Case("deepseek", extra="dcp"),
)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", default="", metavar="REGEX", type=re.compile, help="only those whose names match")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="engines at a time")


def _arguments(case: Case, folder: Path, run: Run) -> dict[str, Any]:
    path, shrink = str(folder / case.model), settings.shrink(run)
    arguments = settings.arguments(run, case.mode, case.default) | {"model": path, "kv_cache_dtype": case.cache}
    arguments |= {"max_model_len": 4096 // shrink, "max_num_seqs": 16, "kv_cache_memory_bytes": 2**29 // shrink}
    arguments["max_num_batched_tokens"] = 1024 // min(
        shrink, 8
    )  # prefills come in chunks, and share steps with decodes
    if case.mode != "compiled" and case.extra != "http":  # vLLM's own kernels are then compiled only if they are used
        arguments["kernel_config"] = {"enable_jit_warmup": False}
    if run.device == "cpu":  # as vLLM would choose on a GPU
        arguments["block_size"] = 64 if case.model in ("deepseek", "deepseek32", "glm5") else 16
    if case.model in images.FAMILIES:
        arguments |= {"limit_mm_per_prompt": {"image": 2, "video": 0}, "mm_encoder_attn_backend": "TORCH_SDPA"}
    if case.extra in ("draft", "mtp"):
        method = {"method": "draft_model", "model": path} if case.extra == "draft" else {"method": "mtp"}
        arguments |= {"speculative_config": method | {"num_speculative_tokens": 3}, "disable_log_stats": False}
    if case.extra == "dcp":
        arguments |= {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    return arguments


def _air_gapped(model: Path, folder: Path) -> dict[str, str]:
    command = [sys.executable, "-m", "jitattn", "bundle", "create", "--server", "vllm", "--config", str(model)]
    if subprocess.run([*command, "-o", str(folder / "kernels.zip")], stdout=subprocess.DEVNULL).returncode:
        raise EngineError("its bundle was not built")
    kernels = {"JITATTN_PREBUILT": str(folder / "kernels.zip"), "JITATTN_CACHE_DIR": str(folder / "empty")}
    return kernels | {"JITATTN_COMPILE": "forbid"}


def _kernels(config: Path, **options: Any) -> set[str]:
    return {each["name"] for each in jitattn.warmup(config, arch="sm_90a", dry_run=True, **options)["kernels"]}


def _check_calls(case: Case, record: Path, model: Path) -> None:
    if record.exists() == case.default:
        raise EngineError("jitattn was called" if case.default else "jitattn was never called")
    if not case.default:
        options = {"kv_dtype": "auto" if case.cache == "auto" else "fp8", "tp": [1, 2] if case.extra == "dcp" else 1}
        if missing := _kernels(record) - _kernels(model, server="vllm", **options):
            raise EngineError(f"warm-up leaves out {', '.join(sorted(missing))}")


def _answers(case: Case, folder: Path, run: Run, saved: threading.Event) -> tuple[list[engine.Answer], str]:
    record = folder / f"{case}.toml"
    environment = {"JITATTN_RECORD": str(record)}
    arguments, batches = _arguments(case, folder, run), models.batches(case.model, settings.shrink(run))
    new_tokens = 24 if run.device == "cuda" else 4
    with contextlib.closing(settings.process(run, str(case), folder, environment, case.extra != "http")) as process:
        if case.extra == "http":
            saved.wait()
            kernels = _air_gapped(folder / case.model, folder) if run.device == "cuda" else {}
            answers, note = process.call(engine.answer_over_http, arguments, kernels, batches, new_tokens), ""
        else:
            process.call(engine.load)
            saved.wait()
            process.call(engine.start, arguments)
            banned, obtained = len(images.SPECIAL) * (case.model in images.FAMILIES), process.call(engine.obtained)
            answers, note = process.call(engine.answer, batches, new_tokens, banned), process.call(engine.backends)
            if (later := process.call(engine.obtained)) != obtained:
                raise EngineError(f"kernels were obtained after the start: {obtained} became {later}")
        if "speculative_config" in arguments:
            accepted, steps = process.call(engine.drafts)
            note += f"; {accepted} drafts accepted in {steps} steps"
            if accepted < LEAST_ACCEPTED * steps:
                raise EngineError(note)
    if not any(each.cached for each in answers):
        raise EngineError("no prefix was found in the cache")
    _check_calls(case, record, folder / case.model)
    return answers, note


def _log_probabilities(model: Any, answer: engine.Answer, folder: Path) -> torch.Tensor:
    tokens = torch.tensor([answer.prompt + answer.tokens[:-1]], device=model.device)
    more = images.model_inputs(folder, answer.images, tokens) if answer.images else {}
    table = model(input_ids=tokens, **more).logits[0, -len(answer.tokens) :].float().log_softmax(-1).cpu()
    return torch.cat([row[list(step)] for row, step in zip(table, answer.log_probabilities, strict=True)])


def _error(answers: list[engine.Answer], model: Any, folder: Path, stand_in: Any = None) -> float:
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


def _figures(cases: list[Case], folder: Path, run: Run) -> Iterator[Figure]:
    on_gpu = run.device == "cuda"
    engines = dict.fromkeys(each for case in cases for each in (case, case.baseline)[: 1 + on_gpu])
    saved, errors = threading.Event(), dict[Case, float | str]()
    with futures.ThreadPoolExecutor(run.options.jobs) as pool:
        jobs = {pool.submit(_answers, each, folder, run, saved): each for each in engines}
        try:
            names = dict.fromkeys(case.model for case in cases)
            exact = {name: models.make(name, folder / name, run.device, settings.shrink(run)) for name in names}
        finally:
            saved.set()
        for job in futures.as_completed(jobs):
            case = jobs[job]
            try:
                answers, note = job.result()
                errors[case] = _error(answers, exact[case.model], folder / case.model)
                print(f"  {case}: {errors[case]:.4f} with {note or 'the server'}", flush=True)
            except (EngineError, jitattn.JitAttnError) as error:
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
    cases = [case for case in CASES if run.options.cases.search(str(case))]
    if torch.cuda.device_count() == 1:
        print("Context parallelism is left out, as it takes two GPUs.")
        cases = [case for case in cases if case.extra != "dcp"]
    run.report(_figures(cases, folder, run))
