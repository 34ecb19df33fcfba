"""This host's GPUs and driver, known without torch and without a CUDA context."""

import ctypes
import functools
import os
import re
import sys

from jitattn.core import settings, targets
from jitattn.core.errors import InputError

_OLDEST_DRIVERS = {12: 525, 13: 580}
_CAPABILITY_ATTRIBUTES = (75, 76)


def build_for(gpu: str) -> str:
    """What this process builds for such a GPU: its own target, unless JITATTN_ARCH names another."""
    try:
        return targets.stand_in(settings.current().arch or gpu, gpu)
    except InputError as error:
        raise InputError(f"JITATTN_ARCH is {settings.current().arch}. {error}") from None


def driver_for(cuda_major: int) -> str:
    """The oldest driver that loads a binary of this CUDA release, in words."""
    if cuda_major in _OLDEST_DRIVERS:
        return f"driver {_OLDEST_DRIVERS[cuda_major]} (CUDA {cuda_major})"
    return f"a driver for CUDA {cuda_major}"


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def driver_cuda_major() -> int | None:
    """The newest CUDA release whose binaries this host's driver loads, or None if it has no driver."""
    driver, version = _driver(), ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000 or None


def _ask_started_driver(driver: ctypes.CDLL) -> tuple[str, ...] | None:
    count = ctypes.c_int()
    if driver.cuDeviceGetCount(ctypes.byref(count)):
        return None

    def attribute(device: int, which: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), which, device)
        return value.value

    return tuple(
        targets.arch_of(*(attribute(device, which) for which in _CAPABILITY_ATTRIBUTES))
        for device in range(count.value)
    )


@functools.cache
def device_archs() -> tuple[str, ...]:
    """The target of each visible GPU, by its index."""
    if (driver := _driver()) is None:
        return ()
    if (archs := _ask_started_driver(driver)) is not None:
        return archs
    import subprocess

    # Once a process has started the driver, its forks cannot use CUDA. So a child starts it.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    child = subprocess.run([sys.executable, "-m", __name__], env=environment, capture_output=True, text=True)
    return tuple(re.findall(r"^sm_\w+$", child.stdout, re.MULTILINE))


def present_archs() -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(build_for, device_archs())))


if __name__ == "__main__" and (_started := _driver()) and not _started.cuInit(0):
    print(*_ask_started_driver(_started) or (), sep="\n")
