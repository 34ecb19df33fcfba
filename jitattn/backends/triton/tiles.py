"""The shape of the attention kernel's work, for each family of GPUs and each width of head."""

from typing import Literal, NamedTuple, TypeAlias

from jitattn.variant import Variant

Role: TypeAlias = Literal["prefill", "decode"]
Family: TypeAlias = Literal["ampere", "small", "hopper", "blackwell"]

FAMILIES: dict[str, Family] = {
    "sm_80": "ampere",
    "sm_86": "small",
    "sm_87": "ampere",
    "sm_89": "small",
    "sm_90a": "hopper",
    "sm_100a": "blackwell",
    "sm_103a": "blackwell",
    "sm_120a": "small",
    "sm_121a": "small",
}


class Tile(NamedTuple):
    rows: int  # of queries: tokens times the heads of a group
    keys: int
    warps: int
    stages: int  # of the pipeline that loads keys and values


_PREFILL: dict[Family, dict[int, Tile]] = {
    "ampere": {64: Tile(128, 64, 8, 3), 128: Tile(128, 64, 8, 3), 256: Tile(128, 16, 8, 3), 512: Tile(32, 32, 8, 2)},
    "small": {64: Tile(128, 64, 8, 3), 128: Tile(128, 32, 8, 3), 256: Tile(128, 16, 8, 2), 512: Tile(16, 16, 4, 2)},
    "hopper": {64: Tile(128, 64, 8, 3), 128: Tile(128, 64, 8, 3), 256: Tile(128, 32, 8, 3), 512: Tile(32, 32, 8, 2)},
    "blackwell": {64: Tile(128, 64, 4, 3), 128: Tile(128, 64, 8, 3), 256: Tile(64, 32, 8, 2), 512: Tile(32, 32, 8, 2)},
}
_DECODE: dict[Family, dict[int, Tile]] = {
    "ampere": {64: Tile(16, 64, 4, 3), 128: Tile(16, 64, 4, 3), 256: Tile(16, 32, 4, 3), 512: Tile(16, 32, 4, 2)},
    "small": {64: Tile(16, 64, 4, 3), 128: Tile(16, 32, 4, 3), 256: Tile(16, 32, 4, 2), 512: Tile(16, 16, 4, 2)},
    "hopper": {64: Tile(16, 64, 4, 3), 128: Tile(16, 64, 4, 3), 256: Tile(16, 32, 4, 3), 512: Tile(16, 32, 4, 3)},
    "blackwell": {64: Tile(16, 64, 4, 3), 128: Tile(16, 64, 4, 3), 256: Tile(16, 32, 4, 3), 512: Tile(16, 32, 4, 3)},
}


def padded(size: int) -> int:
    """Triton's blocks have powers of two for sides, and its matrix products want at least 16."""
    return max(16, 1 << (size - 1).bit_length())


def tile_for(role: Role, variant: Variant, arch: str) -> Tile:
    width = max(64, padded(variant.head_dim), padded(variant.head_dim_v))
    if variant.qv:
        width = min(2 * width, 512)  # both queries take shared memory
    return (_PREFILL if role == "prefill" else _DECODE)[FAMILIES[arch]][width]
