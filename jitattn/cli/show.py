import difflib
import re
import shutil
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jitattn import compiler
from jitattn.cli import options
from jitattn.core import devices, settings, targets
from jitattn.core.errors import CompileError, InputError, JitAttnError
from jitattn.store import Store
from jitattn.store.kernel_file import KernelFile


def _pick(wanted: str, arch: str | None) -> KernelFile:

    target = arch and targets.parse_build(arch)
    places = Store(settings.current(), None).places
    stored = [kernel for place in places for kernel in place if target in (None, kernel.recipe.arch)]
    matches = {
        kernel.sha256: kernel
        for kernel in stored
        if wanted == kernel.recipe.name or kernel.artifact.key.startswith(wanted) or kernel.sha256.startswith(wanted)
    }
    if not matches:
        near = difflib.get_close_matches(wanted, {kernel.recipe.name for kernel in stored}, n=1)
        hint = f"Did you mean {near[0]}?" if near else "`jitattn cache list` shows what there is."
        raise JitAttnError(f"No stored kernel has the name or key {wanted!r}. {hint}")
    if len(matches) > 1:
        lines = [f"\n{sha[:12]}  {k.recipe.arch}  {k.artifact.compiler}  {k.recipe.name}" for sha, k in matches.items()]
        raise InputError(f"{wanted!r} fits several builds. Pass --arch, or one of these checksums:{''.join(lines)}")
    return matches.popitem()[1]


def _cuobjdump(binary: bytes, option: str) -> str | None:
    """None if there is no such tool. Triton's wheel has one."""
    triton = find_spec("triton")
    folder = triton and triton.origin and Path(triton.origin).parent / "backends/nvidia/bin"
    if not (tool := (folder and shutil.which("cuobjdump", path=folder)) or shutil.which("cuobjdump")):
        return None
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        beside = {"PATH": str(Path(tool).parent)}  # where it finds nvdisasm
        done = subprocess.run([tool, option, file.name], env=beside, capture_output=True, text=True)
    if done.returncode:
        raise JitAttnError(f"{tool} cannot read the binary: {done.stderr.strip()}")
    return done.stdout


def _facts(kernel: KernelFile) -> dict[str, object]:
    recipe, built = kernel.recipe, kernel.artifact
    try:
        usage = dict(re.findall(r"\b(REG|STACK|SHARED):(\d+)", _cuobjdump(built.binary, "-res-usage") or ""))
    except JitAttnError:  # the tool is older than the target
        usage = {}
    return {
        "name": built.name,
        "key": built.key,
        "sha256": kernel.sha256,
        "backend": built.language,
        "arch": built.arch,
        "compiler": built.compiler,
        "needs": f"{devices.driver_for(built.cuda_major)} or a later one",
        "size": options.size(len(kernel.data)),
        "template": recipe.template,
        "flags": " ".join(recipe.flags),
        "constants": " ".join(f"{name}={value}" for name, value in recipe.constants),
        "threads": built.threads,
        "registers": usage.get("REG", "unknown without a cuobjdump that knows this target"),
        "stack bytes": usage.get("STACK", "unknown"),
        "shared bytes": built.shared_bytes,
    }


def _is_of_this_release(kernel: KernelFile) -> bool:
    try:
        return compiler.key_of(kernel.recipe) == kernel.artifact.key
    except CompileError:  # its template is gone
        return False


def show(
    kernel: Annotated[str, Argument(metavar="KEY_OR_NAME", help="A name, or the start of a key or a checksum.")],
    source: Annotated[bool, Option("--source", help="Print its source, with all that it includes.")] = False,
    sass: Annotated[bool, Option("--sass", help="Print its machine code.")] = False,
    arch: Annotated[str | None, Option(metavar="TARGET", help="Where a name fits several targets.")] = None,
) -> None:
    """Describe one stored kernel."""
    if source and sass:
        raise InputError("Give --source or --sass, not both.")
    found = _pick(kernel, arch)
    if source:
        if not _is_of_this_release(found):
            raise JitAttnError(f"{found.recipe.name} was built by another release, and only that one has its source.")
        print(compiler.render(found.recipe).listing())
    elif sass:
        if (code := _cuobjdump(found.artifact.binary, "-sass")) is None:
            raise JitAttnError("--sass needs cuobjdump, which comes with Triton and with the CUDA toolkit.")
        print(code)
    else:
        for name, value in _facts(found).items():
            print(f"{name:13}{value}")
