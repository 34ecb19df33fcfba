"""One run of a benchmark: its device, its figures and its file of results."""

import dataclasses
import json
import math
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from jitattn import JitAttnError
from jitattn.store import files

MARKER = "jitattn benchmark"


@dataclasses.dataclass(frozen=True)
class Figure:
    name: str
    value: float | None = None
    unit: str = "µs"
    baseline: float | None = None
    limit: float = math.inf  # of the ratio to the baseline, if there is one
    failure: str = ""

    @property
    def missed(self) -> bool:
        return (self.value or 0) / (self.baseline or 1) > self.limit

    def __str__(self) -> str:
        text = f"{self.name:66}"
        if self.value is not None:
            text += f"{self.value:10.5g} {self.unit}"
            text += f" against {self.baseline:.5g}, ratio {self.value / self.baseline:.3f}" if self.baseline else ""
        if self.limit < math.inf:
            text += f", limit {self.limit:g}: {'MISSED' if self.missed else 'met'}"
        return f"{text} FAILED: {self.failure}" if self.failure else text


def _holds_results(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(100).startswith(f'{{\n "{MARKER}":'.encode())


def _plain(result: Any) -> dict[str, Any]:
    """JSON has no infinity."""
    return {name: None if value == math.inf else value for name, value in dataclasses.asdict(result).items()}


class Run:
    def __init__(self, options: Namespace) -> None:
        if options.json:
            files.check_output(options.json, "file of benchmark results", _holds_results)
        if not options.cpu and not torch.cuda.is_available():
            raise JitAttnError("torch sees no GPU. --cpu tries the tool itself without one.")
        self.options, self.failed = options, False
        self.device, self.card = ("cpu", "CPU") if options.cpu else ("cuda", torch.cuda.get_device_name())
        self._results: dict[str, object] = {MARKER: options.command, "gpu": self.card, "torch": str(torch.__version__)}
        print(f"{self.card}, torch {torch.__version__}", flush=True)

    def keep(self, name: str, result: object) -> None:
        """At once, so that a run that is cut off loses nothing."""
        self._results[name] = result
        if self.options.json:
            files.save(self.options.json, json.dumps(self._results, indent=1, default=_plain).encode())

    def report(self, figures: Iterable[Figure]) -> None:
        for figure in figures:
            print(figure, flush=True)
            self.keep(figure.name, figure)
            self.failed |= figure.missed or bool(figure.failure)
