"""The check of TMA, on an emulated Hopper and on one that breaks what the cuda backend relies on."""

import struct
import sys

import pytest

import jitattn
from jitattn.cli import main
from jitattn.core.errors import LaunchError
from jitattn.core.targets import HOPPER
from tests.emulator import device
from tests.support.backends import CUDA, EMULATED_CUDA, TORCH, TRITON

ROW_AXIS = 16  # where a tensor map's description holds that size
TENSOR_MAP = 1
OBTAIN = device.store.obtain  # before the emulator takes its place


def on(*backends):
    each = [pytest.param(backend, id=backend.id, marks=backend.marks) for backend in backends]
    return pytest.mark.parametrize("backend", each, indirect=True)


@pytest.fixture
def doctor(monkeypatch, capsys):
    def run():
        """The status, and the line of the check."""
        monkeypatch.setattr(sys, "argv", ["jitattn", "doctor"])
        with pytest.raises(SystemExit) as ended:
            main()
        (line,) = (line for line in capsys.readouterr().out.splitlines() if line[5:].startswith("tma"))
        return ended.value.code, " ".join(line.split())

    return run


@pytest.fixture(autouse=True)
def no_real_gpu_under_the_emulator(backend, monkeypatch):
    if backend.device == "cpu":
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)


@on(CUDA, EMULATED_CUDA)
def test_the_cuda_backend_passes(backend, doctor):
    assert doctor()[1].startswith(
        "ok tma clips" if backend.arch == HOPPER else "ok tma not needed, as calls run on sm80/"
    )


@on(TORCH, TRITON)
def test_other_backends_do_not_need_it(backend, doctor):
    assert doctor()[1] == f"ok tma not needed, as calls run on {backend.name}/attention"


@pytest.mark.parametrize(("place", "axes"), [(1, 3), (3, 3), (3, 4)], ids=["out", "values", "pages"])
@on(EMULATED_CUDA)
@pytest.mark.sampled(every=3)
def test_a_map_that_does_not_clip_fails(backend, doctor, monkeypatch, place, axes):
    """A kernel's maps are those of q, out, k and v. A pool of pages has a fourth axis."""
    launch = device.EmulatedKernel.launch

    def unclipped(self, grid, holes, arguments, tensors):
        holes, arguments = list(holes), bytearray(arguments)
        for _, offset, index in [hole for hole in holes if hole[0] == TENSOR_MAP][place : place + 1]:
            if tensors[index].ndim == axes:
                struct.pack_into("<Q", arguments, offset + ROW_AXIS, 2**31)
        launch(self, grid, holes, arguments, tensors)

    monkeypatch.setattr(device.EmulatedKernel, "launch", unclipped)
    status, line = doctor()
    assert (status, line.split()[0]) == (1, "FAIL")
    assert all(words in line for words in ("do not nest", "2^64", "JITATTN_BACKEND=triton", "is wrong"))


@on(EMULATED_CUDA)
def test_a_driver_that_refuses_the_maps_fails(backend, doctor, monkeypatch):
    def refuse(*_):
        raise LaunchError("cuTensorMapEncodeTiled gave CUDA_ERROR_INVALID_VALUE")

    monkeypatch.setattr(device.EmulatedKernel, "launch", refuse)
    status, line = doctor()
    assert (status, line.split()[0]) == (1, "FAIL")
    assert all(words in line for words in ("JITATTN_BACKEND=triton", "cuTensorMapEncodeTiled"))


@on(EMULATED_CUDA)
def test_a_kernel_that_may_not_be_compiled_is_a_note(backend, doctor, monkeypatch, tmp_path):
    monkeypatch.setattr(device.store, "obtain", OBTAIN)
    jitattn.configure(cache_dir=tmp_path, compile="forbid")
    assert doctor()[1].startswith("note tma not run: JITATTN_COMPILE is forbid")
