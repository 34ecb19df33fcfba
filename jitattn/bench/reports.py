"""The report of `jitattn bench`, as a table and as the lines of a chart."""

from collections.abc import Iterator
from typing import Any

from jitattn.bench.chart import Line
from jitattn.bench.command import Report
from jitattn.bench.measuring import OURS

_LEGEND = "Times are in microseconds, with - for no such path. Speed is the best peer's time over jitattn's."


def title(report: Report) -> str:
    return f"jitattn {report['jitattn']} on {report['device']}, with torch {report['torch']}"


def microseconds(us: float | None) -> str:
    return "-" if us is None else f"{us:.1f}" if us < 100 else f"{us:.0f}"


def _cells(case: dict[str, Any], names: list[str]) -> list[str]:
    if "skipped" in case:
        return [case["name"], "skipped", *"-" * (len(names) + 2)]
    results = [case["results"].get(name, {}) for name in names]
    times = ["FAILED" if result.get("failed") else microseconds(result.get("us")) for result in results]
    speed = f"{case['speed']:.2f}" if case["speed"] else "-"
    return [case["name"], case["backend"] or "-", *times, microseconds(case["floor_us"]), speed]


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    """Never wrapped or cut to a terminal's width, since that would hide digits."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(
            cell.ljust(width) if column < 2 else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )


def _notes(cases: list[dict[str, Any]]) -> Iterator[str]:
    for case in cases:
        if "skipped" in case:
            yield f"{case['name']} was skipped: {case['skipped']}"
        for name, result in case.get("results", {}).items():
            if result["failed"]:
                yield f"{name} failed: {result['failed']}"


def table(report: Report) -> str:
    names = report["contenders"]
    lines = [title(report), _LEGEND]
    if report["device"] == "CPU":
        lines.append("These are a CPU's times, and say nothing of the kernels for a GPU.")
    for layer in report["layers"]:
        rows = [["case", "backend", *names, "floor", "speed"], *(_cells(case, names) for case in layer["cases"])]
        lines += ["", layer["name"], *_aligned(rows), *dict.fromkeys(_notes(layer["cases"]))]
    by_reason: dict[str, list[str]] = {}
    for name, reason in report["absent"].items():
        by_reason.setdefault(reason, []).append(name)
    absences = [f"Not run: {', '.join(absent)}: {reason}." for reason, absent in by_reason.items()]
    return "\n".join([*lines, "", *absences]).rstrip()


def chart_lines(report: Report) -> list[Line]:
    lines: list[Line] = []
    for layer in report["layers"]:
        lines.append((layer["name"], None))
        for case in layer["cases"]:
            times = {name: result["us"] for name, result in case.get("results", {}).items() if result["us"]}
            if ours := times.pop(OURS, None):
                lines.append((f"{case['name']}: {microseconds(ours)} µs", {n: us / ours for n, us in times.items()}))
    return lines


def failures(report: Report) -> list[str]:
    """The cases that jitattn has no time for. A peer's failure is only reported."""
    cases = (case for layer in report["layers"] for case in layer["cases"])
    return [case["name"] for case in cases if "skipped" in case or case["results"][OURS]["failed"]]
