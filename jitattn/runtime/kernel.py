"""A kernel loaded on a device, and launches of it that lack only their tensors."""

import functools
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from jitattn import store
from jitattn.compiler.recipe import KIND_BYTES, Artifact, Kind, Parameter, Recipe, offsets
from jitattn.errors import LaunchError
from jitattn.runtime import launcher

# Takes a tensor or None for each of the kernel's operands, in their order.
Launch: TypeAlias = Callable[..., None]

# These mirror the structs in csrc/launch.cc.
_HOLE = struct.Struct("<3i")
_HOLE_KINDS: dict[Kind, int] = {"pointer": 0, "tensor_map": 1, "counters": 2}
_LAUNCH = "<Q6I"
_MAP_DESCRIPTION = struct.Struct("<5Q4Q5I3I")

_VALUE_FORMATS: dict[Kind, str] = {"tensor_map": "128s", "i32": "i", "i64": "q", "f32": "f"}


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


def _block_format(parameters: Sequence[Parameter]) -> str:
    """The argument block in the notation of `struct`, with padding where the launcher writes the pointers."""
    pieces, end = [], 0
    for parameter, start in zip(parameters, offsets(parameters), strict=True):
        pieces.append(f"{start - end}x{_VALUE_FORMATS.get(parameter.kind, '8x')}")
        end = start + KIND_BYTES[parameter.kind]
    return "".join(pieces)


def _holes(parameters: Sequence[Parameter], operands: Sequence[str]) -> bytes:
    def operand(parameter: Parameter) -> int:
        return 0 if parameter.kind == "counters" else operands.index(parameter.name.removesuffix("_map"))

    return b"".join(
        _HOLE.pack(_HOLE_KINDS[parameter.kind], start, operand(parameter))
        for parameter, start in zip(parameters, offsets(parameters), strict=True)
        if parameter.kind in _HOLE_KINDS
    )


class Kernel:
    def __init__(self, artifact: Artifact, device: int, operands: Sequence[str]) -> None:
        parameters = artifact.parameters
        # Triton appends two scratch pointers to every kernel. Ours use neither, so both are null.
        scratch = (Parameter("global_scratch", "pointer"), Parameter("profile_scratch", "pointer"))
        block = _block_format(parameters + (scratch if artifact.language == "triton" else ()))
        self.name = artifact.name
        self._holes = _holes(parameters, operands)
        self._sizes = len(self._holes) // _HOLE.size, struct.calcsize(f"<{block}")
        self._pack = struct.Struct(f"{_LAUNCH}{len(self._holes)}s{block}").pack
        self._values = operator.itemgetter(*(p.name for p in parameters if p.kind in _VALUE_FORMATS))
        self._promised = [p.name for p in parameters if p.multiple_of_16 and p.kind in _VALUE_FORMATS]
        try:
            self._handle = launcher.load(
                artifact.binary,
                artifact.entry,
                device,
                artifact.threads,
                artifact.shared_bytes,
                artifact.language == "cuda",
            )
        except LaunchError as error:
            built = f"{artifact.name}, built for {artifact.arch} by {artifact.compiler},"
            raise LaunchError(f"{built} does not load on cuda:{device}. {error}") from None

    def pack(self, grid: tuple[int, int, int], values: Mapping[str, object], *, overlap_predecessor: bool) -> bytes:
        """Fix the grid and every parameter that is not a pointer. The launcher takes several of these, joined."""
        for name in self._promised:
            if values[name] % 16:  # type: ignore[operator]
                raise LaunchError(f"{self.name} was compiled for a multiple of 16 as {name}, but got {values[name]}.")
        return self._pack(self._handle, *grid, overlap_predecessor, *self._sizes, self._holes, *self._values(values))

    def bind(self, grid: tuple[int, int, int], values: Mapping[str, object]) -> Launch:
        return functools.partial(launcher.launch, self.pack(grid, values, overlap_predecessor=False))


def load(recipe: Recipe, device: int, operands: tuple[str, ...]) -> Kernel:
    """The recipe's kernel on a device. Its launches take the tensors that `operands` names."""
    artifact = store.obtain(recipe)
    identity = (id(artifact), device, operands)
    if identity not in _loaded:
        _loaded[identity] = artifact, Kernel(artifact, device, operands)
    return _loaded[identity][1]


# The store hands out one object for each build. Holding on to it keeps its id from being reused.
_loaded: dict[tuple[int, int, tuple[str, ...]], tuple[Artifact, Kernel]] = {}
