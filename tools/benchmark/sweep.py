"""Time a grid of lengths, batches and group sizes, and list the points where jitattn falls off."""

import argparse
import itertools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jitattn.bench import measuring
from jitattn.bench.cases import PEAKS, Case
from jitattn.bench.measuring import OURS
from tools.benchmark import race
from tools.benchmark.run import Run

KEYS, BATCHES = (128, 512, 2048, 8192, 32768, 131072), (1, 8, 64, 512)
GRID_GROUPS = (1, 4, 16)
KV_HEADS, MOST_QUERIES = 4, 8192  # a longer prefill is its last chunk, as in a server
SUFFIX_QUERIES = 128  # the new end of a prompt whose start is cached
SUFFIX_BATCHES = (1, 5, 8, 9)  # the tiles of 5 and of 9 leave much of their last wave idle
MOST_KEYS = {"decode": 2**20, "prefill": 2**17, "suffix": 2**17}  # of all requests, for memory and for time
ROUNDS, REST_SECONDS = 3, 0.005

LEAST_SPEED = 0.9
MOST_GROWTH = 4 / 3  # of the time over the floor, from one point to the next larger
MOST_OVER_FLOOR, LAUNCH_US = 2.5, 10.0


class Point(NamedTuple):
    kind: str
    batch: int
    keys: int
    group: int

    def __str__(self) -> str:
        return f"{self.kind}-b{self.batch}-k{self.keys}-g{self.group}"

    def case(self) -> Case:
        paged = {"decode": (1, 16), "suffix": (SUFFIX_QUERIES, 16)}
        queries, page = paged.get(self.kind, (min(self.keys, MOST_QUERIES), 0))
        lengths = (queries,) * self.batch, (self.keys,) * self.batch
        return Case(str(self), *lengths, heads=KV_HEADS * self.group, kv_heads=KV_HEADS, page=page)


def points() -> list[Point]:
    """All lengths and batches for three group sizes, and every group size for one decode and one prefill."""
    grid = [
        *map(Point._make, itertools.product(("decode", "prefill"), BATCHES, KEYS, GRID_GROUPS)),
        *map(Point._make, itertools.product(("suffix",), SUFFIX_BATCHES, KEYS[2:], GRID_GROUPS)),
    ]
    groups = (Point(*shape, group) for shape in [("decode", 64, 2048), ("prefill", 8, 2048)] for group in range(1, 17))
    return sorted({point for point in (*grid, *groups) if point.batch * point.keys <= MOST_KEYS[point.kind]})


def _next_smaller(point: Point, among: Sequence[Point]) -> Iterator[Point]:
    for axis in ("batch", "keys", "group"):
        size = getattr(point, axis)
        line = [other for other in among if other < point and other._replace(**{axis: size}) == point]
        if line:
            yield max(line)


def cliffs(times: Mapping[Point, Mapping[str, float]], card: str) -> list[str]:
    """`times` has each contender's. Growth needs only the floors' ratios, so an unknown card takes an H100's."""
    ours = {point: us[OURS] for point, us in times.items() if OURS in us}
    floors = {point: point.case().floor(card if card in PEAKS else next(iter(PEAKS))) or math.nan for point in ours}
    found = []
    for point, us in ours.items():
        if (speed := measuring.speed(times[point])) and speed < LEAST_SPEED:
            peer = min(times[point], key=times[point].__getitem__)
            found.append(f"{point}: {speed:.2f} of the speed of {peer}")
        if card in PEAKS and us > MOST_OVER_FLOOR * floors[point] + LAUNCH_US:
            found.append(f"{point}: {us / floors[point]:.1f} times the floor")
        for other in _next_smaller(point, list(ours)):
            slower, larger = us / ours[other], floors[point] / floors[other]
            if slower > MOST_GROWTH * larger:
                found.append(f"{point}: {slower:.2f} times as long as {other}, for {larger:.2f} times the floor")
    return found


def add_options(parser: argparse.ArgumentParser) -> None:
    race.add_options(parser, who="jitattn,fa3,cudnn")
    parser.add_argument("--seconds", type=float, default=100.0, help="start no point after this long, builds included")


def main(run: Run) -> None:
    deadline = time.monotonic() + run.options.seconds
    sweep = race.Race(run, map(Point.case, points()))
    cases = {point: sweep.cases[str(point)] for point in points() if str(point) in sweep.cases}
    times: dict[Point, dict[str, float]] = {}
    for point in sorted(cases, key=lambda point: cases[point].flops):  # so that a short run leaves out the fewest
        if time.monotonic() < deadline:
            times[point] = sweep.measure(cases[point], ROUNDS, REST_SECONDS)
    sweep.summarise()

    run.keep("cliffs", found := cliffs(dict(sorted(times.items())), run.card))
    run.keep("not run", left := [str(point) for point in cases if point not in times])
    print(f"{len(found)} cliffs in {len(times)} points", *found, sep="\n")
    if left:
        print(f"Out of time for {len(left)} points. Run them with --cases '^({'|'.join(left)})$'")
