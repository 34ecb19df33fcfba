import dataclasses
import re
from importlib.util import find_spec
from pathlib import Path

import jinja2
import pytest

from jitattn import compiler
from jitattn.compiler import nvrtc, source, triton
from jitattn.compiler.recipe import Parameter, Recipe
from jitattn.core.errors import CompileError

RECIPE = Recipe("add", "cuda", "sm_90a", "add.cu.jinja", "add", (("N", 1),), (Parameter("out", "pointer"),), 32)
FILES = {
    "add.cu.jinja": '#include "parts/outer.cuh"\nextern "C" __global__ void add(int* out) { *out = outer()+{{ N }}; }',
    "parts/outer.cuh": '#pragma once\n#include "inner.cuh"\n__device__ int outer() { return inner(); }',
    "inner.cuh": "#pragma once\n__device__ int inner() { return 1; }",
    "unused.cuh": "",
}


@pytest.fixture
def templates(tmp_path_factory, monkeypatch):
    def write(**changes):
        folder = tmp_path_factory.mktemp("templates")
        (folder / "cuda/parts").mkdir(parents=True)
        for name, text in (FILES | changes).items():
            (folder / "cuda" / name).write_text(text)
        monkeypatch.setattr(source, "TEMPLATES", folder)
        monkeypatch.chdir(folder)

    write()
    return write


def test_a_build_is_the_same_from_any_folder(templates):
    build = compiler.compile_recipe(RECIPE)
    assert build.artifact.binary.startswith(b"\x7fELF")
    assert "0 bytes spill stores" in build.log
    templates()
    assert compiler.compile_recipe(RECIPE).artifact == build.artifact


def test_the_key_follows_all_that_is_included_and_nothing_else(templates):
    key = compiler.key_of(RECIPE)
    templates(**{"unused.cuh": "changed", "inner.cuh": FILES["inner.cuh"].replace("\n", "\r\n")})
    assert compiler.key_of(RECIPE) == key
    templates(**{"inner.cuh": FILES["inner.cuh"].replace("1", "2")})
    assert compiler.key_of(RECIPE) != key


def test_the_key_follows_the_template_and_its_macros_without_rendering_them(templates, monkeypatch):
    importing = {RECIPE.template: '{% import "macros.jinja" as macros %}' + FILES[RECIPE.template]}
    keys = {compiler.render(RECIPE).key}
    monkeypatch.setattr(source, "_environment", None)
    for macros in ("", "{% set a = 1 %}"):
        templates(**importing, **{"macros.jinja": macros})
        keys.add(compiler.key_of(RECIPE))
    templates()
    assert len(keys) == 3
    assert compiler.key_of(RECIPE) in keys


def test_a_template_cannot_read_a_file_that_its_key_leaves_out(templates):
    templates(**{RECIPE.template: '{% include "inner" ~ ".cu" ~ "h" %}'})
    with pytest.raises(jinja2.TemplateNotFound):
        compiler.render(RECIPE)


def test_the_key_follows_the_recipe_and_the_launcher(templates, monkeypatch):
    changes = {"arch": "sm_80", "flags": ("-G",), "constants": (("N", 2),), "threads": 64, "parameters": ()}
    recipes = [RECIPE, *(dataclasses.replace(RECIPE, **{name: value}) for name, value in changes.items())]
    keys = set(map(compiler.key_of, recipes))
    monkeypatch.setattr(source, "LAUNCHER_ABI", 0)
    assert len(keys | {compiler.key_of(RECIPE)}) == 7


def test_a_missing_constant_is_an_error(templates):
    with pytest.raises(jinja2.UndefinedError, match="'N'"):
        compiler.render(dataclasses.replace(RECIPE, constants=()))


@pytest.mark.parametrize("arch", ["sm_30", "compute_90"])
def test_a_target_that_gives_no_binary_is_named(templates, arch):
    with pytest.raises(CompileError, match=f"cannot compile add for {arch}"):
        compiler.compile_recipe(dataclasses.replace(RECIPE, arch=arch))


@pytest.mark.parametrize(("arch", "tool"), [("sm_80", "ptxas"), ("sm_100a", "ptxas-blackwell")])
def test_triton_uses_the_assembler_that_is_named_and_says_which(tmp_path, monkeypatch, arch, tool):
    real = Path(find_spec("triton").origin).parent / "backends/nvidia/bin" / tool
    (named := tmp_path / "assembler").write_text(f'#!/bin/sh\n"{real}" "$@" | sed -E "s/(V[0-9]+.[0-9]+).*/\\1.999/"\n')
    named.chmod(0o755)
    monkeypatch.setenv(f"TRITON_{tool.upper().replace('-', '_')}_PATH", str(named))
    recipe = Recipe("put", "triton", arch, "", "put", (), (Parameter("out", "pointer", "i32"),), 32)
    text = "import triton\nimport triton.language as tl\n@triton.jit\ndef put(out):\n    tl.store(out, 1)\n"
    built = triton.compile_source(recipe, text, "key").artifact
    assert re.fullmatch(rf"triton \S+ ptxas {built.cuda_major}\.\d+\.999", built.compiler)
    assert built.binary.startswith(b"\x7fELF")


def test_a_missing_compiler_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setattr(nvrtc, "_candidates", lambda: [tmp_path / "libnvrtc.so.13"])
    with pytest.raises(CompileError, match=r"pip install 'jitattn\[cu13\]'"):
        nvrtc._library.__wrapped__()
