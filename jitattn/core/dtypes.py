"""The types of queries, keys and values, under torch's names for them."""

import re
from typing import Literal, NamedTuple, TypeAlias

DType: TypeAlias = Literal["bfloat16", "float16", "float8_e4m3fn", "float32"]

FP8: DType = "float8_e4m3fn"
HALVES: tuple[DType, ...] = ("bfloat16", "float16")


class Format(NamedTuple):
    item_bytes: int
    short_name: str  # in kernels' names, and in the CUDA templates' `enum class Type`
    code: int  # its value in that enum, which the Triton kernels read too
    triton_name: str
    spellings: str


DTYPES: dict[DType, Format] = {
    "bfloat16": Format(2, "bf16", 0, "bf16", "bfloat16 bf16"),
    "float16": Format(2, "f16", 1, "fp16", "float16 fp16 f16 half"),
    FP8: Format(1, "e4m3", 2, "u8", "float8e4m3fn float8e4m3 fp8 fp8e4m3 fp8e4m3fn e4m3 e4m3fn"),
    "float32": Format(4, "f32", 3, "fp32", "float32 fp32 f32 float"),
}
ITEM_BYTES: dict[str, int] = {name: each.item_bytes for name, each in DTYPES.items()}


def dtype_named(value: object) -> DType | None:
    """Takes a torch.dtype, or any name that people and servers have for one."""
    word = re.sub(r"^torch\.|[\s_-]", "", str(value).strip().lower())
    return next((name for name, each in DTYPES.items() if word in each.spellings.split()), None)


def parse_dtype(value: object) -> DType:
    if name := dtype_named(value):
        return name
    raise ValueError(f"must be bfloat16, float16 or {FP8}")


def out_dtype_for(dtype: DType) -> DType:
    return "bfloat16" if dtype == FP8 else dtype
