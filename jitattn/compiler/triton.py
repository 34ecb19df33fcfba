"""Triton's compiler, in a child process.

Its options are global to a process and come from dozens of environment variables, and the host may be using it too.
A child with a bare environment gives the same bytes everywhere, disturbs nobody, and runs beside other compiles.
"""

import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from jitattn.compiler.recipe import Artifact, Build, Recipe
from jitattn.core.errors import CompileError
from jitattn.core.targets import FIRST_WITH_FP8, SHARED_BYTES, capability_of, gpu_of, target_of

_TENSOR_MEMORY_COLUMNS = 512

_WORKER = Path(__file__).with_name("triton_worker.py")
# These only say where programs lie. A Triton that is packaged without ptxas finds it through them.
_INHERITED = re.compile(r"PATH|LD_LIBRARY_PATH|PYTHONHOME|CONDA_PREFIX|TRITON_PTXAS(_BLACKWELL)?_PATH")


@dataclass(frozen=True, slots=True)
class Output:
    """What the child leaves behind."""

    cubin: bytes
    log: str
    ptx: str
    compiler: str  # with its assembler, such as "triton 3.7.1 ptxas 12.8.93"
    cuda_major: int
    threads: int
    shared_bytes: int
    tensor_memory_columns: int
    scratch_bytes: int


def _environment(folder: Path) -> dict[str, str]:
    return {
        **{name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)},
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "TMPDIR": str(folder),
        "TRITON_CACHE_DIR": str(folder),
        "TRITON_DISABLE_LINE_INFO": "1",  # or the binary holds the source's path
        "TRITON_DUMP_PTXAS_LOG": "1",
    }


def _capabilities(build: str) -> tuple[int, int]:
    """To generate code for, and to assemble it for. Only the PTX of targets before Hopper suits other GPUs."""
    target, gpu = capability_of(target_of(build)), capability_of(gpu_of(build))
    return target if target == gpu else min(target, FIRST_WITH_FP8), gpu


def _run_in(folder: Path, recipe: Recipe, source_text: str) -> Output:
    (folder / "kernel.py").write_text(source_text, encoding="utf-8")
    (folder / "recipe.json").write_text(
        json.dumps(dataclasses.asdict(recipe) | {"capabilities": _capabilities(recipe.arch)})
    )
    child = subprocess.run(
        [sys.executable, "-P", _WORKER, folder],  # without -P, `import triton` would find this file
        env=_environment(folder),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    if child.returncode:
        killed = f"the compiler was killed by signal {-child.returncode}; if memory ran out, use fewer jobs"
        cause = killed if child.returncode < 0 else child.stdout.strip().rpartition("\n")[2]
        raise CompileError(f"Triton cannot compile {recipe.name} for {recipe.arch}: {cause}", child.stdout)
    facts = json.loads((folder / "output.json").read_text())
    return Output((folder / "kernel.cubin").read_bytes(), child.stdout, **facts)


def run_compiler(recipe: Recipe, source_text: str) -> Output:
    if find_spec("triton") is None:
        raise CompileError(f"{recipe.name} needs Triton, which is not installed. Run `pip install triton`.")
    try:
        with tempfile.TemporaryDirectory(prefix="jitattn-", ignore_cleanup_errors=True) as folder:
            return _run_in(Path(folder), recipe, source_text)
    except OSError as error:
        raise CompileError(
            f"Triton cannot be started for {recipe.name}: {error}. It needs a writable folder, which TMPDIR names."
        ) from None


def _obstacle(recipe: Recipe, output: Output) -> str | None:
    """Why the binary could not be launched."""
    if output.shared_bytes > (limit := SHARED_BYTES[target_of(recipe.arch)]):
        return f"needs {output.shared_bytes} bytes of shared memory, but {recipe.arch} has {limit}"
    if output.tensor_memory_columns > _TENSOR_MEMORY_COLUMNS:
        return f"needs {output.tensor_memory_columns} columns of tensor memory, but there are {_TENSOR_MEMORY_COLUMNS}"
    if output.scratch_bytes:
        return "needs Triton's own scratch memory, which the launcher does not supply"
    return None


def compile_source(recipe: Recipe, source_text: str, key: str) -> Build:
    output = run_compiler(recipe, source_text)
    if obstacle := _obstacle(recipe, output):
        raise CompileError(f"{recipe.name}, as {output.compiler} compiles it, {obstacle}.", output.log)
    built = {name: getattr(output, name) for name in ("compiler", "cuda_major", "threads", "shared_bytes")}
    return Build(Artifact.of(recipe, key=key, binary=output.cubin, **built), output.log)
