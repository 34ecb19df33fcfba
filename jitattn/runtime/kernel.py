"""A kernel loaded on a device, and launches of it that lack only their tensors."""

import operator
import struct
import sys
from collections.abc import Sequence

from jitattn import store
from jitattn.compiler.recipe import KIND_BYTES, Artifact, Kind, Parameter, Recipe, offsets
from jitattn.core.errors import LaunchError
from jitattn.runtime import launcher
from jitattn.runtime.launch import Launch

# These mirror the structs in csrc/launch.cc.
_HOLE = struct.Struct("<3i")
_HOLE_KINDS: dict[Kind, int] = {"pointer": 0, "tensor_map": 1, "counters": 2}
_LAUNCH, _LAUNCH_SIZES = struct.Struct("<Q4I"), struct.Struct("<2I")  # its start, and its end

_VALUE_FORMATS: dict[Kind, str] = {"tensor_map": "128s", "i32": "i", "i64": "q", "f32": "f"}


def _block_format(parameters: Sequence[Parameter]) -> str:
    """The argument block in the notation of `struct`, with padding where the launcher writes the pointers."""
    pieces, end = [], 0
    for parameter, start in zip(parameters, offsets(parameters), strict=True):
        pieces.append(f"{start - end}x{_VALUE_FORMATS.get(parameter.kind, '8x')}")
        end = start + KIND_BYTES[parameter.kind]
    return "".join(pieces)


def _holes(parameters: Sequence[Parameter], slots: tuple[str, ...], block_bytes: int) -> bytes:
    """Behind their number and the block's size. A tensor that has no slot has no hole, and so a null pointer."""
    places = {name: place for place, name in enumerate(slots)} | {"counters": 0}
    holes = [
        _HOLE.pack(_HOLE_KINDS[parameter.kind], start, places[name])
        for parameter, start in zip(parameters, offsets(parameters), strict=True)
        if parameter.kind in _HOLE_KINDS and (name := parameter.tensor) in places
    ]
    return _LAUNCH_SIZES.pack(len(holes), block_bytes) + b"".join(holes)


class Kernel:
    def __init__(self, artifact: Artifact, device: int) -> None:
        parameters = artifact.parameters
        # Triton appends two scratch pointers to every kernel. Ours use neither, so both are null.
        scratch = (Parameter("global_scratch", "pointer"), Parameter("profile_scratch", "pointer"))
        self.name = artifact.name
        self._parameters = parameters
        self._block = struct.Struct("<" + _block_format(parameters + scratch * (artifact.language == "triton")))
        self._holes: dict[tuple[str, ...], bytes] = {}  # by the slots
        # Names that come from a file are copies, which a dict would have to compare letter by letter.
        self._values = operator.itemgetter(*(sys.intern(p.name) for p in parameters if p.kind in _VALUE_FORMATS))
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

    def pack(self, launch: Launch, slots: tuple[str, ...]) -> bytes:
        """The launcher takes several of these, joined, and then the tensors that `slots` names."""
        values, block, (x, y, z) = launch.values, self._block, launch.grid
        if (holes := self._holes.get(slots)) is None:
            holes = self._holes[slots] = _holes(self._parameters, slots, block.size)
        for name in self._promised:
            if values[name] % 16:  # type: ignore[operator]
                raise LaunchError(f"{self.name} was compiled for a multiple of 16 as {name}, but got {values[name]}.")
        head = _LAUNCH.pack(self._handle, x, y, z, launch.overlaps_predecessor)
        return head + holes + block.pack(*self._values(values))


def load(recipe: Recipe, device: int) -> Kernel:
    artifact = store.obtain(recipe)
    if (loaded := _loaded.get(identity := (id(artifact), device))) is None:
        loaded = _loaded[identity] = artifact, Kernel(artifact, device)
    return loaded[1]


# The store hands out one object for each build. Holding on to it keeps its id from being reused.
_loaded: dict[tuple[int, int], tuple[Artifact, Kernel]] = {}
