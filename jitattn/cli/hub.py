import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jitattn.cli import options
from jitattn.errors import InputError


def push(
    repo: Annotated[str, Argument(metavar="OWNER/REPO[@BRANCH]")],
    lockfile: Annotated[Path, Option(metavar="FILE", help="Its kernels are published, and it gets the commit.")],
    jobs: options.Jobs = None,
) -> None:
    """Publish a lockfile's kernels in one commit, and pin that commit in the lockfile."""
    from jitattn import settings
    from jitattn.store import files, hub
    from jitattn.store.lockfile import read
    from jitattn.warming import command, locking

    try:
        address = settings.parse_hub(repo)
    except ValueError:
        address = "off"
    if address == "off":
        raise InputError(f"The repository is {repo!r}, but must be owner/repo or owner/repo@branch.")
    lock = read(lockfile)
    command.check_output(lockfile, is_lockfile=True)
    commit = hub.push(address, [found.kernel for found in locking.obtain(lock, jobs)])
    files.save(lockfile, dataclasses.replace(lock, hub=commit).text().encode())
    print(f"{commit} holds the {options.counted(len(lock.pins))} of {lockfile}, which now names that commit.")
