"""Measure warm-up and the store against their limits, which are for two cores. It needs no GPU.

On a busy host, read the CPU seconds: they count this process's children, and not their waiting.
"""

import dataclasses
import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from jitattn.store import kernel_file
from jitattn.store.cache import Cache
from tools.benchmark.run import Figure, Run

MODEL = "--config", str(Path(__file__).parents[2] / "tests/aot/configs/llama-3.1-8b.json"), "--arch", "sm_90a"


def start(folder: Path, cache: str, *arguments: str) -> subprocess.Popen[bytes]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JITATTN_")}
    environment["JITATTN_CACHE_DIR"] = cache
    command = [sys.executable, "-m", "jitattn", *arguments]
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def output_of(process: subprocess.Popen[bytes]) -> bytes:
    out, err = process.communicate()
    if process.returncode:
        sys.exit(err.decode())
    return out


def _cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def look_up_microseconds(folder: Path, sizes: tuple[int, ...]) -> list[float]:
    """One real kernel among small ones under other keys. The caches take turns, so that noise hits all alike."""
    kernel = min(Cache(folder / "cold"), key=lambda each: each.recipe.name)
    caches = [Cache(folder / f"of{size}") for size in sizes]
    for size, cache in zip(sizes, caches, strict=True):
        cache.put(kernel)
        for _ in range(size - 1):
            other = dataclasses.replace(kernel.artifact, key=os.urandom(32).hex(), binary=b"")
            packed = kernel_file.pack(kernel.recipe, other)
            path = cache.path / kernel_file.path_of(other.key, packed.sha256)
            path.parent.mkdir(parents=True)
            path.write_bytes(packed.data)
    samples: list[list[float]] = [[] for _ in caches]
    for _ in range(1000):
        for cache, times in zip(caches, samples, strict=True):
            began = time.perf_counter()
            (_,) = cache.builds(kernel.artifact.key)
            times.append(time.perf_counter() - began)
    return [statistics.median(times) * 1e6 for times in samples]


def figures(folder: Path) -> Iterator[Figure]:
    def timed(name: str, cache: str, *arguments: str, limit: float = math.inf, repeats: int = 1) -> Iterator[Figure]:
        walls, cpu = [], _cpu_seconds()
        for _ in range(repeats):
            began = time.perf_counter()
            output_of(start(folder, cache, *arguments))
            walls.append(time.perf_counter() - began)
        yield Figure(name, statistics.median(walls), "s", limit=limit)
        yield Figure(f"{name}, CPU time", (_cpu_seconds() - cpu) / repeats, "s")

    yield from timed("warm-up of Llama 3.1 8B for sm_90a", "cold", "warmup", *MODEL, limit=60)
    yield from timed("warm-up with --jobs 1", "serial", "warmup", *MODEL, "--jobs", "1")
    yield from timed("warm-up, already warm", "cold", "warmup", *MODEL, limit=1, repeats=5)
    yield from timed("jitattn --help", "cold", "--help", limit=0.3, repeats=5)
    output_of(start(folder, "cold", "bundle", "create", *MODEL, "-o", "kernels.zip"))
    yield Figure("the model's bundle", (folder / "kernels.zip").stat().st_size / 1e6, "MB", limit=3)
    few, many = look_up_microseconds(folder, (10, 10_000))
    yield Figure("a look-up among 10,000 kernels, against 10", many, baseline=few)
    racers = [start(folder, "raced", "warmup", *MODEL, "--json") for _ in range(16)]
    reports = [json.loads(output_of(racer))["kernels"] for racer in racers]
    compiles = sum(kernel["source"] == "compiled" for kernels in reports for kernel in kernels)
    yield Figure("16 processes on one empty cache, against its kernels", compiles, "compiles", len(reports[0]), limit=1)


def main(run: Run) -> None:
    print(f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory(prefix="jitattn-") as scratch:
        run.report(figures(Path(scratch)))
