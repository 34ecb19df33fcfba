"""What the recipes of all CUDA kernels have in common."""

from collections.abc import Mapping
from typing import Literal, TypeAlias

from jitattn.backends import extras
from jitattn.backends.cuda.parameters import COMMON, DESCALES, by_address
from jitattn.compiler.recipe import Constant, Parameter, Recipe
from jitattn.variant import ITEM_BYTES, DType, Variant

Loader: TypeAlias = Literal["contiguous", "page_boxes", "gather"]

ARCH = "sm_90a"
SHARED_BYTES_LIMIT = 227 * 1024
PANEL_ROW_BYTES = 128
TYPES: dict[DType, str] = {"bfloat16": "Type::bf16", "float16": "Type::f16", "float8_e4m3fn": "Type::e4m3"}


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def row_bytes(columns: int, dtype: DType) -> int:
    """What a row takes in shared memory, in whole panels."""
    return round_up(columns * ITEM_BYTES[dtype], PANEL_ROW_BYTES)


def loading(loader: Loader, page_size: int, box_keys: int) -> tuple[str, dict[str, Constant], tuple[Parameter, ...]]:
    """The end of a recipe's name, its constants and its parameters, for a way of loading keys and values."""
    gather = "-page1" if page_size == 1 else "-gather"
    suffix = {"contiguous": "", "page_boxes": f"-box{box_keys}", "gather": gather}[loader]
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
) -> Recipe:
    """The kernel `role` in `role.cu.jinja`. `constants` and `parameters` add to those that every kernel has."""
    common: dict[str, Constant] = {
        "element": TYPES[variant.dtype],
        "cache": TYPES[variant.kv_dtype],
        "output": TYPES[variant.out_dtype],
        "head_dim": variant.head_dim,
        "head_dim_v": variant.head_dim_v,
        "mask": f"Mask::{variant.mask}",
        "softcap": variant.softcap,
        "shared_bytes": shared_bytes,
        "trap_on_stall": False,
        **extras.constants(variant),
    }
    parameters = (*parameters, *COMMON, *(DESCALES if variant.kv_dtype == "float8_e4m3fn" else ()))
    parameters += extras.mask_parameters(variant, "const int", "const unsigned char")
    generated = ""
    if variant.hooks:
        from jitattn.backends.cuda import hooks

        parameters, generated = parameters + hooks.parameters(variant.hooks), hooks.source(variant.hooks)
    return Recipe(
        name=f"{role}-{name}",
        language="cuda",
        arch=ARCH,
        template=f"{role}.cu.jinja",
        entry=role,
        constants=tuple((common | dict(constants)).items()),
        parameters=parameters,
        threads=threads,
        shared_bytes=shared_bytes,
        flags=("-std=c++17", "--use_fast_math"),
        generated=generated,
    )
