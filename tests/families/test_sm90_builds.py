"""Every family of CUDA kernels compiles to healthy code. ptxas reports these faults as mere information, if at all."""

import dataclasses
import re
import subprocess

import pytest

from jitattn.compiler import compile_recipe
from jitattn.compiler.recipe import KIND_BYTES, offsets
from jitattn.core.variant import Variant
from jitattn.families.cuda import decode, split_kv
from jitattn.families.sm90 import drafts, merged, mla, narrow, prefill, swapped, wide
from jitattn.families.sm90.recipes import ARCH, SHARED_BYTES_LIMIT
from tests.families.test_triton_builds import BIAS, DOCUMENTS, FP8, TOOLS, parameters_of
from tests.support.families import attention_recipes


def variant(head_dim, head_dim_v=0, dtype="bfloat16", kv_dtype="", **rest):
    return Variant(dtype, kv_dtype or dtype, head_dim, head_dim_v or head_dim, **rest)


# Each tiling, mask, loader and type at least once, and the most register-hungry mix for each tiling.
PREFILLS = [
    *(variant(size, mask=mask) for size in (64, 128, 256) for mask in ("full", "causal")),
    *(variant(size, dtype="float16", mask="local", softcap=True, group_size=8) for size in (64, 128, 192, 256)),
    *(variant(size, mask="local", group_size=4, page_size=page) for size in (64, 128, 256) for page in (1, 16)),
    variant(256, mask="local", softcap=True, group_size=2, page_size=1),
    *(variant(size, mask="causal", group_size=7, page_size=page) for size in (64, 128) for page in (1, 16)),
    *(
        variant(128, **types, mask=mask, group_size=group, page_size=page)
        for types in ({"dtype": "float16"}, {"kv_dtype": FP8}, {"dtype": FP8})
        for mask, group in (("causal", 7), ("local", 7), ("local", 4))
        for page in (1, 16)
    ),
    variant(192, 128, mask="causal"),
    *(variant(size, mask="local", group_size=7, page_size=page) for size in (72, 96) for page in (3, 16)),
    *(variant(size, dtype="float16", mask="local", softcap=True) for size in (96, 112, 160)),
    variant(128, dtype=FP8, mask="causal"),
    variant(64, dtype=FP8, mask="local", page_size=16, softcap=True),
    variant(128, kv_dtype=FP8, mask="local", page_size=1),
    variant(256, kv_dtype=FP8, mask="local", page_size=16),
    variant(128, mask="causal", hooks=BIAS),
    variant(128, mask="local", page_size=16, hooks=DOCUMENTS, blocks="shared"),
    variant(256, mask="causal", page_size=1, hooks=BIAS, softmax=False),
]
DECODES = [
    *(variant(size, softcap=True) for size in (64, 72, 128, 256)),
    variant(192, 128, dtype="float16"),
    variant(128, dtype=FP8),
    variant(128, kv_dtype=FP8, softcap=True),
    variant(256, kv_dtype=FP8),
    variant(512),
    variant(512, kv_dtype=FP8),
    variant(128, hooks=BIAS),
]
MLAS = [
    variant(64, 512, qv=True, page_size=16, softcap=True),
    variant(32, 256, dtype="float16", qv=True, softcap=True),
    variant(32, 256, kv_dtype=FP8, qv=True, page_size=64),
    variant(64, 512, kv_dtype=FP8, qv=True, softcap=True),
    variant(64, 512, kv_dtype=FP8, qv=True, page_size=16, group_size=64),
    variant(64, 512, dtype=FP8, qv=True, page_size=64),
]
SPARSES = [
    *(variant(size, 512, kv_dtype=dtype, indices=True, group_size=64) for size in (512, 576) for dtype in ("", FP8)),
    variant(576, 512, kv_dtype=FP8, indices=True, group_size=16),
]
WIDES = [
    *(variant(512, group_size=8, page_size=page, softcap=page > 1) for page in (0, 1, 16)),
    *(variant(512, kv_dtype=FP8, group_size=8, page_size=page) for page in (1, 16)),
    variant(512, dtype=FP8),
    variant(320, 392, dtype="float16"),
]
DRAFTS = [variant(size, page_size=page, group_size=8, softcap=page > 1) for size in (64, 128, 256) for page in (1, 16)]
RECIPES = [
    *(
        prefill.recipe(each, prefill.loaders(each)[0], form, prefill.packs(each)[-1])
        for each in PREFILLS
        for form in prefill.forms(each)
    ),
    *(recipe for each in DECODES for recipe in decode.all_recipes(each, ARCH)),
    *attention_recipes("cuda", variant(64, 512, qv=True, page_size=64), ARCH),
    *(mla.recipes_of(each, merged.loaders(each)[0], rows)[0] for each in MLAS for rows in swapped.tile_rows(each)),
    narrow.recipe(variant(32, 512, dtype="float16", qv=True, softcap=True)),
    *(attention_recipes("cuda", each, ARCH)[0] for each in SPARSES),
    *(drafts.recipes_of(each, merged.loaders(each)[0])[0] for each in DRAFTS),
    *(wide.recipe(each, wide.loaders(each)[0]) for each in WIDES),
]


def with_constants(recipe, **changes):
    return dataclasses.replace(recipe, constants=tuple((dict(recipe.constants) | changes).items()))


def faults_of(build, folder, reallocates_registers=True):
    (folder / "kernel.cubin").write_bytes(build.artifact.binary)
    sass = subprocess.check_output([TOOLS / "nvdisasm", "-c", folder / "kernel.cubin"], text=True)
    products, waits = len(re.findall(r"\b[HQ]GMMA\b", sass)), sass.count("WARPGROUP.DEPBAR")
    faults = {
        "spills": re.search(r"\b(STL|LDL)\b", sass),
        "serialises wgmma": re.search(r"\bC75\d\d\b", build.log) or 2 * waits > products,
        "ignores setmaxnreg": reallocates_registers and build.artifact.threads > 256 and sass.count("USETMAXREG") < 2,
        # With a cache hint, ptxas 13.0 can emit this form and set neither register.
        "miscompiles cp.async": re.search(r"LDGSTS\S* \[R\d+\+UR0[^;]*desc\[UR1\]", sass),
    }
    return [name for name, found in faults.items() if found]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)
@pytest.mark.sampled(every=29)
def test_kernel_is_healthy(recipe, tmp_path):
    build = compile_recipe(recipe)
    is_narrow = recipe.template == "sm90/narrow.cu.jinja"  # whose roles all fit in an equal share of the registers
    assert faults_of(build, tmp_path, reallocates_registers=not is_narrow) == [], build.log
    assert len(build.artifact.binary) < 300_000

    sizes = [KIND_BYTES[parameter.kind] for parameter in recipe.parameters]
    [(_, struct_bytes)] = parameters_of(build.artifact.binary, tmp_path)
    assert struct_bytes == -(-(offsets(recipe.parameters)[-1] + sizes[-1]) // max(sizes)) * max(sizes)


@pytest.mark.exhaustive
@pytest.mark.parametrize("size_v", [8, 72, 136, 256])
@pytest.mark.parametrize("size", [8, 72, 136, 256])
def test_drafts_fit_their_shared_memory_at_every_width(size, size_v):
    """The kernel asserts that, as only the compiler knows how large its barriers are."""
    each = variant(size, size_v, page_size=16, group_size=8)
    assert compile_recipe(drafts.recipes_of(each, "paged_tma").attention).artifact.binary


@pytest.mark.exhaustive
def test_a_kernel_that_is_short_of_registers_is_caught(tmp_path):
    starved = with_constants(prefill.recipe(variant(128), "tma", False, 1), consumers=3, consumer_registers=160)
    starved = with_constants(
        starved, producer_registers=32, shared_bytes=2**20, **split_kv.constants(variant(128), 192)
    )
    assert {"spills", "serialises wgmma"} & set(faults_of(compile_recipe(starved), tmp_path))


@pytest.mark.exhaustive
def test_the_build_whose_waits_trap_compiles(tmp_path):
    build = compile_recipe(with_constants(prefill.recipe(variant(128), "tma", True, 1), trap_on_stall=True))
    (tmp_path / "kernel.cubin").write_bytes(build.artifact.binary)
    assert "BPT.TRAP" in subprocess.check_output([TOOLS / "nvdisasm", "-c", tmp_path / "kernel.cubin"], text=True)


@pytest.mark.parametrize("hooks", [None, BIAS])
@pytest.mark.parametrize(("dtype", "kv_dtype"), [("bfloat16", "bfloat16"), ("float16", FP8), (FP8, FP8)])
def test_every_head_size_has_a_tiling_that_fits(dtype, kv_dtype, hooks):
    sizes = [*range(16 if kv_dtype == FP8 else 8, 257, 16 if kv_dtype == FP8 else 8), 272, 384, 448, 512]
    for each in (
        Variant(dtype, kv_dtype, size, size_v, page_size=16, hooks=hooks) for size in sizes for size_v in sizes
    ):
        assert all(recipe.shared_bytes <= SHARED_BYTES_LIMIT for recipe in attention_recipes("cuda", each, ARCH)), each
