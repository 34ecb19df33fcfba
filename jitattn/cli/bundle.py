from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jitattn.aot import build_list, locking, warmup
from jitattn.cli import options
from jitattn.cli.cache import writable_cache
from jitattn.core import devices
from jitattn.core.errors import JitAttnError
from jitattn.core.log import warn_once
from jitattn.store import bundle, files
from jitattn.store.bundle import Bundle
from jitattn.store.lockfile import read

BundlePath = Annotated[Path, Argument(metavar="BUNDLE")]


def create(
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The zip file to write.")],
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
    allow_partial: options.AllowPartial = False,
) -> None:
    """Write a lockfile and its kernels into one zip file."""
    chosen = options.overrides(arch, dtype, kv_dtype, page_size, tp, server, train)
    warmup.check_choice(config or (), lockfile, chosen)
    files.check_output(output, "bundle", bundle.is_bundle)
    if lockfile:
        found = locking.obtain(lock := read(lockfile), jobs)
    else:
        lock, found = locking.make(build_list.needs_of(config or (), chosen), str(output), jobs, allow_partial)
    bundle.write(output, lock, (each.kernel for each in found))
    print(f"{output} holds {options.counted(len(found))} in {options.size(output.stat().st_size)}.")


def _open(path: Path) -> Bundle:
    """A bundle of another release is sound, and may be put in place ahead of an upgrade, but would serve nothing."""
    bundle = Bundle(path)
    try:
        locking.current_recipes(bundle.lockfile)
    except JitAttnError:
        warn_once(f"{path}, made by jitattn {bundle.lockfile.jitattn}, lacks kernels that this release needs.")
    return bundle


def install(path: BundlePath) -> None:
    """Put a bundle's kernels into the cache, where only `cache clear` removes them."""
    cache = writable_cache()
    installed = [warmup.pin(cache, kernel) for kernel in _open(path)]
    print(f"Installed {options.counted(len(installed))} into {cache.path}.")


def verify(path: BundlePath) -> None:
    """Check every byte of a bundle, and print its targets and the oldest driver that loads them."""
    bundle = _open(path)
    artifacts = [kernel.artifact for kernel in bundle]
    print(f"{path} is sound: {options.counted(len(artifacts))}, made by jitattn {bundle.lockfile.jitattn}.")
    for arch in sorted({artifact.arch for artifact in artifacts}):
        built = [artifact for artifact in artifacts if artifact.arch == arch]
        compilers = " and ".join(sorted({artifact.compiler for artifact in built}))
        driver = devices.driver_for(max(artifact.cuda_major for artifact in built))
        print(f"{arch}: {options.counted(len(built))} from {compilers}; needs {driver} or a later one")
