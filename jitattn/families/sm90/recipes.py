"""What Hopper's families have in common."""

from collections.abc import Mapping
from typing import Literal, TypeAlias

from jitattn.compiler.recipe import Constant, Parameter, Recipe
from jitattn.core.dtypes import DTYPES, FP8, ITEM_BYTES, DType
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant
from jitattn.families import hook_parameters
from jitattn.families.family import FLASH_ATTENTION, HOOKS, Serves, up_to
from jitattn.families.sm90.parameters import COMMON, DESCALES, by_address

Loader: TypeAlias = Literal["tma", "paged_tma", "gather"]

ARCH = "sm_90a"
SHARED_BYTES_LIMIT = 227 * 1024
SWIZZLE_BYTES = 128
TYPES = {name: f"Type::{each.short_name}" for name, each in DTYPES.items()}
MAX_REQUESTS = 65535  # the limit of a grid's third axis
MAX_PREFILL_HEAD_DIM = 256

SERVES = Serves(options=FLASH_ATTENTION | HOOKS | {"alibi_slopes"}, head_dims=[(up_to(MAX_PREFILL_HEAD_DIM),) * 2])


def softmax_limit(variant: Variant, _: str) -> str | None:
    if not variant.softmax and variant.kv_dtype == FP8:
        return "over an fp8 cache its probabilities are float16, whose range is too small without a softmax"
    return None


def batch_limit(problem: Problem) -> str | None:
    if problem.batch > MAX_REQUESTS and (problem.variant.qv or problem.variant.page_size):
        return f"over pages or with qv, it takes at most {MAX_REQUESTS} requests"
    return None


def may_start_early(problem: Problem) -> bool:
    """Hooks read through the read-only path, and ptxas may move such a load above the wait for the predecessor."""
    return not (problem.variant.hooks and problem.variant.hooks.tensors)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def row_bytes(columns: int, dtype: DType) -> int:
    """What a row takes in shared memory, in whole subtiles."""
    return round_up(columns * ITEM_BYTES[dtype], SWIZZLE_BYTES)


def loading(loader: Loader, page_size: int, box_keys: int) -> tuple[str, dict[str, Constant], tuple[Parameter, ...]]:
    """The end of a recipe's name, its constants and its parameters, for a way of loading keys and values."""
    gather = "-page1" if page_size == 1 else "-gather"
    suffix = {"tma": "", "paged_tma": f"-box{box_keys}", "gather": gather}[loader]
    maps = (Parameter("k", "tensor_map"), Parameter("v", "tensor_map"))
    constants: dict[str, Constant] = {
        "loader": f"Loader::{loader}",
        "box_keys": 8 if loader == "gather" else box_keys,
        "one_slot_pages": page_size == 1,
    }
    return suffix, constants, by_address("k", "v") if loader == "gather" else maps


def recipe(
    role: str,
    name: str,
    variant: Variant,
    constants: Mapping[str, Constant],
    parameters: tuple[Parameter, ...],
    *,
    threads: int,
    shared_bytes: int,
    template: str = "",
) -> Recipe:
    """The kernel `role`, by default in a template of that name. `constants` and `parameters` add to the common ones."""
    common: dict[str, Constant] = {
        "q_type": TYPES[variant.dtype],
        "kv_type": TYPES[variant.kv_dtype],
        "o_type": TYPES[variant.out_dtype],
        "head_dim": variant.head_dim,
        "head_dim_v": variant.head_dim_v,
        "mask": f"Mask::{variant.mask}",
        "shared_bytes": shared_bytes,
        "cluster_ctas": 1,
        "trap_on_stall": False,
        **variant.switches,
    }
    parameters = (*parameters, *COMMON, *(DESCALES if variant.kv_dtype == FP8 else ()))
    parameters += hook_parameters.of_masks(variant, "const int", "const unsigned char")
    generated = ""
    if variant.hooks:
        from jitattn.hooks.codegen import cuda

        parameters, generated = parameters + cuda.parameters(variant.hooks), cuda.source(variant.hooks)
    return Recipe(
        name=f"{role}-{name}",
        language="cuda",
        arch=ARCH,
        template=f"sm90/{template or role}.cu.jinja",
        entry=role,
        constants=tuple((common | dict(constants)).items()),
        parameters=parameters,
        threads=threads,
        shared_bytes=shared_bytes,
        flags=("-std=c++17", "--use_fast_math"),
        generated=generated,
    )
