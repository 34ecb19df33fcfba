"""The `jitattn` command. Only the commands that need torch import it, and only when they run."""

import sys

from jitattn.cli.app import app
from jitattn.core.errors import InputError, JitAttnError


def main() -> None:
    try:
        app(prog_name="jitattn")
    except (JitAttnError, OSError) as error:
        plain = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}."
        print(f"jitattn: {plain or error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
