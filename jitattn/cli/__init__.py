"""The `jitattn` command. Each command imports what it needs only when it runs, so that `--help` is quick."""

import sys

from jitattn.errors import InputError, JitAttnError


def main() -> None:
    from jitattn.cli.app import app

    try:
        app(prog_name="jitattn")
    except (JitAttnError, OSError) as error:
        print(f"jitattn: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
