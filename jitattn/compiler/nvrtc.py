"""NVRTC through ctypes. It needs no GPU, driver or toolkit, and releases the GIL while it compiles."""

import ctypes
import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from jitattn.compiler.recipe import Artifact, Build
from jitattn.compiler.source import Source
from jitattn.core.errors import CompileError
from jitattn.core.targets import gpu_of

# Where pip puts each release. The older comes first, because its binaries load on more drivers.
_PACKAGE_FOLDERS = {12: "nvidia/cuda_nvrtc/lib", 13: "nvidia/cu13/lib"}

# NVRTC knows this target only from 12.9 on. A binary without an `a` also runs on the later GPUs of its generation.
_SERVED_BY = {"sm_121a": "sm_120"}


def _candidates() -> Iterator[Path]:
    for major, folder in _PACKAGE_FOLDERS.items():
        paths = (Path(root, folder, f"libnvrtc.so.{major}").absolute() for root in sys.path)
        yield from filter(os.path.isfile, paths)
    for major in _PACKAGE_FOLDERS:
        yield Path(f"libnvrtc.so.{major}")  # wherever the dynamic loader looks, as in a conda environment
        yield Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64", f"libnvrtc.so.{major}")


@functools.cache
def _library() -> ctypes.CDLL:
    for path in _candidates():
        try:
            # NVRTC opens its builtins by their bare name, which finds them only if they are already loaded.
            for builtins in path.parent.glob("libnvrtc-builtins.so.*") if path.is_absolute() else ():
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
        except OSError:
            continue
    raise CompileError(
        "NVRTC, the CUDA compiler, is not installed. A CUDA build of torch brings it; "
        "otherwise run `pip install 'jitattn[cu13]'`, or 'jitattn[cu12]' for drivers older than 580."
    )


def _strings(texts: Sequence[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _output(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    _library()[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _library()[f"nvrtcGet{what}"](program, buffer)
    return buffer.raw


def _run(text: str, headers: Mapping[str, str], options: Sequence[str], product: str) -> tuple[bytes, str]:
    """The product, "CUBIN" or "PTX", and the log. The product is empty if the compile failed."""
    nvrtc, program = _library(), ctypes.c_void_p()
    contents, names = _strings(list(headers.values())), _strings(list(headers))
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"kernel.cu", len(headers), contents, names)
    try:
        failed = nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        return b"" if failed else _output(program, product), log
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


@functools.cache
def version() -> tuple[int, ...]:
    """With the patch number, which changes binaries too, and which only the header of a PTX file tells."""
    ptx, log = _run("", {}, ["-arch=compute_80"], "PTX")
    if not (found := re.search(rb"V(\d+)\.(\d+)\.(\d+)", ptx)):
        raise CompileError(f"{_library()._name} cannot compile an empty program. Reinstall it. {log}".strip(), log)
    return tuple(map(int, found.groups()))


def name() -> str:
    return "nvrtc " + ".".join(map(str, version()))


def compile_source(source: Source) -> Build:
    recipe = source.recipe
    gpu = gpu_of(recipe.arch)
    options = [f"-arch={_SERVED_BY.get(gpu, gpu)}", "--ptxas-options=-v", "--no-source-include", *recipe.flags]
    if version() >= (12, 9):
        options.append("--no-cache")  # or NVRTC writes a second copy into the home folder, and a hit there has no log
    binary, log = _run(source.text, source.headers, options, "CUBIN")
    if not binary:
        cause = next((line for line in log.splitlines() if "error" in line), "it gave no binary")
        raise CompileError(f"{name()} cannot compile {recipe.name} for {recipe.arch}: {cause}", log)
    return Build(Artifact.of(recipe, key=source.key, compiler=name(), cuda_major=version()[0], binary=binary), log)
