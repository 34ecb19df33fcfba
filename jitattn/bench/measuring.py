"""One case, checked and timed for each contender."""

import functools
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from jitattn.bench import timing
from jitattn.bench.cases import Case
from jitattn.bench.inputs import Inputs, Layout, error

Call: TypeAlias = Callable[[Inputs], Tensor]

# Does what a server would do once a step, untimed, and gives the call. None: it has no path for the case.
Contender: TypeAlias = Callable[[Case, Layout], Call | None]

OURS = "jitattn"
ROTATED_BYTES, GRAPH_SECONDS = 200e6, 1e-3
MOST_DRAWS, MOST_STORED_BYTES = 1024, 2e9
MOST_ERROR, MOST_FP8_ERROR = 0.01, 0.08


@dataclass
class Result:
    """A contender that failed, by an error or by a wrong result, has no time."""

    us: float | None = None
    error: float | None = None
    first_call_s: float | None = None
    failed: str | None = None


# By contender. Those with no path for the case are left out.
Row: TypeAlias = dict[str, Result]


def _draws(case: Case, layout: Layout) -> list[Inputs]:
    if layout.device == "cpu":
        return [Inputs(case, layout)]
    # More input than L2 holds, so that no call finds its keys there.
    count = min(ROTATED_BYTES / case.traffic + 1, MOST_DRAWS, MOST_STORED_BYTES / case.stored)
    draws = [Inputs(case, layout) for _ in range(max(2, int(count)))]
    # A replay has a fixed cost of several microseconds, which a short graph would charge to its calls.
    seconds = max(case.flops / 800e12, case.traffic / 4e12, 4e-6)
    return draws * math.ceil(GRAPH_SECONDS / (seconds * len(draws)))


def measure(
    case: Case,
    contenders: Mapping[str, Contender],
    device: str = "cuda",
    rounds: int = timing.ROUNDS,
    rest: float = timing.REST_SECONDS,
) -> Row:
    """With no rounds it only checks, which fills the contenders' caches."""
    torch.manual_seed(0)
    layout = Layout(case, device)
    draws, replays = _draws(case, layout), {}
    row: Row = {}
    for name, contender in contenders.items():
        try:
            began = time.perf_counter()
            if (call := contender(case, layout)) is None:
                continue
            out = call(draws[0])
            timing.synchronize(device)
            seconds, off_by = time.perf_counter() - began, error(case, layout, draws[0], out)
            if not off_by < (MOST_FP8_ERROR if case.fp8 else MOST_ERROR):
                row[name] = Result(failed=f"wrong result, with a relative error of {off_by:.3g}")
                continue
            replays[name] = timing.recorded([functools.partial(call, x) for x in draws], device)
            row[name] = Result(error=off_by, first_call_s=round(seconds, 2))
        except Exception as problem:  # each library has errors of its own, and the others still have a time to give
            row[name] = Result(failed=f"{type(problem).__name__}: {' '.join(str(problem).split())}"[:400])
    for name, us in timing.medians(replays, rounds, 0 if device == "cpu" else rest).items():
        row[name].us = round(us, 2)
    return row


def times(row: Row) -> dict[str, float]:
    return {name: result.us for name, result in row.items() if result.us}


def speed(us: Mapping[str, float]) -> float | None:
    """The best peer's time over jitattn's."""
    peers = [value for name, value in us.items() if name != OURS]
    return min(peers) / us[OURS] if peers and OURS in us else None
