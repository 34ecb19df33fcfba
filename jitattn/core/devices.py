"""GPUs and compile targets, known without torch and without a CUDA context."""

import ctypes
import functools
import os
import re
import sys

from jitattn.core.errors import InputError

_PRODUCTS = {
    (8, 0): "A100 A800 A30",
    (8, 6): "A10 A10G A16 A40 RTXA6000 RTX3090",
    (8, 9): "L4 L20 L40 L40S RTX4090",
    (9, 0): "H100 H200 H800 H20 GH200 HOPPER",
    (10, 0): "B100 B200 GB200",
    (10, 3): "B300 GB300",
    (12, 0): "RTX5090 RTXPRO6000",
}
_CAPABILITIES = {*_PRODUCTS, (7, 0), (7, 5), (8, 7), (11, 0), (12, 1)}
_OLDEST_DRIVERS = {12: 525, 13: 580}
_CAPABILITY_ATTRIBUTES = (75, 76)


def arch_of(major: int, minor: int) -> str:
    """From Hopper on, the fast instructions exist only in the `a` target of each capability."""
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


def parse_arch(value: object) -> str:
    """The target for `sm_90a`, `sm90`, `90`, `9.0`, `H100` and the like."""
    text = re.sub(r"NVIDIA|GEFORCE|[\s_-]", "", str(value).upper())
    if digits := re.fullmatch(r"(?:SM|COMPUTE)?(\d{1,2})\.?(\d)A?", text):
        capability = int(digits[1]), int(digits[2])
        if capability in _CAPABILITIES:
            return arch_of(*capability)
    model = re.sub(r"(SXM\d?|PCIE|NVL|(40|80|94|96|141)GB|HBM\dE?)+$", "", text)
    for capability, products in _PRODUCTS.items():
        if model in products.split():
            return arch_of(*capability)
    raise InputError(f"{value!r} is not a GPU architecture. Name one as sm_90a, 9.0 or H100 would.")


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
        arch_of(*(attribute(device, which) for which in _CAPABILITY_ATTRIBUTES)) for device in range(count.value)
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
    return tuple(dict.fromkeys(device_archs()))


if __name__ == "__main__" and (_started := _driver()) and not _started.cuInit(0):
    print(*_ask_started_driver(_started) or (), sep="\n")
