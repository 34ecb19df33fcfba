"""What the recipes of all the hand-written attention kernels have in common."""

from collections.abc import Mapping

from jitattn.compiler.recipe import Constant, Parameter, Recipe
from jitattn.core.dtypes import DTYPES, FP8, ITEM_BYTES, DType
from jitattn.core.problem import Problem
from jitattn.core.targets import HOPPER, capability_of
from jitattn.core.variant import Variant
from jitattn.families import hook_parameters
from jitattn.families.cuda.parameters import COMMON, DESCALES
from jitattn.families.family import FLASH_ATTENTION, HOOKS, Serves, up_to

SWIZZLE_BYTES = 128
TYPES = {name: f"Type::{each.short_name}" for name, each in DTYPES.items()}
MAX_REQUESTS = 65535  # the limit of a grid's third axis
MAX_PREFILL_HEAD_DIM = 256

SERVES = Serves(options=FLASH_ATTENTION | HOOKS | {"alibi_slopes"}, head_dims=[(up_to(MAX_PREFILL_HEAD_DIM),) * 2])


def softmax_limit(variant: Variant, _: str) -> str | None:
    if not variant.softmax and variant.kv_dtype == FP8:
        return "over an fp8 cache its probabilities are float16, whose range is too small without a softmax"
    return None


def may_start_early(problem: Problem) -> bool:
    """Hooks read through the read-only path, and ptxas may move such a load above the wait for the predecessor."""
    return problem.device.arch == HOPPER and not (problem.variant.hooks and problem.variant.hooks.tensors)


def p_dtype(variant: Variant) -> DType:
    """The type of P V. fp8 values become float16, which takes a quarter of bfloat16's instructions."""
    return "float16" if variant.kv_dtype == FP8 else variant.dtype


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def row_bytes(columns: int, dtype: DType) -> int:
    """What a row takes in shared memory, in whole subtiles."""
    return round_up(columns * ITEM_BYTES[dtype], SWIZZLE_BYTES)


def recipe(
    role: str,
    name: str,
    variant: Variant,
    constants: Mapping[str, Constant],
    parameters: tuple[Parameter, ...],
    *,
    arch: str,
    threads: int,
    shared_bytes: int,
    template: str,
) -> Recipe:
    """The attention kernel `role`. `constants` and `parameters` add to the common ones."""
    common: dict[str, Constant] = {
        "q_type": TYPES[variant.dtype],
        "kv_type": TYPES[variant.kv_dtype],
        "o_type": TYPES[variant.out_dtype],
        "head_dim": variant.head_dim,
        "head_dim_v": variant.head_dim_v,
        "mask": f"Mask::{variant.mask}",
        "shared_bytes": shared_bytes,
        "cluster_ctas": 1,
        **variant.switches,
    }
    parameters = (*parameters, *COMMON, *(DESCALES if variant.kv_dtype == FP8 else ()))
    parameters += hook_parameters.of_masks(variant, "const int", "const unsigned char")
    generated = ""
    if variant.hooks:
        from jitattn.hooks.codegen import cuda

        parameters, generated = parameters + cuda.parameters(variant.hooks), cuda.source(variant.hooks)
    own = common | dict(constants)
    return plain_recipe(role, name, arch, template, own, parameters, threads, shared_bytes, generated)


def plain_recipe(
    role: str,
    name: str,
    arch: str,
    template: str,
    constants: Mapping[str, Constant],
    parameters: tuple[Parameter, ...],
    threads: int,
    shared_bytes: int = 0,
    generated: str = "",
) -> Recipe:
    return Recipe(
        name=f"{role}-{name}",
        language="cuda",
        arch=arch,
        template=f"{template}.cu.jinja",
        entry=role,
        constants=(("capability", capability_of(arch)), ("trap_on_stall", False), *constants.items()),
        parameters=parameters,
        threads=threads,
        shared_bytes=shared_bytes,
        flags=("-std=c++17", "--use_fast_math"),
        generated=generated,
    )
