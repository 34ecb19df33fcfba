"""Time jitattn beside its peers on one GPU, and measure what it costs to start and to call (the case `costs`)."""

import argparse
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from jitattn.bench import timing
from jitattn.bench.measuring import measure
from tools.benchmark import costs, lines
from tools.benchmark.cases import CASES
from tools.benchmark.run import Run, add_options


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark", description=__doc__)
    add_options(parser)
    parser.add_argument("--wheel", type=Path, help="a built wheel, to report its size with the costs")
    parser.add_argument("--build-only", action="store_true", help="fill the contenders' caches, time nothing")
    args = parser.parse_args(arguments)
    run, speeds = Run(parser, args), []

    for case in (run.adapted(case) for case in CASES if run.wants(case.name)):
        run.keep_row(case, row := measure(case, run.contenders, run.device, 0 if args.build_only else timing.ROUNDS))
        print(lines.describe(case, row, run.card), flush=True)
        speeds.append(lines.speed(case, row, run.card))
    print(run.card, *sorted(run.failures), sep="\n")
    if timed := [ratio for ratio in speeds if ratio]:
        print(f"geometric mean {statistics.geometric_mean(timed):.3f} over {len(timed)} of {len(speeds)} cases")

    if run.wants("costs") and not args.build_only and not args.cpu:
        run.keep("costs", measured := costs.measure(args.wheel))
        print(*(f"{name:44}{value:.4g}" for name, value in measured.items()), sep="\n")
    return run.ours_failed


if __name__ == "__main__":
    sys.exit(main())
