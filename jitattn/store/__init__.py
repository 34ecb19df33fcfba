"""Where binaries come from: memory, prebuilt caches, the cache, the hub or the compiler, whichever has one first."""

import os

from jitattn.compiler.recipe import Artifact, Recipe
from jitattn.core import devices, settings
from jitattn.core.errors import StoreError
from jitattn.store.search import Found, Store

__all__ = ["Found", "Store", "current", "obtain"]

_artifacts: dict[str, Artifact] = {}  # by checksum, so that a change of settings loads no binary twice


@settings.remembered
def current() -> Store:
    """The store that the settings describe, with the lockfile in force."""
    chosen = settings.current()
    if chosen.lockfile is None:
        return Store(chosen, None)
    from jitattn.store import lockfile

    return Store(chosen, lockfile.read(chosen.lockfile))


# A child must not inherit a lock that one of its parent's threads held.
os.register_at_fork(after_in_child=current.cache_clear)  # type: ignore[attr-defined]


@settings.remembered
def obtain(recipe: Recipe) -> Artifact:
    """The recipe's binary, fit for this host's driver. The same build is always the same object."""
    kernel = current().find(recipe).kernel
    built, driver = kernel.artifact, devices.driver_cuda_major()
    if driver and built.cuda_major > driver:
        raise StoreError(
            f"{built.name}, built by {built.compiler}, needs {devices.driver_for(built.cuda_major)}, but this host's "
            f"driver is for CUDA {driver}. Upgrade it, or build with an older compiler: `pip install 'jitattn[cu12]'` "
            "for CUDA kernels, and an earlier Triton for Triton's."
        )
    return _artifacts.setdefault(kernel.sha256, built)
