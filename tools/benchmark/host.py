"""Measuring the host: its time for a call, and what only a new process can tell."""

import functools
import multiprocessing
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

from jitattn.bench import timing

CALLS = 200  # few enough that the driver's queue never fills

T = TypeVar("T")


def time_of(steps: Sequence[timing.Step], device: str) -> float:
    """In microseconds a step: the median over rounds of `CALLS`, each of which starts with an idle GPU."""
    rounds = []
    for first in range(0, len(steps), CALLS):
        timing.synchronize(device)
        rounds.append(timing.recorded(steps[first : first + CALLS], "cpu")())
    return statistics.median(rounds)


def repeated_times(steps: Mapping[str, timing.Step], device: str) -> dict[str, float]:
    for step in steps.values():
        step()
    rounds = {name: functools.partial(time_of, [step] * CALLS, device) for name, step in steps.items()}
    return timing.medians(rounds, rounds=41, rest=0)


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    """The process imports the function's module, and no other of ours."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
