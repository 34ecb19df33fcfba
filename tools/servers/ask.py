"""Starts a case's engine, and collects its answers."""

import contextlib
import re
import subprocess
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jitattn
from tools.benchmark.run import Run
from tools.servers import bits, images, models
from tools.servers.case import Answer, Case
from tools.servers.process import EngineError, Process
from tools.servers.vllm import engine as in_process

LEAST_ACCEPTED = 0.03  # drafts a step. Chance gives one in the vocabulary.


class Outcome(NamedTuple):
    answers: list[Answer]
    note: str
    counts: dict[str, bits.Count]


def _kv_dtype(case: Case) -> str:
    return "auto" if case.cache == "auto" else "fp8"


def _air_gapped(case: Case, folder: Path, server: str) -> dict[str, str]:
    bundle, command = str(folder / f"{case}.zip"), [sys.executable, "-m", "jitattn", "bundle", "create"]
    command += ["--server", server, "--config", str(folder / case.model), "--kv-dtype", _kv_dtype(case), "-o", bundle]
    if subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
        raise EngineError("its bundle was not built")
    return {"JITATTN_PREBUILT": bundle, "JITATTN_CACHE_DIR": str(folder / f"{case}.empty"), "JITATTN_COMPILE": "forbid"}


def _kernels(config: Path, **options: Any) -> set[str]:
    return {each["name"] for each in jitattn.warmup(config, arch="sm_90a", dry_run=True, **options)["kernels"]}


def _check_calls(case: Case, record: Path, model: Path, server: str) -> None:
    if record.exists() == case.default:
        raise EngineError("jitattn was called" if case.default else "jitattn was never called")
    if case.extra == "tower" and not re.search(f"head_dim = {images.TOWER_HEADS[case.model]}\\b", record.read_text()):
        raise EngineError("the tower never called jitattn")
    if not case.default:
        options = {"kv_dtype": _kv_dtype(case), "tp": [1, 2] if case.extra == "dcp" else 1}
        if missing := _kernels(record) - _kernels(model, server=server, **options):
            raise EngineError(f"warm-up leaves out {', '.join(sorted(missing))}")


def _outcome(case: Case, settings: ModuleType, process: Process, run: Run) -> Outcome:
    engine, shrink = settings.engine_of(case), models.shrink(run)
    batches, new_tokens = models.batches(case.model, shrink), 24 if run.device == "cuda" else 4
    banned = len(images.SPECIAL) * (case.model in images.FAMILIES)
    answers = [each for batch in batches for each in process.call(engine.answer, batch, new_tokens, banned)]
    if not any(each.cached for each in answers):
        raise EngineError("no prefix was found in the cache")
    note = process.call(engine.backends)
    if case.extra in ("draft", "mtp"):
        accepted, steps = process.call(engine.drafts)
        note += f"; {accepted} drafts accepted in {steps} steps"
        if not steps or accepted < LEAST_ACCEPTED * steps:
            raise EngineError(note)
    if not case.invariant:
        return Outcome(answers, note, {})
    prompts = batches[0] if run.device == "cuda" else batches[0][1:]  # prompts' log probabilities are slow there
    budgets = [each // shrink for each in settings.BUDGETS]
    return Outcome(answers, note, bits.counts(process, engine, prompts, new_tokens, budgets))


def ask(case: Case, settings: ModuleType, folder: Path, run: Run, saved: threading.Event) -> Outcome:
    """`saved` is set once the models are in `folder`."""
    record, engine, server = folder / f"{case}.toml", settings.engine_of(case), run.options.server
    environment = settings.environment_of(case, folder, run) | {"JITATTN_RECORD": str(record)}
    arguments = settings.arguments_of(case, folder / case.model, run)
    with contextlib.closing(Process(run.options.logs / f"{case}.log", environment, run.options.deadline)) as process:
        if engine is in_process:
            process.call(engine.load)
            if case.extra == "control":
                process.call(engine.split_keys)
            saved.wait()
            process.call(engine.start, arguments)
            obtained, outcome = process.call(engine.obtained), _outcome(case, settings, process, run)
            if (later := process.call(engine.obtained)) != obtained:
                raise EngineError(f"kernels were obtained after the start: {obtained} became {later}")
        else:
            saved.wait()
            has_kernels = run.device == "cuda" and not case.default
            process.call(engine.start, arguments, _air_gapped(case, folder, server) if has_kernels else {})
            outcome = _outcome(case, settings, process, run)
    _check_calls(case, record, folder / case.model, server)
    return outcome
