from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jitattn.aot import locking
from jitattn.cli import options
from jitattn.core import config_files, settings
from jitattn.core.errors import InputError
from jitattn.store import files
from jitattn.store.lockfile import is_lockfile, read


def push(
    repo: Annotated[str, Argument(metavar="OWNER/REPO[@BRANCH]")],
    lockfile: Annotated[Path, Option(metavar="FILE", help="Its kernels are published, and it gets the commit.")],
    public: Annotated[bool, Option("--public", help="Let anyone read the kernels. Default: private.")] = False,
    jobs: options.Jobs = None,
) -> None:
    """Publish a lockfile's kernels in one commit, and pin that commit in the lockfile."""
    import tomlkit

    from jitattn.store import hub

    try:
        address = settings.parse_hub(repo)
    except ValueError:
        address = "off"
    if address == "off":
        raise InputError(f"The repository is {repo!r}, but must be owner/repo or owner/repo@branch.")
    lock = read(lockfile)
    files.check_output(lockfile, "jitattn lockfile", is_lockfile)
    commit = hub.push(address, [found.kernel for found in locking.obtain(lock, jobs)], public=public)
    document = tomlkit.parse(config_files.read_text(lockfile))  # which keeps the user's comments
    document["hub"] = commit
    files.save(lockfile, document.as_string().encode())
    print(f"{commit} holds the {options.counted(len(lock.pins))} of {lockfile}, which now names that commit.")
