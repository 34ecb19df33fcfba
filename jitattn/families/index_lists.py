"""The parameters for the two lists of keys of sparse attention, in CUDA and in Triton alike."""

from jitattn.compiler.recipe import Parameter
from jitattn.core.dtypes import FP8
from jitattn.core.packed_keys import PACKINGS, VALUE_DIM
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant

PREFIXES = ("", "extra_")


def packing_limit(variant: Variant) -> str | None:
    """A call's checks see to this, but a warm-up file can ask for anything."""
    is_known = variant.head_dim in PACKINGS and (variant.head_dim_v, variant.dtype) == (VALUE_DIM, "bfloat16")
    return None if is_known or variant.kv_dtype != FP8 else "no packed fp8 cache goes with these head sizes and queries"


def parameters(byte_type: str, index_type: str) -> tuple[Parameter, ...]:
    """The types are spelled in the kernel's language."""
    return tuple(
        parameter
        for prefix in PREFIXES
        for parameter in (
            Parameter(f"{prefix}k", "pointer", byte_type, multiple_of_16=True),
            *(Parameter(prefix + name, "pointer", index_type) for name in ("indices", "topk_length")),
            *(Parameter(prefix + name, "i64", multiple_of_16=True) for name in ("page_stride", "slot_stride")),
            Parameter(f"{prefix}indices_stride", "i64"),
            *(Parameter(prefix + name, "i32") for name in ("slots", "slots_per_page", "topk", "tokens_per_length")),
        )
    )


def values(problem: Problem) -> dict[str, int]:
    """A list that the call lacks has no entries."""
    found, layouts, variant = {}, vars(problem.layouts), problem.variant
    for prefix in PREFIXES:
        cache, indices, lengths = (layouts.get(prefix + name) for name in ("k", "indices", "topk_length"))
        pages, slots_per_page = cache.shape[:2] if cache else (0, 0)
        page_stride, slot_stride, _ = cache.byte_strides() if cache else (0, 0, 0)
        own = {
            "page_stride": page_stride,
            "slot_stride": PACKINGS[variant.head_dim].slot_stride if variant.kv_dtype == FP8 else slot_stride,
            "indices_stride": indices.strides[0] if indices else 0,
            "slots": pages * slots_per_page,
            "slots_per_page": slots_per_page or 1,
            "topk": indices.shape[1] if indices else 0,
            "tokens_per_length": problem.batch // lengths.shape[0] if lengths else 1,
        }
        found.update({prefix + name: value for name, value in own.items()})
    return found
