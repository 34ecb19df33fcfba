"""What Hopper's families have in common."""

import math
from collections.abc import Mapping
from typing import Literal, TypeAlias

from jitattn.compiler.recipe import Constant, Parameter, Recipe
from jitattn.core import targets
from jitattn.core.variant import Variant
from jitattn.families.cuda import recipes
from jitattn.families.cuda.parameters import by_address

Loader: TypeAlias = Literal["tma", "paged_tma", "gather"]

ARCH = targets.HOPPER
SHARED_BYTES_LIMIT = targets.SHARED_BYTES[ARCH]
GROUP_ROWS = 64  # of one warpgroup


def packed_heads(variant: Variant) -> int:
    """The query heads that share a tile: as many as divide both the group and a warpgroup's rows."""
    return 1 if variant.blocks == "per_head" else math.gcd(variant.group_size, GROUP_ROWS)


def loading(
    loader: Loader, page_size: int, box_keys: int, *, tail_boxes: bool = False
) -> tuple[str, dict[str, Constant], tuple[Parameter, ...]]:
    """The end of a recipe's name, its constants and its parameters, for a way of loading keys and values."""
    gather = "-page1" if page_size == 1 else "-gather"
    suffix = {"tma": "", "paged_tma": f"-box{box_keys}", "gather": gather}[loader]
    maps = tuple(Parameter(name, "tensor_map") for name in ("k", "v", *("k_tail", "v_tail") * tail_boxes))
    constants: dict[str, Constant] = {
        "loader": f"Loader::{loader}",
        "box_keys": 8 if loader == "gather" else box_keys,
        "one_slot_pages": page_size == 1,
        "tail_boxes": tail_boxes and loader != "gather",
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
    """The kernel `role`, by default in a template of that name."""
    template = f"sm90/{template or role}"
    return recipes.recipe(
        role,
        name,
        variant,
        constants,
        parameters,
        arch=ARCH,
        threads=threads,
        shared_bytes=shared_bytes,
        template=template,
    )
