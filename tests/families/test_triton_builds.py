"""The Triton kernels compile for every target, fit it, and take their arguments where the launcher puts them."""

import dataclasses
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from jitattn.compiler import compile_recipe, render
from jitattn.compiler.recipe import KIND_BYTES, Parameter, offsets
from jitattn.compiler.triton import SHARED_BYTES, compile_source, run_compiler
from jitattn.core.errors import CompileError
from jitattn.core.variant import Variant
from jitattn.families.triton import backward, recipes, sparse, tiles
from jitattn.hooks.ir import graph
from jitattn.hooks.trace.tracer import bind

TOOLS = Path(find_spec("triton").origin).parent / "backends/nvidia/bin"
FP8 = "float8_e4m3fn"
BASE = Variant("bfloat16", "bfloat16", 128, 128, page_size=16)
MLA = Variant("bfloat16", "bfloat16", 64, 512, page_size=64, qv=True)
WIDEST = [
    Variant("float16", "float16", 64, 64),
    BASE,
    Variant("bfloat16", "bfloat16", 256, 256, softcap=True, page_size=1),
    MLA,
]
ODD = Variant("bfloat16", FP8, 80, 48, page_size=3)
WIDE = [Variant("bfloat16", kv_dtype, 512, 512, page_size=16) for kv_dtype in ("bfloat16", FP8)]
SPARSE = [Variant("bfloat16", kv_dtype, dim, 512, indices=True) for kv_dtype in (FP8, "bfloat16") for dim in (576, 512)]
# In bytes. The tile table says why.
MAY_SPILL = {recipes.attention("prefill", MLA, "sm_90a"): 64, sparse.recipe(SPARSE[0], "sm_80"): 8}
SMALLEST = recipes.merge_splits(BASE, "sm_80")

TABLE = torch.zeros(2, 9)
BIAS = bind(lambda score, b, h, q_idx, kv_idx: score + TABLE[h, q_idx - kv_idx], ()).hooks
DOCUMENTS = bind(None, (lambda b, h, q_idx, kv_idx: TABLE[b, q_idx] == TABLE[b, kv_idx],)).hooks

# Each entry of the tile table, then each kernel on each target.
RECIPES = [
    *(
        recipes.attention(role, variant, arch)
        for arch in ("sm_80", "sm_86", "sm_90a", "sm_100a")
        for variant in WIDEST
        for role in ("prefill", "decode")
    ),
    *(recipes.attention("prefill", dataclasses.replace(BASE, head_dim=192), arch) for arch in ("sm_80", "sm_90a")),
    recipes.attention("prefill", dataclasses.replace(MLA, kv_dtype=FP8), "sm_80"),
    *(
        recipes.attention(role, dataclasses.replace(BASE, **extension), arch)
        for role, arch in (("prefill", "sm_86"), ("decode", "sm_100a"))
        for extension in ({"rope": True}, {"hooks": DOCUMENTS, "blocks": "shared"})
    ),
    *(
        recipe
        for arch in ("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100a", "sm_120a")
        for recipe in (
            recipes.attention("prefill", dataclasses.replace(ODD, dtype=FP8), arch),
            recipes.attention("decode", ODD, arch),
            recipes.merge_splits(ODD, arch),
            recipes.append(ODD, arch),
        )
    ),
    *(recipes.states("bfloat16", arch) for arch in ("sm_80", "sm_90a", "sm_120a")),
    *(recipes.scatter("bfloat16", kv_dtype, "sm_100a") for kv_dtype in ("bfloat16", FP8)),
]
WIDE_AND_SPARSE = [
    recipe
    for arch in ("sm_90a", "sm_80", "sm_86", "sm_100a", "sm_120a")
    for recipe in (
        *(sparse.recipe(variant, arch) for variant in SPARSE),
        sparse.merge_recipe(SPARSE[0], arch),
        *(recipes.attention(role, variant, arch) for variant in WIDE for role in ("prefill", "decode")),
        recipes.append(WIDE[0], arch),
    )
]
BACKWARD = [
    recipe
    for arch in ("sm_90a", "sm_80", "sm_86", "sm_100a")
    for size in (64, 128, 256)
    for recipe in backward.all_recipes(Variant("bfloat16", "bfloat16", size, size), arch)
]
MAY_SPILL |= {recipe: 64 for recipe in BACKWARD if recipe.arch == "sm_90a" and "d64" not in recipe.name}
MAY_SPILL |= {recipe: 16 for recipe in BACKWARD if recipe.arch in ("sm_80", "sm_86") and "d256" not in recipe.name}
BENT = bind(lambda score, b, h, q_idx, kv_idx: score.tanh() * TABLE[h, q_idx - kv_idx], ()).hooks
EXTENDED = [
    recipe
    for arch in ("sm_86", "sm_80", "sm_90a", "sm_100a", "sm_120a")
    for size in (128, 256)
    for extension in ({"hooks": BENT, "dropout_p": True}, {"hooks": DOCUMENTS, "blocks": "shared", "softcap": True})
    for recipe in backward.all_recipes(Variant("float16", "float16", size, size, **extension), arch)[:-1]
]


def parameters_of(binary, folder):
    """The offset and size of each, as the binary declares them."""
    (folder / "kernel.cubin").write_bytes(binary)
    listing = subprocess.check_output([TOOLS / "cuobjdump", "-elf", folder / "kernel.cubin"], text=True)
    return sorted((int(at, 16), int(size, 16)) for at, size in re.findall(r"Offset *: (\w+)\s+Size *: (\w+)", listing))


def label(recipe):
    return f"{recipe.arch}-{recipe.name}"


def assert_builds_and_fits(recipe, folder):
    build = compile_recipe(recipe)

    assert build.artifact.shared_bytes <= SHARED_BYTES[recipe.arch]
    spilled = int(re.search(r"(\d+) bytes spill stores", build.log)[1])
    assert spilled <= MAY_SPILL.get(recipe, 0)
    assert "serialized" not in build.log
    parameters = (*recipe.parameters, Parameter("scratch", "pointer"), Parameter("profile", "pointer"))
    sizes = [KIND_BYTES[parameter.kind] for parameter in parameters]
    assert parameters_of(build.artifact.binary, folder) == list(zip(offsets(parameters), sizes, strict=True))


@pytest.mark.parametrize("recipe", RECIPES, ids=label)
@pytest.mark.sampled(every=13)
def test_kernel_builds_and_fits(recipe, tmp_path):
    assert_builds_and_fits(recipe, tmp_path)


@pytest.mark.parametrize("recipe", WIDE_AND_SPARSE, ids=label)
@pytest.mark.sampled(every=len(WIDE_AND_SPARSE))
def test_a_wide_or_sparse_kernel_builds_and_fits(recipe, tmp_path):
    assert_builds_and_fits(recipe, tmp_path)


@pytest.mark.parametrize("recipe", BACKWARD, ids=label)
@pytest.mark.sampled(every=len(BACKWARD))
def test_a_backward_kernel_builds_and_fits(recipe, tmp_path):
    assert_builds_and_fits(recipe, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", EXTENDED, ids=label)
def test_a_backward_kernel_with_hooks_fits_its_shared_memory(recipe):
    """Its registers depend on the hook."""
    assert compile_recipe(recipe).artifact.shared_bytes <= SHARED_BYTES[recipe.arch]


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_fp8_heads_of_72_are_copied_8_bytes_at_a_time(arch):
    recipe = recipes.attention("decode", Variant("bfloat16", FP8, 72, 72, page_size=16), arch)
    ptx = run_compiler(recipe, render(recipe).text).ptx
    assert set(re.findall(r"cp\.async\.c[ag]\.shared\.global [^,]*,[^,]*, (\w+)", ptx)) == {"0x8"}


def test_the_launcher_has_room_for_all_that_hooks_may_capture():
    tensors, numbers = (("int64", graph.MAX_RANK),) * graph.MAX_TENSORS, ("int64",) * graph.MAX_NUMBERS
    hooks = graph.Hooks(tensors, numbers, (graph.constant(1, "bool"),), None, 0)
    recipe = recipes.attention("prefill", dataclasses.replace(BASE, hooks=hooks, blocks="shared", rope=True), "sm_80")
    source = (Path(__file__).parents[2] / "jitattn/runtime/csrc/launch.cc").read_text()
    most_bytes = int(re.search(r"MOST_BLOCK_BYTES = (\d+)", source)[1])
    arguments = len(recipe.parameters) + 2  # with Triton's own
    assert 8 * arguments <= most_bytes


def test_every_target_has_tiles_and_a_limit():
    assert tiles.GENERATIONS.keys() == SHARED_BYTES.keys()


def test_bytes_depend_on_neither_variables_nor_folders_and_need_no_c_compiler(monkeypatch, tmp_path):
    first = compile_recipe(SMALLEST).artifact
    for name in ("TRITON_INTERPRET", "TRITON_DEBUG", "DISABLE_PTXAS_OPT", "DISABLE_LLVM_OPT"):
        monkeypatch.setenv(name, "1")
    for name in ("TRITON_CACHE_DIR", "HOME", "PATH"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    assert compile_recipe(SMALLEST).artifact == first
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("arch", "assembler"), [("sm_80", "ptxas"), ("sm_100a", "ptxas-blackwell")])
def test_the_driver_that_a_binary_needs_is_its_assemblers(arch, assembler):
    release = re.search(r"release (\d+)", subprocess.check_output([TOOLS / assembler, "--version"], text=True))[1]
    assert compile_recipe(recipes.merge_splits(BASE, arch)).artifact.cuda_major == int(release)


@pytest.mark.exhaustive
def test_a_kernel_too_large_for_its_target_is_refused():
    with pytest.raises(CompileError, match=r"needs \d+ bytes of shared memory, but sm_86 has 101376"):
        compile_recipe(dataclasses.replace(recipes.attention("decode", BASE, "sm_86"), flags=("num_stages=12",)))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("tl.log2(row_sum)", "tl.log2(missing)", "missing is not defined"),
        ("splits, tile_rows,", "tile_rows, splits,", "the recipe's parameters are"),
        ("import triton\n", "import os; os.kill(os.getpid(), 9)\n", "killed by signal 9"),
    ],
)
def test_a_failed_compile_names_its_cause(old, new, cause):
    with pytest.raises(CompileError, match=f"{SMALLEST.name} for sm_80: .*{cause}"):
        compile_source(SMALLEST, render(SMALLEST).text.replace(old, new), "key")


def test_a_missing_temporary_folder_names_the_variable(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(CompileError, match="TMPDIR"):
        compile_recipe(SMALLEST)


def test_a_cached_kernel_needs_no_triton():
    script = """
import sys
if sys.argv[1] == "absent":
    sys.modules["triton"] = None
import jitattn.families.triton.append, jitattn.families.triton.attention
from jitattn import store
from jitattn.families.triton import recipes
from jitattn.core.variant import Variant
assert store.obtain(recipes.merge_splits(Variant("float16", "float16", 64, 64), "sm_80")).binary
assert not sys.modules.get("triton")
"""
    for triton in ("installed", "absent"):
        subprocess.run([sys.executable, "-c", script, triton], check=True)
