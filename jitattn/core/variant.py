"""What changes a kernel's generated code, and nothing else."""

import math
from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Literal, TypeAlias

from jitattn.core.dtypes import DTYPES, FP8, DType, out_dtype_for
from jitattn.core.options import OPTIONS, SPECIALISING, record

if TYPE_CHECKING:
    from jitattn.hooks.ir.graph import Hooks

# "local" takes its limits at run time: a window on either side, a chunk, or both.
Mask: TypeAlias = Literal["full", "causal", "local"]

# Whether a block mask says which keys need not be read, and whether heads differ in that.
Blocks: TypeAlias = Literal["none", "shared", "per_head"]


def mask_for(window_left: int, window_right: int, chunk: int) -> Mask:
    """The mode that serves these limits. A negative side has no limit, and causal is a right limit of 0."""
    if window_left >= 0 or window_right > 0 or chunk:
        return "local"
    return "causal" if window_right == 0 else "full"


def name_of_dtypes(dtype: DType, kv_dtype: DType) -> str:
    return DTYPES[dtype].short_name + f"-kv{DTYPES[kv_dtype].short_name}" * (kv_dtype != dtype)


@dataclass(frozen=True)
class Variant(record((each.name, bool(each.default)) for each in SPECIALISING)):  # type: ignore[misc]
    """Also has a bool for each option with a tag. Lengths, scales and the sizes of windows are launch arguments."""

    dtype: DType  # of the queries
    kv_dtype: DType
    head_dim: int
    head_dim_v: int
    _: KW_ONLY
    group_size: int = 1  # query heads that share one KV head
    mask: Mask = "full"
    page_size: int = 0  # 0: keys and values are not paged
    hooks: "Hooks | None" = None  # the traced score_mod and mask_mod
    blocks: Blocks = "none"

    def __hash__(self) -> int:
        return self._hash  # each new shape looks one up several times

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(getattr(self, field.name) for field in fields(self)))

    @cached_property
    def switches(self) -> dict[str, bool]:
        """The constants that every attention kernel gets, under the names of their options."""
        hooks = {name: bool(self.hooks and name in self.hooks.results) for name in ("score_mod", "mask_mod")}
        tagged = {each.name: getattr(self, each.name) for each in SPECIALISING}
        return tagged | hooks | {"block_mask": self.blocks != "none"}

    @cached_property
    def options(self) -> frozenset[str]:
        """Those that are not at their defaults, as far as a variant shows."""
        on_by_default = {each.name for each in SPECIALISING if each.default}
        on = {name for name, is_on in (self.switches | {"page_table": self.page_size > 0}).items() if is_on}
        return frozenset(on ^ on_by_default)

    @property
    def out_dtype(self) -> DType:
        return out_dtype_for(self.dtype)

    def alignment(self, dtype: DType) -> int:
        """The bytes that its kernels move at a time in a tensor of this dtype. 0 for head sizes that have no kernel."""
        step = math.gcd(self.head_dim, self.head_dim_v, 16)
        return 0 if step < 8 else step if dtype == FP8 else 16

    @property
    def formats(self) -> str:
        """The start of a name: the dtypes and the head sizes."""
        values = f"-v{self.head_dim_v}" * (self.head_dim_v != self.head_dim)
        return f"{name_of_dtypes(self.dtype, self.kv_dtype)}-d{self.head_dim}{values}"

    @cached_property
    def tags(self) -> str:
        """Its middle: each option that changes the code, in the order of the table. Lockfiles hold these names."""
        tags = {each.name: each.tag for each in SPECIALISING if each.name in self.options}
        tags["score_mod"] = f"hooks{self.hooks.digest}" if self.hooks else ""  # one graph holds both hooks
        tags["block_mask"] = {"none": "", "shared": "blocks", "per_head": "headblocks"}[self.blocks]
        return "".join(f"-{tags[name]}" for name in OPTIONS if tags.get(name))

    @property
    def name(self) -> str:
        """For example `bf16-d128-g4-causal-page16`. Distinct variants have distinct names."""
        pages = f"-page{self.page_size}" if self.page_size else ""
        return f"{self.formats}-g{self.group_size}-{self.mask}{self.tags}{pages}"
