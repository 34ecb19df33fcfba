"""What a family of kernels says of itself."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from jitattn.compiler.recipe import Recipe
from jitattn.core.dtypes import FP8, HALVES, DType
from jitattn.core.options import OPTIONS, Op
from jitattn.core.problem import Arguments, Problem
from jitattn.core.variant import Variant
from jitattn.runtime.launch import Launch

# A family with no kernels of its own gives a function, which takes the tensors that the problem's layouts describe.
Step: TypeAlias = Launch | Callable[[Arguments], None]

# Names for `Serves.options`. Each group is spelled out, so that a new option is in none.
LENGTHS = frozenset({"cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "page_table", "cache_batch_idx"})
BASICS = LENGTHS | {"window_left", "window_right", "sinks", "num_splits"}
DESCALES = frozenset({"q_descale", "k_descale", "v_descale"})
FLASH_ATTENTION = BASICS | DESCALES | {"attention_chunk", "softcap", "cache_leftpad"}
_UNPAGED = FLASH_ATTENTION - DESCALES - {"page_table", "cache_batch_idx", "num_splits"}
BACKWARD = _UNPAGED | {"alibi_slopes", "deterministic"}
HOOKS = frozenset({"score_mod", "mask_mod", "softmax"})
ROPE = frozenset({"rope", "q_positions", "k_positions"})
_LISTS = {"indices", "topk_length", "extra_k", "extra_indices", "extra_topk_length"}
SPARSE = frozenset({*_LISTS, "return_max_logits", "sinks", "num_splits"})
ROTARY = frozenset({"rotary_cos", "rotary_sin", "rotary_seqlens", "rotary_interleaved"})
APPEND = ROTARY | {"cu_seqlens_q", "cu_seqlens_k_new", "page_table", "cache_batch_idx"}


def up_to(head_dim: int) -> range:
    return range(8, head_dim + 1, 8)


@dataclass(frozen=True, kw_only=True)
class Serves:
    """Whatever this does not name is refused."""

    options: frozenset[str]  # that may be away from their defaults
    needs: frozenset[str] = frozenset()  # those without which it is not asked
    dtypes: Collection[DType] = (*HALVES, FP8)
    head_dims: Sequence[tuple[Sequence[int], Sequence[int]]] = ()  # pairs, of keys and of values; none: any size
    alignment: int = 16  # in bytes, the least that it needs of each head. Only fp8 heads ever have less than 16.

    def __post_init__(self) -> None:
        assert self.needs <= self.options <= OPTIONS.keys(), self.options - OPTIONS.keys()

    @functools.cached_property
    def _others(self) -> dict[Op, frozenset[str]]:
        return {op: frozenset(name for name, each in OPTIONS.items() if op in each.ops) - self.options for op in Op}

    def unserved(self, op: Op, *in_use: Collection[str]) -> str | None:
        """The first of these options that it does not name, as callers know it."""
        others = self._others[op]
        for names in in_use:
            if not others.isdisjoint(names):
                option = OPTIONS[min(others.intersection(names))]
                return (option.shown_as or option.name) + "=False" * (option.default is True)
        return None

    @property
    def head_dims_in_words(self) -> str:
        def spelled(sizes: Sequence[int]) -> str:
            return f"multiples of 8 up to {sizes[-1]}" if isinstance(sizes, range) else " or ".join(map(str, sizes))

        pairs = (spelled(k) + f" with values of {spelled(v)}" * (k != v) for k, v in self.head_dims)
        needs_more = FP8 in self.dtypes and any(size % self.alignment for keys, _ in self.head_dims for size in keys)
        return (", or ".join(pairs) or "any") + f" ({self.alignment} with fp8)" * needs_more


def any_work(_: Problem) -> bool:
    return True


def no_limit(_: Problem) -> None:
    return None


@dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    name: str
    op: Op = Op.FORWARD
    archs: Collection[str] = ()  # none: any device
    serves: Serves
    recipes: Callable[[Variant, str], Sequence[Recipe]] = lambda *_: ()  # every kernel that `steps` can pick
    steps: Callable[[Problem], Sequence[Step]]  # a server pays for this at every new shape, so keep it cheap

    # Whether a variant, and a call, are this family's kind of work. If not, the backend's next family is asked.
    is_for: Callable[[Variant], bool] = lambda _: True
    suits: Callable[[Problem], bool] = any_work

    # Reasons to refuse that `serves` cannot express. Only `limit` may look at a call's sizes or its scale.
    variant_limit: Callable[[Variant, str], str | None] = lambda *_: None
    limit: Callable[[Problem], str | None] = no_limit

    def _option_refusal(self, *in_use: Collection[str]) -> str | None:
        name = self.serves.unserved(self.op, *in_use)
        return name and f"{self.name} does not take {name}"

    def variant_refusal(self, variant: Variant, arch: str) -> str | None:
        """Why it has no kernel for the variant on that target, or None if it has."""
        return self._table_refusal(variant, arch) or self.variant_limit(variant, arch)

    @functools.lru_cache(maxsize=1024)  # noqa: B019, as families live for ever
    def _table_refusal(self, variant: Variant, arch: str) -> str | None:
        serves, dim, dim_v = self.serves, variant.head_dim, variant.head_dim_v
        if self.archs and arch not in self.archs:
            return f"it has no kernels for {arch}" if arch else "this is not an NVIDIA GPU"
        for dtype in (variant.dtype, variant.kv_dtype):
            if dtype not in serves.dtypes:
                return f"it has no {dtype} kernels"
        if serves.head_dims:
            if variant.alignment(variant.kv_dtype) < serves.alignment:
                with_fp8 = f" ({serves.alignment} with fp8)" * (serves.alignment > 8)
                return f"head sizes {dim} and {dim_v} are not both multiples of 8{with_fp8}"
            if not any(dim in keys and dim_v in values for keys, values in serves.head_dims):
                return f"the head sizes of {self.name} are {serves.head_dims_in_words}, but these are {dim} and {dim_v}"
        return self._option_refusal(variant.options)

    def refusal(self, problem: Problem) -> str | None:
        """Why it cannot serve the call, or None if it can."""
        target = problem.variant, problem.device.arch
        reason = self._option_refusal(vars(problem), vars(problem.layouts)) or self.limit(problem)
        return reason or self._table_refusal(*target) or self.variant_limit(*target)
