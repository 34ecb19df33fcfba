"""Stands in for a GPU, below the launch arithmetic and the packing of arguments. Tensors stay on the CPU."""

import ctypes
import functools
import hashlib
import itertools
import json
import os
import struct
import subprocess
from pathlib import Path

import filelock
import torch

from jitattn import store
from jitattn.compiler import nvrtc, render, triton
from jitattn.compiler.recipe import Artifact
from jitattn.core.problem import Device
from jitattn.dispatch import describe
from jitattn.runtime import kernel
from tests.emulator.assembler import Program

SOURCES = Path(__file__).with_name("csrc")
SMS = 20  # enough to split keys

_POINTER, _TENSOR_MAP, _COUNTERS = range(3)
_MAP_ADDRESS = 104  # where `struct TensorMap` of csrc/memory.h has it

_LAUNCH, _HOLE = struct.Struct("<Q6I"), struct.Struct("<3i")

_seeds = itertools.count()
_kernels = []


class Fault(AssertionError):
    """What on a GPU would be a hang, an illegal access or an illegal instruction."""


def _made_once(name, make):
    """Shared by all the processes of a run."""
    path = Path(os.environ["JITATTN_CACHE_DIR"], "emulator", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{path}.lock"):
        if not path.exists():
            make(path.with_suffix(".new"))
            path.with_suffix(".new").rename(path)
    return path


@functools.cache
def _library():
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))).hexdigest()
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-O2", "-ftree-vectorize", "-shared", "-fPIC"]
    built = _made_once(
        f"{digest}.so", lambda path: subprocess.check_call([*command, SOURCES / "emulator.cc", "-o", path])
    )
    library = ctypes.CDLL(str(built))
    library.load.restype, library.launch.restype = ctypes.c_void_p, ctypes.c_char_p
    return library


def _compiled(source):
    """The PTX, the threads and the bytes of shared memory."""
    recipe = source.recipe
    if recipe.language == "triton":
        output = triton.run_compiler(recipe, source.text)
        assert output.shared_bytes <= triton.SHARED_BYTES[recipe.arch]
        return output.ptx, output.threads, output.shared_bytes
    ptx, log = nvrtc._run(
        source.text, source.headers, [f"-arch={recipe.arch.replace('sm_', 'compute_')}", *recipe.flags], "PTX"
    )
    assert ptx, log
    return ptx.rstrip(b"\0").decode(), recipe.threads, recipe.shared_bytes


@functools.cache
def obtain(recipe):
    source = render(recipe)
    path = _made_once(f"{source.key}.json", lambda path: path.write_text(json.dumps(_compiled(source))))
    ptx, threads, shared_bytes = json.loads(path.read_text())
    described = (recipe.name, source.key, recipe.language, recipe.arch, "emulator", 12, recipe.entry)
    return Artifact(*described, threads, shared_bytes, recipe.parameters, ptx.encode())


class EmulatedKernel:
    def __init__(self, ptx, entry, threads, shared_bytes, takes_one_struct):
        self._program = Program(ptx.decode(), takes_one_struct)
        self._handle = ctypes.c_void_p(_library().load(self._program.listing.encode()))
        self._entry, self._sizes = entry, (threads, shared_bytes)

    def launch(self, grid, holes, arguments, tensors):
        block, counters = torch.zeros(4096 + 128, dtype=torch.uint8), torch.zeros(512, dtype=torch.int32)
        block = block[-block.data_ptr() % 128 :]
        arguments = bytearray(arguments)
        for kind, offset, index in holes:
            tensor = counters if kind == _COUNTERS else tensors[index]
            address = 0 if tensor is None else tensor.data_ptr()
            struct.pack_into("<Q", arguments, offset + _MAP_ADDRESS * (kind == _TENSOR_MAP), address)
        ctypes.memmove(block.data_ptr(), bytes(arguments), len(arguments))

        storages = [tensor.untyped_storage() for tensor in (*tensors, block, counters) if tensor is not None]
        spans = [(storage.data_ptr(), storage.nbytes()) for storage in storages]
        spans += [(ctypes.addressof(table), len(table)) for table in self._program.tables]
        memory = b"".join(struct.pack("<2Q", start, start + size) for start, size in spans)
        geometry = struct.pack("<6I", *grid, *self._sizes, self._program.cluster_ctas)
        parameters = ctypes.c_void_p(block.data_ptr())
        if fault := _library().launch(self._handle, geometry, parameters, memory, len(spans), next(_seeds)):
            raise Fault(f"{self._entry}: {fault.decode()}")
        if counters.any():
            raise Fault(f"{self._entry} did not leave its counters at zero")


def _load(ptx, entry, device, threads, shared_bytes, takes_one_struct):
    """This and `_launch` take the place of the launcher's functions."""
    _kernels.append(EmulatedKernel(ptx, entry, threads, shared_bytes, takes_one_struct))
    return len(_kernels) - 1


def _launch(launches, *tensors):
    while launches:
        handle, *grid, _, holes, block_bytes = _LAUNCH.unpack_from(launches)
        block = _LAUNCH.size + holes * _HOLE.size
        to_fill = _HOLE.iter_unpack(launches[_LAUNCH.size : block])
        _kernels[handle].launch(grid, to_fill, launches[block : block + block_bytes], tensors)
        launches = launches[block + block_bytes :]


def install(monkeypatch, arch):
    monkeypatch.setattr(describe, "device_of", lambda _: Device("cuda", 0, arch, SMS))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(store, "obtain", obtain)
    monkeypatch.setattr(kernel.launcher, "load", _load)
    monkeypatch.setattr(kernel.launcher, "launch", _launch)
    monkeypatch.setattr(kernel.launcher, "relaunch", lambda *_: False)  # it has only addresses, so `launch` takes over
