"""Obtaining many kernels at once. Threads suffice: NVRTC releases the GIL, and Triton compiles in a child process."""

import contextlib
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from jitattn.compiler.recipe import Recipe
from jitattn.core.errors import InputError
from jitattn.store import Found, Store

BYTES_PER_JOB = 512 * 2**20


def _numbers(path: Path) -> list[int]:
    try:
        return [int(number) for number in re.findall(r"-?\d+", path.read_text())]
    except OSError:
        return []


def _control_groups(root: Path) -> Iterator[Path]:
    """The folders whose limits bind this process: a container's at the top, and a batch job's further down."""
    top = root / "sys/fs/cgroup"
    yield from (top, top / "cpu", top / "memory")
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            yield from (top / controller / each for each in (group, *group.parents))


def default_jobs(root: Path = Path("/")) -> int:
    limits = [os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits = [len(os.sched_getaffinity(0))]
    memory = [kilobytes * 1024 for kilobytes in _numbers(root / "proc/meminfo")[2:3]]  # MemAvailable
    for group in _control_groups(root):
        memory += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
        quota = (
            _numbers(group / "cpu.max") + _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0] > 0:
            limits.append(math.ceil(quota[0] / quota[1]))
    return max(1, min(limits + [size // BYTES_PER_JOB - 1 for size in memory]))  # one share is this process's own


@contextlib.contextmanager
def _progress(total: int, shown: bool) -> Iterator[Callable[[int, Found], None]]:
    """A bar on a terminal, and in a log one line for each kernel that took work."""

    def line(done: int, found: Found) -> None:
        if shown and found.source != "cache":
            recipe = found.kernel.recipe
            how = "compiled" if found.source == "compiled" else "fetched"
            print(f"[{done}/{total}] {recipe.name} for {recipe.arch}: {how} in {found.seconds:.1f} s", file=sys.stderr)

    if not (shown and sys.stderr.isatty()):
        yield line
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, found: bar.update(task, completed=done, description=found.kernel.recipe.name)


def find_all(
    store: Store, recipes: Sequence[Recipe], jobs: int | None = None, *, progress: bool = False
) -> list[Found]:
    """The first failure, or Ctrl-C, starts no further compile. What has finished is in the cache."""
    if jobs is not None and not (isinstance(jobs, int) and jobs >= 1):
        raise InputError(f"jobs is {jobs!r}, but must be an int of at least 1.")
    with _progress(len(recipes), progress) as report, ThreadPoolExecutor(jobs or default_jobs()) as pool:
        try:
            futures = [pool.submit(store.find, recipe) for recipe in recipes]
            for done, future in enumerate(as_completed(futures), 1):
                report(done, future.result())
        finally:
            pool.shutdown(cancel_futures=True)
    return [future.result() for future in futures]
