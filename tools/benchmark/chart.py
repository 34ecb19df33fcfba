"""Draw docs/speed.svg from the table of kernels in docs/performance.md."""

import re
from pathlib import Path
from typing import NamedTuple

from jitattn.bench import chart
from tools.benchmark.run import Run

PAGE = Path(__file__).parents[2] / "docs/performance.md"
CHART = PAGE.with_name("speed.svg")


class Published(NamedTuple):
    case: str
    ours: str
    best: str
    peer: str
    speed: str
    floor: str


def published() -> list[Published]:
    row = r"^\| `(\S+)` \| ([\d.]+) \| ([\d.]+) \| ([A-Za-z][^|]*) \| ([\d.]+) \| ([\d.]+) \|$"
    return [Published(*cells) for cells in re.findall(row, PAGE.read_text(), re.MULTILINE)]


def main(run: Run) -> None:
    chart.check(CHART)
    lines = [(row.case, {row.peer: float(row.speed)}) for row in published()]
    chart.save(CHART, "jitattn beside the fastest peer of each case, on an H200", lines)
