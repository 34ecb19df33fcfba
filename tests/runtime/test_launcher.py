"""What the launcher asks of the driver, as the mock in driver.cc notes it."""

import ctypes
import ctypes.util
import itertools
import os
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from jitattn.runtime import launcher
from tests.support.processes import in_a_new_process

VERSIONS = (12000, 12020, 12030, 13000)
THREADS, ROUNDS, LAUNCHES = 4, 10, 3

# The mock's contexts. The kernel is loaded on the second GPU.
NONE, OTHER_GPU_S, PRIMARY, GREEN = 0, 100, 200, 201


class Driver:
    def __init__(self, path, version=VERSIONS[-1]):
        self.library = ctypes.CDLL(str(path))  # the launcher's dlopen then finds it by its soname
        self.variable("driver_version").value = version
        self.kernel = launcher.load(b"binary", "entry", 1, 32, 0, True)

    def variable(self, name):
        return ctypes.c_int.in_dll(self.library, name)

    def launch(self, *tags, overlaps=False):
        """One call. Each launch has no holes, and its tag for an argument block."""
        launcher.launch(b"".join(struct.pack("<Q6Ii", self.kernel, 1, 1, 1, overlaps, 0, 4, tag) for tag in tags))

    def notes(self):
        """The tag, the context and the attribute of each launch so far."""
        table = (ctypes.c_int * 3 * self.variable("note_count").value).in_dll(self.library, "notes")
        return [tuple(note) for note in table]


def attributes(path, version):
    driver, found = Driver(path, version), {}
    for capturing, overlaps in itertools.product((False, True), repeat=2):
        driver.variable("capturing").value = capturing
        driver.launch(0, overlaps=overlaps)
        found[capturing, overlaps] = bool(driver.notes()[-1][2])
    return found


def contexts(path):
    """For each context of the caller: that of the launch, and the caller's afterwards."""
    driver, found, after = Driver(path), {}, ctypes.c_size_t()
    for context in (NONE, OTHER_GPU_S, PRIMARY, GREEN):
        if context != NONE:
            driver.library.cuCtxPushCurrent_v2(ctypes.c_size_t(context))
        driver.launch(0)
        driver.library.cuCtxGetCurrent(ctypes.byref(after))
        found[context] = driver.notes()[-1][1], after.value
    return found


def order(path):
    driver, barrier = Driver(path), threading.Barrier(THREADS)

    def repeat(thread):
        for call in range(thread * ROUNDS, (thread + 1) * ROUNDS):
            barrier.wait()
            driver.launch(*range(call * LAUNCHES, (call + 1) * LAUNCHES))

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(repeat, range(THREADS)))
    return [tag for tag, _, _ in driver.notes()]


def relaunches(path):
    """The tag is the low half of an address. Gives which tensor each launch got, or None for no launch."""
    driver, found = Driver(path), {}
    tensors = dict(zip(("first", "second", "made"), torch.zeros(3, 8), strict=True))
    names = {ctypes.c_int(tensor.data_ptr()).value: name for name, tensor in tensors.items()} | {0: "null"}
    launch = struct.pack("<Q6I3iq", driver.kernel, 1, 1, 1, 0, 1, 8, 0, 0, 1, -1)  # a pointer to its second tensor

    def relaunch(ticket, place):
        count = len(driver.notes())
        ran = launcher.relaunch(ticket, launch, launcher.held(bytes([0, place] * 8)), tensors["made"])
        assert len(driver.notes()) == count + ran
        return names[driver.notes()[-1][0]] if ran else None

    arguments = tensors["first"], 7, None, tensors["second"]
    ticket = launcher.note(*arguments)
    assert ticket >> launcher.SERIAL_BITS == launcher.signature(*arguments)
    with ThreadPoolExecutor(1) as pool:
        found["on another thread"] = pool.submit(relaunch, ticket, 0).result()
        pool.submit(launcher.note, *arguments[::-1]).result()
    found["by place"] = [relaunch(ticket, place) for place in (0, 2, 3, 4)]
    launcher.note(tensors["second"], 7, None, tensors["first"])
    found["after a like note"] = relaunch(ticket, 0)
    return found


def observe(path):
    """The launcher asks for the driver and its version only once, so each trial gets a fork."""
    return {
        "contexts": in_a_new_process("fork", contexts, path),
        "relaunches": in_a_new_process("fork", relaunches, path),
        "order": in_a_new_process("fork", order, path),
        **{version: in_a_new_process("fork", attributes, path, version) for version in VERSIONS},
    }


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    if ctypes.util.find_library("cuda"):
        pytest.skip("torch may load this host's own driver first")
    path, source = tmp_path_factory.mktemp("driver") / "libcuda.so.1", Path(__file__).with_name("driver.cc")
    flags = ["-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{path.name}"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", path], check=True)
    return in_a_new_process("spawn", observe, path)


def test_a_launch_is_programmatic_if_it_asks_unless_a_driver_before_12_3_captures_it(observed):
    for version in VERSIONS:
        assert observed[version] == {
            (False, False): False,
            (False, True): True,
            (True, False): False,
            (True, True): version >= 12030,
        }, version


def test_the_callers_context_serves_if_it_is_the_devices_and_is_current_afterwards(observed):
    assert observed["contexts"] == {
        NONE: (PRIMARY, NONE),
        OTHER_GPU_S: (PRIMARY, OTHER_GPU_S),
        PRIMARY: (PRIMARY, PRIMARY),
        GREEN: (GREEN, GREEN),
    }


def test_no_other_threads_launch_comes_between_those_of_a_call(observed):
    tags = observed["order"]
    assert sorted(tags) == list(range(THREADS * ROUNDS * LAUNCHES))
    assert tags == [first + step for first in tags[::LAUNCHES] for step in range(LAUNCHES)]


def test_a_relaunch_takes_the_addresses_of_its_own_note_or_does_nothing(observed):
    assert observed["relaunches"] == {
        "by place": ["first", "null", "second", "made"],
        "on another thread": None,
        "after a like note": None,
    }
