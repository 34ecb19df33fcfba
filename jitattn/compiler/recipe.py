"""One kernel to build, and what comes of building it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeAlias

# Part of every key. Raise it when the launcher would run an older binary wrongly, or a template would render otherwise.
LAUNCHER_ABI = 1

Language: TypeAlias = Literal["cuda", "triton"]
Constant: TypeAlias = bool | int | float | str

# "counters" is a pointer that the launcher fills in itself, to words that are zero between launches.
Kind: TypeAlias = Literal["pointer", "tensor_map", "counters", "i32", "i64", "f32"]

# Each kind is aligned to its own size.
KIND_BYTES: dict[Kind, int] = {"pointer": 8, "tensor_map": 128, "counters": 8, "i32": 4, "i64": 8, "f32": 4}


@dataclass(frozen=True, slots=True)
class Parameter:
    """A kernel argument."""

    name: str
    kind: Kind
    element: str = ""  # what a pointer points to, as the kernel's language spells it
    multiple_of_16: bool = False  # a promise to the compiler about an address or an integer

    @property
    def tensor(self) -> str:
        """The one from which a pointer or a tensor map is filled in. The suffixes let a kernel have both."""
        return self.name.removesuffix("_map").removesuffix("_address").removesuffix("_tail")


def offsets(parameters: Sequence[Parameter]) -> list[int]:
    """Where each parameter lies in the argument block, as in a C struct."""
    starts, end = [], 0
    for parameter in parameters:
        size = KIND_BYTES[parameter.kind]
        starts.append(-(-end // size) * size)
        end = starts[-1] + size
    return starts


@dataclass(frozen=True, slots=True)
class Recipe:
    """Holds no path, time or host name, so that equal recipes give equal binaries anywhere."""

    name: str  # the role and the variant, such as "prefill-bf16-d128-g4-causal"; it outlives a change of template
    language: Language
    arch: str
    template: str  # relative to templates/<language>/
    entry: str
    constants: tuple[tuple[str, Constant], ...]  # the template's variables, beside `parameters`
    parameters: tuple[Parameter, ...]  # CUDA takes them as one struct, Triton one by one
    threads: int
    shared_bytes: int = 0  # Triton works out its own
    flags: tuple[str, ...] = ()  # NVRTC's options, or Triton's as "name=value"
    generated: str = ""  # source for the template to take in; a stored recipe is only ever shown, never built

    def __hash__(self) -> int:
        return hash((self.name, self.arch))  # each new shape looks one up


@dataclass(frozen=True, slots=True)
class Artifact:
    """A binary and all that launching it takes. Nothing in it is tied to a version of torch or Python."""

    name: str
    key: str
    language: Language
    arch: str
    compiler: str  # its name and version, such as "nvrtc 13.0"
    cuda_major: int  # the oldest driver that loads the binary is of this CUDA release
    entry: str
    threads: int
    shared_bytes: int
    parameters: tuple[Parameter, ...]
    binary: bytes

    @classmethod
    def of(cls, recipe: Recipe, **built: Any) -> "Artifact":
        """Whatever the compiler does not say is as the recipe has it."""
        return cls(**{each.name: getattr(recipe, each.name) for each in fields(cls) if each.name not in built}, **built)


@dataclass(frozen=True, slots=True)
class Build:
    artifact: Artifact
    log: str  # with ptxas's account of registers and spills
