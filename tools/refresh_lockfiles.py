"""Locks each warm-up file in lockfiles/ anew: `python -m tools.refresh_lockfiles`.

The cache is a new one, so that every pin is of the compilers that are installed now.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

LOCKFILES = Path(__file__).parents[1] / "lockfiles"


def main() -> None:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JITATTN_")}
    with tempfile.TemporaryDirectory(prefix="jitattn-") as cache:
        for config in sorted(LOCKFILES.glob("*.toml")):
            command = [sys.executable, "-m", "jitattn", "lock", "--config", config, "-o", config.with_suffix(".lock")]
            if status := subprocess.run(command, env=environment | {"JITATTN_CACHE_DIR": cache}).returncode:
                sys.exit(status)


if __name__ == "__main__":
    main()
