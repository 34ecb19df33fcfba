"""Time MLA decodes beside FlashMLA, over heads, query tokens and batches."""

import argparse
from dataclasses import replace

from jitattn.bench.cases import Case
from tools.benchmark import race
from tools.benchmark.kernels import MLA, skewed
from tools.benchmark.run import Run

_UNEVEN = {"b128-skewed": skewed(128, 2000, 3), "b1-32k": (32768,)}
CASES = [
    *(
        Case(f"mla-h{heads}-q{tokens}-b64-4k", (tokens,) * 64, (4096,) * 64, heads=heads, **MLA)
        for heads in (16, 32, 64, 128)
        for tokens in (1, 2)
    ),
    *(
        Case(f"mla-h{heads}-{name}", (1,) * len(lengths), lengths, heads=heads, **MLA)
        for heads in (16, 128)
        for name, lengths in _UNEVEN.items()
    ),
]


def add_options(parser: argparse.ArgumentParser) -> None:
    race.add_options(parser, who="jitattn,fa3,flashmla")
    parser.add_argument("--fp8", action="store_true", help="for the queries and the cache")


def main(run: Run) -> None:
    race.time_all(
        run, [replace(case, name=f"{case.name}-fp8", fp8=True) for case in CASES] if run.options.fp8 else CASES
    )
