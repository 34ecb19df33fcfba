"""Time heads of 512, as in Gemma 4's global layers, beside FFPA."""

import argparse
from typing import Any

from jitattn.bench.cases import Case
from tools.benchmark import race
from tools.benchmark.run import Run

_HEADS: dict[str, Any] = {"heads": 16, "kv_heads": 2, "dim": 512, "dim_v": 512}
CASES = [
    Case("d512-causal-4k", (4096,) * 2, (4096,) * 2, **_HEADS),
    Case("d512-chunked-page16", (512,) * 4, (8192,) * 4, page=16, **_HEADS),
    Case("d512-chunked-page1", (512,) * 4, (8192,) * 4, page=1, **_HEADS),
    Case("d512-causal-fp8-4k", (4096,) * 2, (4096,) * 2, fp8=True, **_HEADS),
    Case("d512-decode-b32-8k", (1,) * 32, (8192,) * 32, **_HEADS),
    Case("d512-spec4-b32-8k", (4,) * 32, (8192,) * 32, page=16, **_HEADS),
]


def add_options(parser: argparse.ArgumentParser) -> None:
    race.add_options(parser, who="jitattn,ffpa")


def main(run: Run) -> None:
    race.time_all(run, CASES)
