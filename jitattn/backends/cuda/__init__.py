"""Hand-written kernels for Hopper, compiled by NVRTC."""

import itertools

from jitattn.backends.cuda import decode, latent, prefill, shares
from jitattn.backends.cuda.templates import ARCH
from jitattn.backends.protocol import Runner
from jitattn.compiler.recipe import Recipe
from jitattn.problem import Problem
from jitattn.variant import Variant


def variant_refusal(variant: Variant, arch: str) -> str | None:
    if arch != ARCH:
        return f"its kernels need a Hopper GPU ({ARCH}), not {arch or 'this device'}"
    if variant.dtype == "float32":
        return "it has no float32 kernel"
    if variant.rope:
        return "it does not rotate keys as it reads them"
    if not variant.softmax and variant.kv_dtype == "float8_e4m3fn":
        return "over an fp8 cache its weights are float16, whose range is too small without a softmax"
    if variant.qv:
        if variant.extensions:
            return "its kernel for qv takes no hook or block mask, and always has a softmax"
        if variant.kv_dtype == "float8_e4m3fn" or variant.head_dim > 64 or variant.head_dim_v not in (256, 512):
            return "its kernel for qv takes a 16-bit cache, a head size up to 64, and values of size 256 or 512"
    elif max(variant.head_dim, variant.head_dim_v) > 256:
        return "without qv, its head sizes end at 256"
    return None


def recipes(variant: Variant, arch: str) -> tuple[Recipe, ...]:
    if variant.qv:
        return (*(latent.recipe(variant, loader) for loader in latent.loaders(variant)), latent.merge_recipe(variant))
    forms = itertools.product(prefill.loaders(variant), prefill.forms(variant))
    prefills = tuple(prefill.recipe(variant, loader, cuts) for loader, cuts in forms)
    if variant.blocks != "none":
        return prefills
    return (*prefills, decode.recipe(variant, balances=True), decode.recipe(variant, balances=False))


def refusal(problem: Problem) -> str | None:
    if problem.batch > shares.MOST_REQUESTS and (problem.variant.qv or problem.variant.page_size):
        return f"over pages or with qv, it takes at most {shares.MOST_REQUESTS} requests"
    if problem.variant.qv and (problem.scale < 0 or problem.layouts.alibi_slopes):
        return "its kernel for qv takes neither alibi_slopes nor a negative softmax_scale"
    if problem.variant.blocks != "none" and decode.is_better_than_prefill(problem):
        return "its decode kernel cannot skip the blocks of a block mask"
    return variant_refusal(problem.variant, problem.device.arch)


def prepare(problem: Problem) -> Runner:
    from jitattn.backends.cuda import launches

    return launches.prepare(problem)
