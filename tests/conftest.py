"""Keeps the tests away from the user's settings and cache, and from each other's."""

import collections
import functools
import gc
import logging
import os
import re
import tempfile
from dataclasses import fields
from unittest import mock

import pytest

from jitattn import JitAttnError
from jitattn.core import log, settings
from jitattn.core.targets import HOPPER, MMA_SYNC
from tests.support.backends import BACKENDS, CUDA, INTERPRETER, TORCH, TRITON, UNPROMISED, tiles

INHERITED = ("JITATTN_CACHE_DIR", "JITATTN_LOG", "JITATTN_ARCH")
HOPPERS_WORK = re.compile(r"cuda backend .* cannot serve \S*-([dv](512|576)|qv|sparse)\b")
SLOW_EVERY = 5  # a prime meets every value of a test's inner parameter


def pytest_configure(config):
    for name in list(os.environ):
        if name.startswith("JITATTN_") and name not in INHERITED:
            del os.environ[name]
    if not os.environ.get("JITATTN_CACHE_DIR"):  # xdist's workers start later, and inherit it
        folder = tempfile.TemporaryDirectory(prefix="jitattn-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["JITATTN_CACHE_DIR"] = folder.name
    # Inductor would start a process that imports torch for each core, and for each set of vector instructions.
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", TORCHINDUCTOR_VEC_ISA_OK="1")
    if config.getoption("numprocesses", None):
        # The workers already fill the cores. They must inherit this: a folder's conftest may import torch before now.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        # glibc would map each large tensor anew, and its page faults take a tenth of the references' time.
        os.environ.update(MALLOC_MMAP_THRESHOLD_=str(2**25), MALLOC_TRIM_THRESHOLD_=str(2**29))


def is_cpu_build():
    import torch

    return not torch.backends.cuda.is_built()


def is_slow(backend, case):
    """Long cases are there for the tiles of a GPU. They show little more of the torch backend than short ones do."""
    if backend is TORCH and hasattr(case, "kv_heads"):
        return tiles(case) > INTERPRETER.max_tiles
    return backend is INTERPRETER


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = collections.Counter()
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        backend, sampled = parameters.get("backend"), item.get_closest_marker("sampled")
        every = sampled.kwargs["every"] if sampled else SLOW_EVERY if is_slow(backend, parameters.get("case")) else 1
        test = item.function, backend, every  # each backend gets its own sample
        # Skipping thousands of tests takes a while, so a torch that can run none of a GPU's is not given them.
        if is_cpu_build() if item.get_closest_marker("gpu") else seen[test] % every:
            item.add_marker(pytest.mark.exhaustive)
        seen[test] += 1


def pytest_collection_finish():
    gc.freeze()  # or each full collection would visit torch, transformers and every test


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch  # here, so that tests of the store and the commands start quickly

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Another library's refusal skips the test. For jitattn's own backends it is a failure, but for Hopper's work."""
    try:
        return (yield)
    except JitAttnError as error:
        backend = item.funcargs.get("backend")
        if getattr(backend, "name", "") == "cuda" and backend.arch != HOPPER and HOPPERS_WORK.search(str(error)):
            pytest.skip("only Hopper has such CUDA kernels")
        is_peer = getattr(backend, "is_peer", False)
        if is_peer and (refusal := re.search(r"cannot serve \S+: (.*)\. Without|cannot tell scores", str(error))):
            pytest.skip(refusal[1] or refusal[0])
        raise


@pytest.fixture(autouse=True)
def restored_settings():
    with mock.patch.dict(os.environ):
        yield
    settings.configure(paged_decode=None, **{field.name: None for field in fields(settings.Settings)})


@pytest.fixture(params=[pytest.param(backend, id=backend.id, marks=backend.marks) for backend in BACKENDS])
def backend(request, restored_settings):
    """Forces one backend, so that a call it cannot serve raises. Put tensors on `backend.device`."""
    import torch

    chosen = request.param
    if chosen is CUDA and chosen.arch not in (HOPPER, *MMA_SYNC):
        pytest.skip("needs a GPU that has hand-written kernels")
    if chosen is TRITON and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs an Ampere GPU or a later one")
    if chosen is INTERPRETER:
        os.environ["TRITON_INTERPRET"] = "1"
    if chosen.emulates:
        from tests.emulator import device

        device.install(request.getfixturevalue("monkeypatch"), chosen.emulates)
    if chosen.is_peer:
        if request.node.originalname in UNPROMISED[chosen.name]:
            pytest.skip(f"{chosen.name} does not promise this")
        os.environ["JITATTN_HUB"] = "off"
        if chosen.device == "cpu":
            from tests.families.peers import stand_ins

            stand_ins.install(chosen.name, request.getfixturevalue("monkeypatch"))
    os.environ["JITATTN_BACKEND"] = chosen.name
    settings.configure()
    return chosen


@pytest.fixture
def pretend(monkeypatch):
    """`pretend(arch)` makes CPU tensors count as those of such a GPU. Returns the list of what the compiled families
    are then asked to prepare, as (family, problem). Their steps do nothing.
    """
    import torch

    from jitattn.core.problem import Device
    from jitattn.dispatch import describe
    from tests.support import families

    prepared = []

    def steps(name, problem):
        prepared.append((name, problem))
        return (lambda _: None,)

    def pretend(arch="sm_90a", kind="cuda"):
        monkeypatch.setattr(describe, "device_of", lambda _: Device(kind, 0, arch, 132))
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        for family in families.compiled_families():
            families.change(monkeypatch, family.name, steps=functools.partial(steps, family.name))
        settings.configure()
        return prepared

    return pretend


@pytest.fixture
def warnings(monkeypatch, caplog):
    """A function that gives the logger's warnings so far, in a process that had given none."""
    monkeypatch.setattr(log, "_said", set())
    return lambda: [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
