"""One run of the benchmark or of the sweep: the options that they share, and the results."""

import argparse
import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import torch

from jitattn.api.describe import device_of
from jitattn.bench.cases import Case
from jitattn.bench.contenders import CONTENDERS, absence
from jitattn.bench.measuring import Contender, Row


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", default="", type=re.compile, help="a regular expression")
    parser.add_argument("--who", default="jitattn,fa3,cudnn", help=f"any of {', '.join(CONTENDERS)}")
    parser.add_argument("--float16", action="store_true", help="in place of bfloat16")
    parser.add_argument("--q-gain", type=float, default=1.0, help="scale the queries, for peaked logits")
    parser.add_argument("--json", type=Path, help="write all the results here")
    parser.add_argument(
        "--cpu", action="store_true", help="try the tool itself: name small cases, and --who jitattn,sdpa"
    )


class Run:
    """The options, checked, and the results so far."""

    def __init__(self, parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
        names = args.who.split(",")
        if unknown := set(names) - set(CONTENDERS):
            parser.error(f"--who names {', '.join(sorted(unknown))}, but the contenders are {', '.join(CONTENDERS)}")
        if not args.cpu and not torch.cuda.is_available():
            parser.error("torch sees no GPU")
        self.args, self.device = args, "cpu" if args.cpu else "cuda"
        self.card = "CPU" if args.cpu else torch.cuda.get_device_name()
        self.arch = device_of(torch.empty(0, device=self.device).device).arch
        absent = {name: reason for name in names if (reason := absence(name, self.arch))}
        self.contenders: dict[str, Contender] = {name: CONTENDERS[name] for name in names if name not in absent}
        self.failures = {f"{name} was not run: {reason}" for name, reason in absent.items()}
        self._results: dict[str, Any] = {"gpu": self.card}
        self.keep("torch", str(torch.__version__))

    def wants(self, name: str) -> bool:
        return bool(self.args.cases.search(name))

    def adapted(self, case: Case) -> Case:
        """Under another name if it changes, since the recorded times then do not apply."""
        if not self.args.float16 and self.args.q_gain == 1:
            return case
        dtype = torch.float16 if self.args.float16 else torch.bfloat16
        return dataclasses.replace(case, name=f"{case.name}*", dtype=dtype, q_gain=self.args.q_gain)

    def keep(self, name: str, result: object) -> None:
        """At once, so that a run that is cut off loses nothing."""
        self._results[name] = result
        if self.args.json:
            self.args.json.write_text(json.dumps(self._results, indent=1, default=dataclasses.asdict))

    def keep_row(self, case: Case, row: Row) -> None:
        self.keep(case.name, row)
        self.failures |= {f"{name} in {case.name}: {result.failed}" for name, result in row.items() if result.failed}

    @property
    def ours_failed(self) -> bool:
        return any(failure.startswith("jitattn") for failure in self.failures)
