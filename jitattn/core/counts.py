"""What this process has done so far."""

import os
import threading

_counts: dict[str, float] = {"compiled": 0, "cache": 0, "hub": 0, "fallbacks": 0, "compile_seconds": 0.0}
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def add(name: str, amount: float = 1) -> None:
    with _lock:
        _counts[name] += amount


def stats() -> dict[str, float]:
    """This process's counts.

    `compiled`, `cache` and `hub` count kernels by where they came from; `cache` includes prebuilt caches and bundles.
    `fallbacks` counts distinct calls on a GPU that fell to the torch backend. `compile_seconds` is the time spent in
    compilers.
    """
    return dict(_counts)
