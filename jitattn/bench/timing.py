"""The method of timing. It knows nothing of attention, and all its times are in microseconds."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import torch

Step: TypeAlias = Callable[[], object]

# Runs its steps again, and gives the time of one.
Replay: TypeAlias = Callable[[], float]

ROUNDS, REST_SECONDS = 9, 0.02


def recorded(steps: Sequence[Step], device: str) -> Replay:
    """On a GPU the steps become a CUDA graph, which leaves the host out. Run each kind once before, to load it."""

    def by_the_clock() -> float:
        began = time.perf_counter()
        for step in steps:
            step()
        return (time.perf_counter() - began) * 1e6 / len(steps)

    return by_the_clock if device == "cpu" else _as_a_graph(steps)


def _as_a_graph(steps: Sequence[Step]) -> Replay:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    with torch.cuda.graph(graph, stream=None if stream == torch.cuda.default_stream() else stream):
        for step in steps:
            step()

    def replay() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        graph.replay()  # keeps the GPU busy, so that launching the timed replay is hidden
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / len(steps)  # `steps` also keeps alive what the graph points into

    return replay


def medians(replays: Mapping[str, Replay], rounds: int = ROUNDS, rest: float = REST_SECONDS) -> dict[str, float]:
    """They take turns, so that a drift of the clocks meets all alike."""
    samples: dict[str, list[float]] = {name: [] for name in replays}
    for _ in range(rounds):
        for name, replay in replays.items():
            time.sleep(rest)  # a card at its power limit would charge one contender for another's heat
            samples[name].append(replay())
    return {name: statistics.median(times) for name, times in samples.items() if times}


def synchronize(device: str) -> None:
    torch.get_device_module(device).synchronize()
