"""With this folder on PYTHONPATH, a process runs a release of jitattn whose kernels are tiny and never change.

TINY_RELEASE changes its templates, and TINY_ROLE its kernels' names. TINY_COMPILER names a mock compiler, or is "real".
The mock takes TINY_SECONDS, and notes each compile in the file TINY_JOURNAL.
"""

import builtins
import hashlib
import os
import time
from pathlib import Path

from jitattn import compiler
from jitattn.compiler.recipe import Artifact, Parameter, Recipe
from jitattn.core.errors import CompileError, JitAttnError
from jitattn.families import registry


def recipe(head_dim=128, mask="causal", paged=False, arch="sm_90a"):
    name = f"{os.environ.get('TINY_ROLE', 'tiny')}-d{head_dim}-{mask}{'-paged' * paged}"
    constants = {"HEAD_DIM": head_dim, "MASK": mask, "PAGED": paged, "RELEASE": int(os.environ.get("TINY_RELEASE", 1))}
    return Recipe(
        name, "cuda", arch, "tiny.cu.jinja", "tiny", tuple(constants.items()), (Parameter("out", "pointer"),), 32
    )


def recipes_for(variant, arch, **_):
    if variant.head_dim > 512:
        raise JitAttnError("Its heads are too wide.")
    return (recipe(variant.head_dim, variant.mask, variant.page_size > 0, arch),)


def mock_compile(source):
    name, made = os.environ.get("TINY_COMPILER", "nvrtc 13.0.1"), source.recipe
    if name == "none":
        raise CompileError("NVRTC is not installed.")
    with Path(os.environ["TINY_JOURNAL"]).open("a") as journal:
        journal.write(f"{made.name}\n")
    time.sleep(float(os.environ.get("TINY_SECONDS", 0)))
    binary = hashlib.shake_128(f"{name}{source.key}".encode()).digest(10_000)
    facts = name, int(name[6:8]), made.entry, made.threads, 0, made.parameters, binary
    return compiler.Build(Artifact(made.name, source.key, "cuda", made.arch, *facts), "")


compiler.source.TEMPLATES = Path(__file__).parent
registry.recipes_for = recipes_for
if os.environ.get("TINY_COMPILER") != "real":
    compiler.compile_rendered = mock_compile
builtins.recipe = recipe  # for the tests' scripts
