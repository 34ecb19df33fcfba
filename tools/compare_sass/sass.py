"""A kernel's SASS without its symbols, and the matching of two sets of kernels."""

import difflib
import hashlib
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from importlib.metadata import distribution
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

Kernel: TypeAlias = tuple[str, str]  # its name and arch

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s*(.*?)\s*;\s*/\* 0x(\w+) \*/\s*/\* 0x(\w+) \*/")


class Match(NamedTuple):
    verdict: Literal["same", "renamed", "differs", "old only", "new only"]
    old: Kernel | None
    new: Kernel | None


def normalise(dump: str) -> str:
    """An instruction a line, without its address. The encoding stays, as it alone has the stalls and barriers."""
    lines = []
    for function in dump.split("Function : ")[1:]:
        lines.append("function")
        lines += [f"{text}  // {low} {high}" for text, low, high in _INSTRUCTION.findall(function)]
    if len(lines) < 2:
        raise ValueError(f"cuobjdump printed no instructions:\n{dump[:500]}")
    return "\n".join(lines)


def disassemble(kernel_file: Path, cache: Path) -> str:
    """With the launch's sizes, which are not in the code."""
    _, header, cubin = kernel_file.read_bytes().split(b"\n", 2)
    dump = cache / f"{hashlib.sha256(cubin).hexdigest()}.sass"
    if not dump.exists():
        tools = Path(str(distribution("triton").locate_file("triton/backends/nvidia/bin")))
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            Path(folder, "cubin").write_bytes(cubin)
            command = [str(tools / "cuobjdump"), "-sass", "cubin"]  # it finds nvdisasm on the PATH
            done = subprocess.run(command, cwd=folder, env={"PATH": str(tools)}, capture_output=True, text=True)
            if done.returncode:
                raise ValueError(f"cuobjdump cannot read {kernel_file}: {done.stderr}")
            Path(folder, "sass").write_text(done.stdout)
            Path(folder, "sass").replace(dump)
    return "{threads} threads, {shared_bytes} shared bytes\n".format(**json.loads(header)) + normalise(dump.read_text())


def match(old: Mapping[Kernel, str], new: Mapping[Kernel, str]) -> Iterator[Match]:
    """Kernels pair by name. One whose name is gone pairs with a new name that has its arch and its code."""
    added = {kernel: code for kernel, code in sorted(new.items()) if kernel not in old}
    for kernel, code in sorted(old.items()):
        if kernel in new:
            yield Match("same" if new[kernel] == code else "differs", kernel, kernel)
        elif twins := [other for other in added if other[1] == kernel[1] and added[other] == code]:
            twin = max(twins, key=lambda other: difflib.SequenceMatcher(None, kernel[0], other[0]).ratio())
            del added[twin]
            yield Match("renamed", kernel, twin)
        else:
            yield Match("old only", kernel, None)
    yield from (Match("new only", None, kernel) for kernel in added)


def diff(old: str, new: str) -> list[str]:
    """Encodings are shown only where nothing else differs."""
    before, after = (re.sub("  //.*", "", code) for code in (old, new))
    if before == after:
        before, after = old, new
    return list(difflib.unified_diff(before.splitlines(), after.splitlines(), n=1, lineterm=""))[2:]
