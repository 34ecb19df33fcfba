"""The work of `jitattn bench`."""

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

from jitattn import __version__
from jitattn.aot import build_list, file_values
from jitattn.api import selection
from jitattn.bench import contenders, layers, measuring
from jitattn.bench.building import build_ahead
from jitattn.bench.cases import Case
from jitattn.bench.contenders import CONTENDERS
from jitattn.bench.inputs import Inputs, Layout
from jitattn.bench.measuring import OURS, Contender
from jitattn.core import settings
from jitattn.core.errors import InputError, JitAttnError
from jitattn.core.targets import HOPPER

Report: TypeAlias = dict[str, Any]

FORMAT = 1
_PREFILLS = {"cuda": "8x1024,1x8192", "cpu": "1x256"}
_DECODES = {"cuda": "1x8192,16x4096,128x1024", "cpu": "4x256"}
_UNASKED = ("sdpa_flash",)  # `sdpa` takes it where it is the best that torch has


def _peers(named: Sequence[str] | None, arch: str) -> tuple[dict[str, Contender], dict[str, str]]:
    """The contenders that can run, and why each other cannot. One that was named must be able to."""
    known = [name for name in CONTENDERS if name != OURS]
    wanted = [name for name in known if name not in _UNASKED] if named is None else []
    for word in (word.strip().lower() for text in named or () for word in text.split(",")):
        meant = [name for name in known if name.startswith("flashinfer_")] if word == "flashinfer" else [word]
        if word == "none":
            continue
        if meant[0] not in known:
            raise InputError(f"--peers has {word!r}, but takes none, flashinfer or any of {', '.join(known)}.")
        if all(reasons := [contenders.absence(name, arch) for name in meant]):
            raise JitAttnError(f"--peers names {word}, which cannot run here: {reasons[-1]}.")
        wanted += meant
    absent = {name: reason for name in wanted if (reason := contenders.absence(name, arch))}
    return {name: CONTENDERS[name] for name in (OURS, *wanted) if name not in absent}, absent


def _memory(device: str) -> int:
    if device == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def _backend(case: Case, device: str) -> str:
    layout = Layout(case, device)
    return str(selection.explain(contenders.jitattn(case, layout), Inputs(case, layout)).backend)


def _measured(case: Case, chosen: Mapping[str, Contender], device: str, card: str) -> dict[str, Any]:
    # Two draws, each with its keys twice, and room for results and for the check.
    if 5 * case.stored > (memory := _memory(device)):
        return {"name": case.name, "skipped": f"it needs {5 * case.stored / 1e9:.3g} GB, of {memory / 1e9:.3g} GB"}
    row = measuring.measure(case, chosen, device)
    floor, speed = case.floor(card), measuring.speed(measuring.times(row))
    return {
        "name": case.name,
        "backend": None if row[OURS].failed else _backend(case, device),
        "flops": case.flops,
        "bytes": case.traffic,
        "floor_us": floor and round(floor, 2),
        "speed": speed and round(speed, 3),
        "results": {name: dataclasses.asdict(result) for name, result in row.items()},
    }


def run(
    configs: Sequence[str],
    options: Mapping[str, object],
    prefill: Sequence[str] | None,
    decode: Sequence[str] | None,
    peers: Sequence[str] | None,
    device: str,
    jobs: int | None,
) -> Report:
    """`options` are warm-up's. Progress goes to standard error."""
    prefills = layers.parse_sizes("--prefill", prefill or [_PREFILLS[device]])
    decodes = layers.parse_sizes("--decode", decode or [_DECODES[device]])
    targets = file_values.parse(options, "The options").get("arch", ())
    entries = build_list.read(configs, {**options, "arch": HOPPER})  # the layers are the same on any target
    if not (cases := layers.cases_by_layer(entries, prefills, decodes)):
        raise InputError("Nothing is left to time. It takes a plain layer, and a size in --prefill or --decode.")
    if device == "cuda" and not torch.cuda.is_available():
        raise JitAttnError(
            f"torch {torch.__version__} sees no GPU, so no kernel can be timed. `jitattn doctor` says why. "
            "--cpu times the torch backend here instead."
        )
    arch = contenders.arch_of(device)
    card = "CPU" if device == "cpu" else torch.cuda.get_device_name()
    if targets and arch not in targets:
        raise InputError(f"--arch is {','.join(targets)}, but only this device can be timed: {card}. Leave it out.")
    chosen, absent = _peers(peers, arch)
    settings.configure(record="")  # these calls are no part of the user's workload

    report: Report = {"format": FORMAT, "device": card, "arch": arch, "jitattn": __version__}
    report |= {"torch": str(torch.__version__), "contenders": list(chosen), "absent": absent, "layers": []}
    if any(name.startswith("flashinfer") for name in chosen):
        print("FlashInfer may compile for minutes. --peers can leave it out.", file=sys.stderr)
    build_ahead((case for its_cases in cases.values() for case in its_cases), arch, jobs)
    done, total = 0, sum(map(len, cases.values()))
    for (layer, dtype), its_cases in cases.items():
        measured = []
        for case in its_cases:
            print(f"[{(done := done + 1)}/{total}] {layer}: {case.name}", file=sys.stderr, flush=True)
            measured.append(_measured(case, chosen, device, card))
        report["layers"].append(
            {"name": f"{layer}, {dtype}", "layer": layer.table(), "dtype": dtype, "cases": measured}
        )
    return report
