"""The `jitattn` command. Each command imports what it needs only when it runs, so that `--help` is quick."""

import sys

from jitattn.errors import InputError, JitAttnError


def main() -> None:
    from jitattn.cli.app import app

    try:
        app(prog_name="jitattn")
    except (JitAttnError, OSError) as error:
        plain = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}."
        print(f"jitattn: {plain or error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
