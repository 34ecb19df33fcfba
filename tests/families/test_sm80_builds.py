"""The kernels on mma.sync compile for each real target, fit it, and keep their tiles in registers."""

import itertools

import pytest

from jitattn.compiler import compile_recipe
from jitattn.core import targets
from jitattn.core.variant import Variant
from jitattn.families.registry import Backend, recipes_for
from jitattn.families.sm80 import prefill
from tests.families.test_sm90_builds import faults_of, variant
from tests.families.test_triton_builds import BIAS, DOCUMENTS, FP8

# Each tiling and type at least once, and the most register-hungry mix for each tiling.
VARIANTS = [
    *(variant(size, group_size=4, page_size=16) for size in (32, 64, 72, 96, 128, 160, 192, 256)),
    *(variant(size, dtype="float16", softcap=True, group_size=7) for size in (64, 96, 128, 256)),
    *(variant(size, kv_dtype=FP8, softcap=True) for size in (64, 128, 256)),
    variant(128, dtype=FP8),
    variant(192, 128),
    variant(128, hooks=BIAS),
    variant(256, hooks=BIAS, softmax=False),
    variant(64, hooks=DOCUMENTS, blocks="per_head"),
]
RECIPES = dict.fromkeys(
    recipe
    for arch, each in itertools.product(targets.MMA_SYNC, VARIANTS)
    for recipe in recipes_for(each, arch, (Backend.CUDA,))
)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: f"{recipe.arch}-{recipe.name}")
@pytest.mark.sampled(every=199)
def test_kernel_is_healthy(recipe, tmp_path):
    build = compile_recipe(recipe)
    assert faults_of(build, tmp_path) == [], build.log
    assert recipe.shared_bytes <= targets.SHARED_BYTES[recipe.arch]


@pytest.mark.parametrize("arch", ["sm_80", "sm_86"])
@pytest.mark.parametrize("hooks", [None, BIAS])
def test_every_head_size_has_tilings_that_fit(arch, hooks):
    for sizes in itertools.product(range(8, 257, 8), repeat=2):
        each = Variant("bfloat16", "bfloat16", *sizes, hooks=hooks)
        tilings = prefill.tilings_for(each, arch)
        assert all(tiling.fits(each, arch) for tiling in tilings), each
        assert len({tiling.block_keys for tiling in tilings}) == 1  # or a row's bits would depend on its batch


@pytest.mark.parametrize("arch", [targets.HOPPER, *targets.MMA_SYNC])
def test_a_plain_layer_needs_no_triton(arch):
    for each in (variant(128, group_size=4, mask="causal", page_size=page) for page in (0, 1, 16)):
        assert {recipe.language for recipe in recipes_for(each, arch)} == {"cuda"}


def test_datacentre_blackwell_stays_on_triton():
    assert {recipe.language for recipe in recipes_for(variant(128), "sm_100a")} == {"triton"}
