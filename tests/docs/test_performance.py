"""The figures that docs/performance.md and the README derive from the table of kernels."""

import re
import statistics
from xml.etree import ElementTree

import pytest

from tests.docs.pages import PAGES
from tools.benchmark import chart
from tools.benchmark.__main__ import COMMANDS
from tools.benchmark.kernels import CASES

H200 = "NVIDIA H200"


def test_the_page_names_every_command():
    assert [name for name in COMMANDS if f"tools.benchmark {name}" not in chart.PAGE.read_text()] == []


def test_the_published_table_is_consistent():
    rows, page = chart.published(), chart.PAGE.read_text()
    for case, row in zip(CASES, rows, strict=True):
        assert row.case == case.name
        assert float(row.floor) == round(case.floor(H200), len(row.floor.partition(".")[2]))
        assert float(row.speed) == pytest.approx(float(row.best) / float(row.ours), rel=0.01)
    mean = statistics.geometric_mean(float(row.speed) for row in rows)
    assert f"geometric mean is {mean:.2f}" in page and f"{mean:.2f} times as long" in PAGES["README.md"]
    ahead = re.search(r"A peer is still ahead in(.*?)\n\n", page, re.DOTALL)[1]
    assert re.findall(r"`(\S+)`", ahead) == [row.case for row in rows if float(row.speed) < 1]


def test_the_headline_is_that_of_the_drawn_cases():
    section = chart.PAGE.read_text().partition("## Drawn cases")[2]
    rows = (re.search(rf"^\| {name} \|(.*)\|$", section, re.MULTILINE)[1] for name in ("Geometric mean", "Lowest"))
    means, lowest = ([float(cell) for cell in row.split("|")] for row in rows)
    headline = re.findall(r"\*\*(\d\.\d\d)\*\*", PAGES["README.md"])
    assert headline == [f"{statistics.geometric_mean(means):.2f}", f"{min(lowest):.2f}"]


def test_the_published_chart_shows_the_table():
    labels = [text.text for text in ElementTree.parse(chart.CHART).iterfind(".//{*}text")]
    expected = [label for row in chart.published() for label in (row.case, row.speed)]
    start = labels.index(expected[0])
    assert labels[start : start + len(expected)] == expected, "run `python -m tools.benchmark chart`"
