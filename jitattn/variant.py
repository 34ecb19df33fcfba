"""What changes a kernel's generated code, and nothing else."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

if TYPE_CHECKING:
    from jitattn.hooks.graph import Hooks

DType: TypeAlias = Literal["bfloat16", "float16", "float8_e4m3fn", "float32"]

# "local" takes its limits at run time: a window on either side, a chunk, or both.
Mask: TypeAlias = Literal["full", "causal", "local"]

# Whether a block mask says which keys need not be read, and whether heads differ in that.
Blocks: TypeAlias = Literal["none", "shared", "per_head"]

ITEM_BYTES: dict[DType, int] = {"bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, "float32": 4}
_SHORT_NAMES: dict[DType, str] = {"bfloat16": "bf16", "float16": "f16", "float8_e4m3fn": "e4m3", "float32": "f32"}


def mask_for(window_left: int, window_right: int, chunk: int) -> Mask:
    """The mode that serves these limits. A negative side has no limit, and causal is a right limit of 0."""
    if window_left >= 0 or window_right > 0 or chunk:
        return "local"
    return "causal" if window_right == 0 else "full"


@dataclass(frozen=True, slots=True)
class Variant:
    """Lengths, pointers, scales and the sizes of windows and caps are launch arguments, so they are not here."""

    dtype: DType  # of the queries
    kv_dtype: DType
    head_dim: int
    head_dim_v: int
    group_size: int = 1  # query heads that share one KV head
    mask: Mask = "full"
    softcap: bool = False
    page_size: int = 0  # 0: keys and values are not paged
    qv: bool = False  # MLA: a second query is multiplied with the values
    hooks: "Hooks | None" = None  # the traced score_mod and mask_mod
    softmax: bool = True  # otherwise the scores are the weights
    blocks: Blocks = "none"
    rope: bool = False  # queries and keys are rotated as they are read

    @property
    def modifies_scores(self) -> bool:
        return self.hooks is not None and self.hooks.modifies_scores

    @property
    def hides_keys(self) -> bool:
        return self.hooks is not None and self.hooks.hides_keys

    @property
    def extensions(self) -> tuple[str, ...]:
        """The parts of a name that say how this differs from ordinary attention."""
        if self.hooks is None and self.softmax and self.blocks == "none" and not self.rope:  # asked at each new shape
            return ()
        parts = (
            self.hooks and f"hooks{self.hooks.digest}",
            not self.softmax and "nosoftmax",
            {"none": "", "shared": "blocks", "per_head": "headblocks"}[self.blocks],
            self.rope and "rope",
        )
        return tuple(str(part) for part in parts if part)

    @property
    def out_dtype(self) -> DType:
        return "bfloat16" if self.dtype == "float8_e4m3fn" else self.dtype

    @property
    def heads_are_aligned(self) -> bool:
        """Whether heads come in steps of 8 channels, or 16 with fp8: kernels move 16 bytes at a time."""
        step = 16 if self.kv_dtype == "float8_e4m3fn" else 8
        return self.head_dim % step == 0 and self.head_dim_v % step == 0

    @property
    def name(self) -> str:
        """For example `bf16-d128-g4-causal-page16`. Distinct variants have distinct names."""
        parts = (
            _SHORT_NAMES[self.dtype],
            self.kv_dtype != self.dtype and f"kv{_SHORT_NAMES[self.kv_dtype]}",
            f"d{self.head_dim}",
            self.head_dim_v != self.head_dim and f"v{self.head_dim_v}",
            f"g{self.group_size}",
            self.mask,
            self.softcap and "softcap",
            self.page_size and f"page{self.page_size}",
            self.qv and "qv",
            *self.extensions,
        )
        return "-".join(str(part) for part in parts if part)
