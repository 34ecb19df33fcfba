"""Cases timed for jitattn and its peers: the options, a line for each case, and the summary."""

import argparse
import dataclasses
import json
import re
import statistics
from collections.abc import Iterable
from pathlib import Path

import torch

from jitattn import JitAttnError
from jitattn.bench import contenders, measuring, timing
from jitattn.bench.building import build_ahead
from jitattn.bench.cases import Case
from jitattn.core.targets import HOPPER
from tools.benchmark import peers
from tools.benchmark.run import Run

RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())


def add_options(parser: argparse.ArgumentParser, who: str = "jitattn,fa2,fa3,fa4,fa4_unpaged,cudnn,flashmla") -> None:
    add = parser.add_argument
    add("--cases", default="", metavar="REGEX", help="only those whose names match")
    add("--who", default=who, metavar="LIST", help=f"of {', '.join(peers.CONTENDERS)} (default: {who})")
    add("--float16", action="store_true", help="in place of bfloat16")
    add("--q-gain", type=float, default=1.0, help="scale the queries, for peaked logits")
    add("--one-split", action="store_true", help="num_splits=1 for jitattn and FlashAttention-3")
    add("--build-only", action="store_true", help="check the contenders and fill their caches, but time nothing")


class Race:
    def __init__(self, run: Run, cases: Iterable[Case]) -> None:
        self.run, self.speeds = run, dict[str, float]()
        names, known = run.options.who.split(","), peers.CONTENDERS
        if unknown := [name for name in names if name not in known]:
            raise JitAttnError(f"--who names {', '.join(unknown)}, but the contenders are {', '.join(known)}.")
        cases = list(cases)
        try:
            self.cases = {case.name: self._adapted(case) for case in cases if re.search(run.options.cases, case.name)}
        except re.error as error:
            raise JitAttnError(f"--cases is no regular expression: {error}.") from None
        if not self.cases:
            raise JitAttnError(f"--cases matches no case. They have names such as {cases[0].name}.")
        arch = contenders.arch_of(run.device)
        absent = {name: reason for name in names if (reason := peers.absence(name, arch))}
        self.contenders = {name: known[name] for name in names if name not in absent}
        self.notes = [f"{name} was not run: {reason}" for name, reason in absent.items()]
        run.keep("absent", absent)
        self.recorded = RECORDED.get(run.card, {}) if arch == HOPPER else {}  # they are of Hopper's own kernels
        build_ahead(self.cases.values(), arch)

    def _adapted(self, case: Case) -> Case:
        """Under another name if it changes, since the recorded times then do not apply."""
        options = self.run.options
        if not options.float16 and options.q_gain == 1 and not options.one_split:
            return case
        dtype = torch.float16 if options.float16 else torch.bfloat16
        changes = {"dtype": dtype, "q_gain": options.q_gain, "one_split": options.one_split}
        return dataclasses.replace(case, name=f"{case.name}*", **changes)

    def measure(self, case: Case, rounds: int = timing.ROUNDS, rest: float = timing.REST_SECONDS) -> dict[str, float]:
        """Each contender's time. In the speed, a peer that has none counts with its recorded one."""
        run = self.run
        row = measuring.measure(case, self.contenders, run.device, 0 if run.options.build_only else rounds, rest)
        run.keep(case.name, row)
        self.notes += [f"{name} in {case.name}: {result.failed}" for name, result in row.items() if result.failed]
        run.failed |= measuring.OURS in row and bool(row[measuring.OURS].failed)

        cells = (f"{name}={'FAILED' if result.failed else result.us or 'built'}" for name, result in row.items())
        line, times = f"{case.name:23} {' '.join(cells)}", measuring.times(row)
        if best := min(times.values(), default=None):
            line += f" | best {case.flops / best / 1e6:.0f} TFLOP/s {case.traffic / best / 1e6:.2f} TB/s"
        if floor := case.floor(run.card):
            line += f" | floor {floor:.1f}"
        if speed := measuring.speed(self.recorded.get(case.name, {}) | times):
            self.speeds[case.name] = speed
            line += f" | speed vs best peer {speed:.2f}"
        print(line, flush=True)
        return times

    def summarise(self) -> None:
        self.run.keep("speeds", speeds := self.speeds)
        lines = list(self.notes)
        if speeds:
            behind = sorted((name for name in speeds if speeds[name] < 1), key=speeds.__getitem__)
            lines += [f"behind: {speeds[name]:.3f} in {name}" for name in behind]
            mean, lowest = statistics.geometric_mean(speeds.values()), min(speeds.values())
            lines.append(
                f"geometric mean {mean:.3f}, lowest {lowest:.3f}, over {len(speeds)} of {len(self.cases)} cases"
            )
        print(*lines, sep="\n")


def time_all(run: Run, cases: Iterable[Case]) -> None:
    race = Race(run, cases)
    for case in race.cases.values():
        race.measure(case)
    race.summarise()
