"""Measures warm-up and the store against their limits, with no GPU: `python -m tools.store_benchmark`.

On a busy host, read the CPU seconds: they count this process's children, and not their waiting.
"""

import dataclasses
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from jitattn.store import kernel_file
from jitattn.store.cache import Cache

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "dtype": "bfloat16",
}
MODEL = ["--config", "config.json", "--arch", "sm_90a"]


def start(folder: Path, cache: str, *arguments: str) -> subprocess.Popen[bytes]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JITATTN_")}
    command = [sys.executable, "-m", "jitattn", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, env=environment | {"JITATTN_CACHE_DIR": cache}, **pipes)


def output_of(process: subprocess.Popen[bytes]) -> bytes:
    out, err = process.communicate()
    if process.returncode:
        sys.exit(err.decode())
    return out


def timed(action: Callable[[], object], repeats: int = 1) -> tuple[float, float]:
    """The medians of wall and CPU seconds."""

    def clocks() -> tuple[float, float]:
        return time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    walls, cpus = [], []
    for _ in range(repeats):
        wall, cpu = clocks()
        action()
        walls.append(clocks()[0] - wall)
        cpus.append(clocks()[1] - cpu)
    return statistics.median(walls), statistics.median(cpus)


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


def measure(folder: Path) -> None:
    def run(cache: str, *arguments: str) -> Callable[[], object]:
        return lambda: output_of(start(folder, cache, *arguments))

    def row(what: str, result: str, limit: str) -> None:
        print(f"| {what} | {result} | {limit} |", flush=True)

    def seconds(what: str, action: Callable[[], object], limit: str, repeats: int = 1) -> None:
        row(what, "{:.2f} s wall, {:.2f} s CPU".format(*timed(action, repeats)), limit)

    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    print(f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}\n")
    print("| What | Measured | Limit |\n|---|---|---|")
    seconds("Cold warm-up of Llama 3.1 8B for sm_90a", run("cold", "warmup", *MODEL), "60 s on two cores")
    seconds("The same with `--jobs 1`", run("serial", "warmup", *MODEL, "--jobs", "1"), "")
    seconds("The same, already warm", run("cold", "warmup", *MODEL), "1 s", repeats=5)
    seconds("`jitattn --help`", run("cold", "--help"), "0.3 s", repeats=5)
    run("cold", "bundle", "create", *MODEL, "-o", "kernels.zip")()
    row("Its bundle", f"{(folder / 'kernels.zip').stat().st_size / 1e6:.2f} MB", "3 MB")
    few, many = look_up_microseconds(folder, (10, 10_000))
    row("A look-up among 10,000 kernels; among 10", f"{many:.0f} µs; {few:.0f} µs", "no slower")
    racers = [start(folder, "raced", "warmup", *MODEL, "--json") for _ in range(16)]
    reports = [json.loads(output_of(racer))["kernels"] for racer in racers]
    compiles = sum(kernel["source"] == "compiled" for kernels in reports for kernel in kernels)
    row("16 processes on one empty cache", f"{compiles} compiles of {len(reports[0])} kernels", "each once")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="jitattn-") as scratch:
        measure(Path(scratch))
