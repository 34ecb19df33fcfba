"""Time jitattn beside its peers on one GPU, and measure what it costs to start and to call."""

import argparse
import dataclasses
import json
import re
import statistics
import sys
from pathlib import Path
from typing import Any

import torch

from tools.benchmark import costs
from tools.benchmark.cases import CASES
from tools.benchmark.contenders import CONTENDERS
from tools.benchmark.timing import describe, measure, speed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark", description=__doc__)
    parser.add_argument("--cases", default="", help="a regular expression; `costs` is a case too")
    parser.add_argument("--who", default="jitattn,fa3,cudnn", help=f"any of {', '.join(CONTENDERS)}")
    parser.add_argument("--float16", action="store_true", help="in place of bfloat16")
    parser.add_argument("--q-gain", type=float, default=1.0, help="scale the queries, for peaked logits")
    parser.add_argument("--json", type=Path, help="write all the results here")
    parser.add_argument("--wheel", type=Path, help="a built wheel, to report its size with the costs")
    parser.add_argument("--build-only", action="store_true", help="fill the contenders' caches, time nothing")
    args = parser.parse_args()
    if unknown := set(args.who.split(",")) - set(CONTENDERS):
        parser.error(f"--who names {', '.join(sorted(unknown))}, but the contenders are {', '.join(CONTENDERS)}")
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")

    contenders = {name: CONTENDERS[name] for name in args.who.split(",")}
    results: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    failures, speeds = set(), []

    def keep(name: str, result: object) -> None:
        results[name] = result
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))

    for case in (case for case in CASES if re.search(args.cases, case.name)):
        if args.float16 or args.q_gain != 1:  # under another name, since the recorded times do not apply
            dtype = torch.float16 if args.float16 else torch.bfloat16
            case = dataclasses.replace(case, name=f"{case.name}*", dtype=dtype, q_gain=args.q_gain)
        keep(case.name, row := measure(case, contenders, not args.build_only))
        print(describe(case, row), flush=True)
        speeds.append(speed(case, row))
        failures |= {f"{name}: {result['failed']}" for name, result in row.items() if "failed" in result}
    print(results["gpu"], *sorted(failures), sep="\n")
    if timed := [ratio for ratio in speeds if ratio]:
        print(f"geometric mean {statistics.geometric_mean(timed):.3f} over {len(timed)} of {len(speeds)} cases")

    if re.search(args.cases, "costs") and not args.build_only:
        keep("costs", measured := costs.measure(args.wheel))
        print(*(f"{name:44}{value:.4g}" for name, value in measured.items()), sep="\n")
    return any(failure.startswith("jitattn") for failure in failures)


if __name__ == "__main__":
    sys.exit(main())
