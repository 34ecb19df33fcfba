"""The file that holds one build, the same in a cache, in a bundle and on the hub.

Its first line gives the format, its second is JSON, and the rest is the binary. It is named for its own SHA-256.
"""

import dataclasses
import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any, TypeVar

from jitattn.compiler.recipe import Artifact, Parameter, Recipe

FORMAT = 1
MAX_BYTES = 16 * 2**20
_MAX_HEADER_BYTES = 4 * 2**20  # parsed, JSON can take 25 times its size
DIGEST = "[0-9a-f]{64}"

# What a compiler adds to a recipe. Nothing here may name jitattn's version, or equal builds would have unequal files.
_BUILT = {"key": str, "compiler": str, "cuda_major": int, "threads": int, "shared_bytes": int}

T = TypeVar("T")


class DamagedError(Exception):
    """The bytes are not what their name says."""


class NewerFormatError(DamagedError):
    """A sound file of a later release, which may be sharing this cache."""


@dataclass(frozen=True, slots=True)
class KernelFile:
    recipe: Recipe
    artifact: Artifact
    sha256: str
    data: bytes = dataclasses.field(repr=False)


def folder_of(key: str) -> str:
    return f"kernels/{key[:2]}/{key}"


def path_of(key: str, sha256: str) -> str:
    return f"{folder_of(key)}/{sha256}.kernel"


def pack(recipe: Recipe, artifact: Artifact) -> KernelFile:
    header = {name: getattr(artifact, name) for name in _BUILT} | {"recipe": dataclasses.asdict(recipe)}
    data = f"jitattn kernel {FORMAT}\n{json.dumps(header, sort_keys=True)}\n".encode() + artifact.binary
    return KernelFile(recipe, artifact, hashlib.sha256(data).hexdigest(), data)


def _known(kind: type[T], values: dict[str, Any]) -> T:
    """A later release may add fields without raising the format. Their keys differ, so we only ever list such files."""
    return kind(**{name: value for name, value in values.items() if name in kind.__annotations__})


def _decode(header: dict[str, Any], binary: bytes) -> tuple[Recipe, Artifact]:
    described = header["recipe"]
    tuples = {
        "constants": tuple((name, value) for name, value in described["constants"]),
        "parameters": tuple(_known(Parameter, parameter) for parameter in described["parameters"]),
        "flags": tuple(described["flags"]),
    }
    recipe = _known(Recipe, described | tuples)
    if not all(type(header[name]) is kind for name, kind in _BUILT.items()):
        raise TypeError
    return recipe, Artifact.of(recipe, binary=binary, **{name: header[name] for name in _BUILT})


def unpack(data: bytes, key: str, sha256: str) -> KernelFile:
    if hashlib.sha256(data).hexdigest() != sha256:
        raise DamagedError("its checksum is wrong")
    if not (start := re.match(rb"jitattn kernel (\d{1,9})\n", data)):
        raise DamagedError("it is not a kernel file")
    if int(start[1]) > FORMAT:
        raise NewerFormatError(f"it has format {int(start[1])}, which needs a later release of jitattn")
    header, _, binary = data[start.end() :].partition(b"\n")
    try:
        recipe, artifact = _decode(json.loads(header[:_MAX_HEADER_BYTES]), binary)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise DamagedError("its header is malformed") from None
    if artifact.key != key:
        raise DamagedError("it was built for another key")
    return KernelFile(recipe, artifact, sha256, data)
