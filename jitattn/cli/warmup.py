import json
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from jitattn.aot import warmup as command
from jitattn.aot.layer import Entry
from jitattn.cli import options
from jitattn.core import settings
from jitattn.core.errors import StoreError


def warmup(
    config: options.Config = None,
    lockfile: options.Lockfile = None,
    arch: options.Arch = None,
    dtype: options.Dtype = None,
    kv_dtype: options.KvDtype = None,
    page_size: options.PageSize = None,
    tp: options.Tp = None,
    server: options.Server = None,
    train: options.Train = False,
    jobs: options.Jobs = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the kernels, and build nothing.")] = False,
    allow_partial: options.AllowPartial = False,
    as_json: options.Json = False,
) -> None:
    """Build every kernel that a model can need. It needs no GPU."""
    began, chosen = time.perf_counter(), options.overrides(arch, dtype, kv_dtype, page_size, tp, server, train)
    needs, _, report = command.run(config or (), lockfile, chosen, jobs=jobs, dry_run=dry_run, progress=True)
    kernels, cache_dir = report["kernels"], settings.current().cache_dir
    if not dry_run and not all(kernel["path"] for kernel in kernels):
        raise StoreError(f"The kernels could not be kept in {cache_dir}. Set JITATTN_CACHE_DIR to a writable folder.")
    if not dry_run and not all(Path(kernel["path"]).exists() for kernel in kernels):
        raise StoreError(f"The kernels do not all fit in {cache_dir}. Raise JITATTN_CACHE_MAX_SIZE.")
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _describe(needs.entries, kernels, None if dry_run else time.perf_counter() - began)
    sys.stdout.flush()  # in a log, the verdict comes last
    command.conclude(needs, allow_partial, dry_run)


def _describe(entries: list[Entry], kernels: list[dict[str, Any]], seconds: float | None) -> None:
    """A dry run has no `seconds`."""
    for layer in dict.fromkeys(entry.layer for entry in entries):
        print("layer:", layer)
    if seconds is None:
        for kernel in kernels:
            print(f"{kernel['key'][:12]}  {kernel['arch']:8} {kernel['name']}")
        print(f"{options.counted(len(kernels))}; nothing was built.")
        return
    sources = Counter(kernel["source"] for kernel in kernels)
    print(
        f"{options.counted(len(kernels))} ready in {seconds:.1f} s: "
        f"{sources['compiled']} compiled, {sources['hub']} from the hub, {sources['cache']} already there. "
        f"The cache is {settings.current().cache_dir}."
    )
