import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Option

from jitattn.aot import build_list, locking, warmup
from jitattn.aot.needs import Needs
from jitattn.cli import options
from jitattn.core.errors import InputError
from jitattn.core.log import warn_once
from jitattn.store import files, lockfile


def lock(
    config: options.Config = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="The lockfile to write. Default: jitattn.lock.")
    ] = None,
    check: Annotated[Path | None, Option(metavar="FILE", help="Say whether it is current. Compiles nothing.")] = None,
    update: Annotated[Path | None, Option(metavar="FILE", help="Lock its layers anew, with this release.")] = None,
    arch: options.Arch = None,
    dtype: options.Dtype = None,
    kv_dtype: options.KvDtype = None,
    page_size: options.PageSize = None,
    tp: options.Tp = None,
    server: options.Server = None,
    train: options.Train = False,
    jobs: options.Jobs = None,
    allow_partial: options.AllowPartial = False,
) -> None:
    """Pin the exact bytes of every kernel that a model can need."""
    chosen = options.overrides(arch, dtype, kv_dtype, page_size, tp, server, train)
    if sum(map(bool, (config, check, update))) != 1 or (check and output):
        raise InputError("Give one of --config, --check and --update. --check writes no --output.")
    warmup.check_choice(config or (), check or update, chosen)
    if check:
        print(f"{check} is current: {options.counted(len(locking.current_recipes(lockfile.read(check))))}.")
        return
    output = output or update or Path("jitattn.lock")
    files.check_output(output, "jitattn lockfile", lockfile.is_lockfile)
    old = lockfile.read(update) if update else None
    needs = Needs(locking.entries_of(old), []) if old else build_list.needs_of(config or (), chosen)
    new, _ = locking.make(needs, str(output), jobs, allow_partial)
    if old and old.hub:
        repo = old.hub.partition("@")[0]
        new = dataclasses.replace(new, hub=old.hub if new.pins == old.pins else repo)
        if new.pins != old.pins:
            warn_once(f"The kernels have changed. Publish them with `jitattn hub push {repo} --lockfile {output}`.")
    files.save(output, new.text().encode())
    print(f"{output} pins {options.counted(len(new.pins))}.")
