"""Measures jitattn. Exits with 1 if one of its results is wrong or a limit is missed."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from jitattn import JitAttnError
from tools.benchmark.run import Run

# Each is a module with `main(run)`, and with `add_options(parser)` if it has options of its own.
COMMANDS = (
    "kernels", "draws", "mla", "sparse", "wide", "sweep", "costs", "variants", "training", "plan-run", "compat",
    "transformers", "cpu", "store", "chart",
)  # fmt: skip


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark", description=__doc__)
    parser.set_defaults(cpu=True, json=None)
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"tools.benchmark.{name.replace('-', '_')}")
        command = commands.add_parser(name, help=str(module.__doc__).partition("\n")[0], description=module.__doc__)
        command.set_defaults(main=module.main)
        if name != "chart":
            command.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
        if name not in ("cpu", "store", "chart"):
            command.add_argument("--cpu", action="store_true", help="try the tool itself, with no GPU")
        if hasattr(module, "add_options"):
            module.add_options(command)
    options = parser.parse_args(arguments)
    try:
        options.main(run := Run(options))
    except JitAttnError as error:
        parser.exit(2, f"{error}\n")
    return int(run.failed)


if __name__ == "__main__":
    sys.exit(main())
