"""Builds one commit's kernels with that commit's own code, through its documented interface alone."""

import hashlib
import importlib.metadata
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

ROOT = Path(__file__).parents[2]
CACHE = ROOT / "build" / "sass"
VARIANTS = Path(__file__).with_name("variants.toml")

Layer: TypeAlias = dict[str, Any]  # of a warm-up file

_LIST_KERNELS = """
import json, pathlib, sys
import jitattn
if not pathlib.Path(jitattn.__file__).is_relative_to(pathlib.Path.cwd()):
    sys.exit(f"{jitattn.__file__} was imported in place of the export.")
print(json.dumps([jitattn.warmup(config, dry_run=True)["kernels"] for config in sys.argv[1:]]))
"""


def _git(*arguments: str) -> bytes:
    return subprocess.check_output(["git", *arguments], cwd=ROOT)


def export(commit: str | None, tree: Path) -> None:
    """None is the working tree. It is copied too, so that it can be edited while the kernels compile."""
    if commit:
        with tarfile.open(fileobj=io.BytesIO(_git("archive", "--end-of-options", commit))) as archive:
            archive.extractall(tree, filter="data")
        return
    for name in os.fsdecode(_git("ls-files", "-z", "--cached", "--others", "--exclude-standard")).split("\0"):
        if (ROOT / name).is_file():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ROOT / name, tree / name)


def layers_of(config: Path) -> list[Layer]:
    """Those of a lockfile or a warm-up file, each with the file's defaults."""
    document = tomllib.loads(config.read_text())
    defaults = {key: value for key, value in document.items() if key not in ("layer", "kernel", "jitattn", "hub")}
    return [defaults | layer for layer in document["layer"]]


def _cache_of(tree: Path) -> Path:
    """A kernel's key covers its source, but neither the compilers nor the code that calls them."""
    packages = (f"{each.name} {each.version}" for each in importlib.metadata.distributions())
    compilers = sorted({package for package in packages if re.search("nvrtc|triton", package)})
    callers = [path.read_text() for path in sorted(tree.glob("jitattn/compiler/**/*.py"))]
    assemblers = sorted(item for item in os.environ.items() if item[0].startswith("TRITON_PTXAS"))
    return CACHE / hashlib.sha256(repr((compilers, callers, assemblers)).encode()).hexdigest()[:16]


def _python(tree: Path, *arguments: str | Path) -> Any:
    """Returns the JSON that it prints. Without -S, an editable install's import hook would win over `tree`."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JITATTN_")}
    environment["PYTHONPATH"] = os.pathsep.join([str(tree), *(path for path in sys.path if Path(path) != ROOT)])
    environment["JITATTN_CACHE_DIR"] = str(_cache_of(tree))
    return json.loads(subprocess.check_output([sys.executable, "-S", *arguments], cwd=tree, env=environment))


def build(tree: Path, layers: list[Layer], is_wanted: Callable[[str], object]) -> dict[tuple[str, str], Path]:
    """The kernel file of each wanted kernel, by name and arch. Warm-up builds whole layers, so it gets the fewest."""
    configs: list[Path] = []
    for layer in layers:
        for page_size in ([], *([size] for size in layer["page_size"])):
            configs.append(tree / f"layer-{len(configs)}.json")
            configs[-1].write_text(json.dumps(layer | {"page_size": page_size}))
    listed = sorted(zip(configs, _python(tree, "-c", _LIST_KERNELS, *configs), strict=True), key=lambda x: len(x[1]))
    options: list[str] = []
    keys: set[str] = set()
    for config, kernels in listed:
        if new := {kernel["key"] for kernel in kernels if is_wanted(kernel["name"])} - keys:
            keys |= new
            options += ["--config", str(config)]
    built = _python(tree, "-m", "jitattn", "warmup", "--json", *options)["kernels"] if options else []
    return {(kernel["name"], kernel["arch"]): Path(kernel["path"]) for kernel in built if kernel["key"] in keys}
