"""The shape of the attention kernel's work, for each generation of GPUs and each width of head."""

from typing import Literal, NamedTuple, TypeAlias

from jitattn.core.dtypes import FP8
from jitattn.core.variant import Variant

Role: TypeAlias = Literal["prefill", "decode"]
Generation: TypeAlias = Literal["ampere", "ada", "hopper", "blackwell"]

# "ada" is every GPU with 99 KB of shared memory.
GENERATIONS: dict[str, Generation] = {
    "sm_80": "ampere",
    "sm_86": "ada",
    "sm_87": "ampere",
    "sm_89": "ada",
    "sm_90a": "hopper",
    "sm_100a": "blackwell",
    "sm_103a": "blackwell",
    "sm_120a": "ada",
    "sm_121a": "ada",
}


class Tile(NamedTuple):
    rows: int  # of queries: tokens times the heads of a group
    keys: int
    warps: int
    stages: int  # of the pipeline that loads keys and values


# Each tile serves every width up to its key. A width is the padded sizes of a key and a value together.
# Hopper's are the fastest of 4 to 15 candidates on the benchmark's cases, on an H100, or within 10% of it.
# Its widest prefill tile spills a few registers, and is still 2.6 times as fast as any that does not.
# The others are untimed: large tiles that fit their shared memory and do not spill with 16-bit keys.
_PREFILL: dict[Generation, dict[int, Tile]] = {
    "ampere": {256: Tile(128, 64, 8, 3), 384: Tile(128, 32, 8, 3), 512: Tile(128, 16, 8, 3), 1024: Tile(32, 32, 8, 2)},
    "ada": {128: Tile(128, 64, 8, 3), 256: Tile(128, 32, 8, 3), 512: Tile(128, 16, 8, 2), 1024: Tile(16, 16, 4, 2)},
    "hopper": {128: Tile(64, 64, 4, 3), 384: Tile(128, 64, 8, 3), 512: Tile(128, 32, 8, 3), 1024: Tile(64, 32, 8, 3)},
    "blackwell": {256: Tile(128, 64, 8, 3), 512: Tile(64, 32, 8, 2), 1024: Tile(32, 32, 8, 2)},
}
_DECODE: dict[Generation, dict[int, Tile]] = {
    "ampere": {256: Tile(16, 64, 4, 3), 512: Tile(16, 32, 4, 3), 1024: Tile(16, 32, 4, 2)},
    "ada": {128: Tile(16, 64, 4, 3), 256: Tile(16, 32, 4, 3), 512: Tile(16, 32, 4, 2), 1024: Tile(16, 16, 4, 2)},
    "hopper": {128: Tile(16, 128, 4, 3), 256: Tile(16, 64, 4, 3), 1024: Tile(16, 32, 4, 3)},
    "blackwell": {128: Tile(16, 128, 4, 3), 256: Tile(16, 64, 4, 3), 1024: Tile(16, 32, 4, 3)},
}
# For heads beyond 256 but for MLA's, whose keys are narrow.
_WIDE: dict[Role, dict[Generation, Tile]] = {
    "prefill": {
        "ampere": Tile(32, 32, 8, 2),
        "ada": Tile(16, 16, 4, 2),
        "hopper": Tile(64, 32, 8, 2),
        "blackwell": Tile(32, 32, 8, 2),
    },
    "decode": {
        "ampere": Tile(16, 32, 8, 2),
        "ada": Tile(16, 16, 4, 2),
        "hopper": Tile(16, 32, 8, 3),
        "blackwell": Tile(16, 32, 8, 3),
    },
}


class BackwardTiles(NamedTuple):
    """In `kv` and `v`, the rows are keys, and the loop's blocks are of queries. Both have the same number of rows."""

    q: Tile
    kv: Tile
    v: Tile | None = None  # if dV has a kernel of its own


# By width, as above. Hopper's are the fastest of 2 to 9 candidates on an H200, or within 3% of it, and some spill a few
# registers. Ampere's and Ada's were timed on an H200 too, with their own instructions.
# Blackwell's are large tiles that fit.
_BACKWARD: dict[Generation, dict[int, BackwardTiles]] = {
    "ampere": {
        128: BackwardTiles(Tile(128, 32, 4, 3), Tile(64, 64, 4, 3)),
        256: BackwardTiles(Tile(128, 64, 8, 3), Tile(64, 64, 4, 2)),
        512: BackwardTiles(Tile(64, 64, 8, 2), Tile(64, 64, 8, 2)),
    },
    "ada": {
        128: BackwardTiles(Tile(128, 32, 4, 3), Tile(128, 64, 8, 3)),
        256: BackwardTiles(Tile(128, 64, 8, 2), Tile(128, 32, 8, 3)),
        512: BackwardTiles(Tile(32, 32, 4, 2), Tile(32, 32, 4, 2)),
    },
    "hopper": {
        128: BackwardTiles(Tile(64, 64, 4, 3), Tile(64, 64, 4, 3)),
        256: BackwardTiles(Tile(128, 64, 8, 3), Tile(128, 64, 8, 3)),
        512: BackwardTiles(Tile(128, 32, 8, 3), Tile(128, 32, 8, 3), Tile(128, 64, 8, 2)),
    },
    "blackwell": {
        256: BackwardTiles(Tile(128, 64, 8, 3), Tile(128, 64, 8, 3)),
        512: BackwardTiles(Tile(64, 32, 8, 2), Tile(128, 32, 8, 2), Tile(128, 32, 8, 2)),
    },
}


def padded(size: int) -> int:
    """Triton's blocks have powers of two for sides, and its matrix products want at least 16."""
    return max(16, 1 << (size - 1).bit_length())


def tile_for(role: Role, variant: Variant, arch: str) -> Tile:
    width = padded(variant.head_dim) + padded(variant.head_dim_v)
    if width > 576 or variant.head_dim > 256:
        return _WIDE["decode" if variant.qv else role][GENERATIONS[arch]]
    if variant.qv:
        width = min(2 * width, 1024)  # both queries take shared memory
    tiles = (_PREFILL if role == "prefill" else _DECODE)[GENERATIONS[arch]]
    return next(tile for widest, tile in tiles.items() if width <= widest)


def has_mma_sync(arch: str) -> bool:
    """Whether both operands of a matrix product pass through registers."""
    return GENERATIONS[arch] in ("ampere", "ada")


def backward_tiles_for(variant: Variant, arch: str) -> BackwardTiles:
    width = padded(variant.head_dim) + padded(variant.head_dim_v)
    tiles = next(tiles for widest, tiles in _BACKWARD[GENERATIONS[arch]].items() if width <= widest)
    if has_mma_sync(arch) and width <= 256 and (variant.hooks or variant.dropout_p):  # which take registers too
        return BackwardTiles(*(tile._replace(keys=tile.keys // 2) for tile in (tiles.q, tiles.kv)))
    return tiles


def sparse_tile_for(variant: Variant, arch: str) -> Tile:
    is_ada = GENERATIONS[arch] == "ada"
    if variant.kv_dtype == FP8:  # unpacking leaves no registers for more rows. On sm_80 it spills two.
        return Tile(16, 16 if is_ada else 32, 8, 2)
    return Tile(16, 32, 4, 2) if is_ada else Tile(32, 32, 8, 2)
