"""Runs a real server, which must be installed beside jitattn. Exits with 1 if a case fails."""

import argparse
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from jitattn import JitAttnError
from jitattn.integrations.releases import RELEASES


def main(arguments: Sequence[str] | None = None) -> int:
    from tools.benchmark.run import Run
    from tools.servers import check, speed

    parser = argparse.ArgumentParser(prog="python -m tools.servers", description=__doc__)
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    for name, module in {"check": check, "speed": speed}.items():
        command = commands.add_parser(name, help=str(module.__doc__).partition("\n")[0], description=module.__doc__)
        command.set_defaults(main=module.main)
        command.add_argument("--server", default="vllm", choices=RELEASES, help="default: %(default)s")
        command.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
        command.add_argument("--logs", type=Path, default=Path("build/servers"), help="default: %(default)s")
        command.add_argument("--seconds", type=float, default=3600, help="engines are ended after so many")
        command.add_argument("--cpu", action="store_true", help="shrunken, on tests/integrations/servers' platform")
        command.add_argument("--baseline", metavar="BACKEND", help="in place of the server's own choice")
        module.add_options(command)
    options = parser.parse_args(arguments)
    options.deadline = time.monotonic() + options.seconds
    options.logs.mkdir(parents=True, exist_ok=True)
    try:
        run = Run(options)
    except JitAttnError as error:
        parser.exit(2, f"{error}\n")
    run.keep(options.server, version(options.server))
    with tempfile.TemporaryDirectory() as folder:
        options.main(run, Path(folder))
    return int(run.failed)


if __name__ == "__main__":
    sys.exit(main())
