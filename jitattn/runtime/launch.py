"""A launch as plain data, which needs neither torch nor a GPU."""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jitattn.compiler.recipe import Recipe

_MAP_DESCRIPTION = struct.Struct("<5Q4Q5I3I")  # of csrc/launch.cc


class Launch(NamedTuple):
    recipe: Recipe
    grid: tuple[int, int, int]
    values: Mapping[str, object]  # of every parameter that is not a pointer
    scratch_bytes: int = 0  # that it uses of `partials`, which all the launches of a call share
    overlaps_predecessor: bool = False  # programmatic dependent launch: the kernel itself waits for the one before it


def tensor_map(
    sizes: Sequence[int],
    byte_strides: Sequence[int],
    box: Sequence[int],
    *,
    item_bytes: int,
    swizzle_bytes: int = 128,
) -> bytes:
    """The value of a tensor-map parameter. Axes run innermost first, and the innermost has no stride."""
    unused = (0,) * (5 - len(sizes))
    return _MAP_DESCRIPTION.pack(
        *sizes, *unused, *byte_strides, *unused, *box, *unused, len(sizes), item_bytes, swizzle_bytes
    )
