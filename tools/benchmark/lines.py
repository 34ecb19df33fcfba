"""A case's line of output, and the peers' recorded times that go into it."""

import json
from pathlib import Path

from jitattn.bench import measuring
from jitattn.bench.cases import Case
from jitattn.bench.measuring import Row

RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())


def speed(case: Case, row: Row, card: str) -> float | None:
    """The best peer's time over jitattn's. A peer that did not run counts with its recorded time."""
    return measuring.speed(RECORDED.get(card, {}).get(case.name, {}) | measuring.times(row))


def describe(case: Case, row: Row, card: str) -> str:
    cells = (f"{name}={'FAILED' if result.failed else result.us or 'built'}" for name, result in row.items())
    line = f"{case.name:24}" + " ".join(cells)
    if best := min(measuring.times(row).values(), default=None):
        line += f" | best {case.flops / best / 1e6:.0f} TFLOP/s {case.traffic / best / 1e6:.2f} TB/s"
    if floor := case.floor(card):
        line += f" | floor {floor:.1f}"
    if ratio := speed(case, row, card):
        line += f" | speed vs best peer {ratio:.2f}"
    return line
