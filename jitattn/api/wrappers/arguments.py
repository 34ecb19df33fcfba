"""Checks of the scalars that plans and runs take, under the names that FlashInfer gives them."""

import functools
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypedDict, TypeVar

import torch
from torch import Tensor

from jitattn.core.scalars import LARGEST_LIMIT, count, limit, real

if TYPE_CHECKING:
    from jitattn.hooks.block_masks import BlockMask

T = TypeVar("T")

DTypeLike: TypeAlias = torch.dtype | str

FP8 = torch.float8_e4m3fn
DTYPES = (torch.float16, torch.bfloat16, torch.float32, FP8)
POSITION_ENCODINGS = ("NONE", "ROPE_LLAMA", "ALIBI")  # in the order of their codes, as are the layouts
LAYOUTS = ("NHD", "HND")

# Under these of FlashInfer's backends, the indices must list the pages, and `block_tables` can only repeat them.
CSR_BACKENDS = ("auto", "fa2", "fa3")

_ALTERNATIVES = {
    "jit_args": "Write the variant in Python, as score_mod or mask_mod.",
    "variant_owns_mask": "Write the mask in Python, as mask_mod.",
    "prefix_len_ptr": "Express multi-item scoring as custom_mask or mask_mod.",
    "block_tables": "List the pages in the indices, and leave it out.",
    "use_token_head_sf": "Scale an fp8 cache with k_scale and v_scale.",
    "kv_cache_sf": "Scale an fp8 cache with k_scale and v_scale.",
}


class Hooks(TypedDict, total=False):
    """The keywords that `plan` takes beyond FlashInfer's."""

    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | None
    block_mask: "BlockMask | None"
    softmax: bool


class RunKeywords(Hooks, total=False):
    """The keywords that `run` takes beyond FlashInfer's. Hooks replace the plan's, for this run."""

    q_rope_offset: Tensor | None
    k_rope_offset: Tensor | None


class Sizes(NamedTuple):
    """What a plan promises about the tensors of its runs."""

    heads: int
    kv_heads: int
    head_dim: int
    head_dim_v: int
    page_size: int  # 0: the keys are ragged
    q_dtype: torch.dtype
    kv_dtype: torch.dtype
    out_dtype: torch.dtype


class Scoring(NamedTuple):
    """How queries are scored against keys, but for a custom mask."""

    causal: bool
    pos_encoding_mode: str
    window_left: int
    logits_soft_cap: float
    sm_scale: float | None
    rope_scale: float
    rope_theta: float
    splits_keys: bool = True
    score_mod: Callable[..., Any] | None = None
    mask_mod: Callable[..., Any] | None = None
    block_mask: "BlockMask | None" = None
    softmax: bool = True


def _remembering(check: Callable[..., T]) -> Callable[..., T]:
    """A server plans with the same scalars at every step. Types count, since 1.0 and True are no sizes."""
    cached = functools.lru_cache(maxsize=256, typed=True)(check)

    def remembered(**given: Any) -> T:
        try:
            return cached(**given)
        except TypeError:  # if an argument has no hash, the check must still name it
            pass
        return check(**given)

    return remembered


@_remembering
def scoring_of(
    *,
    causal: object,
    pos_encoding_mode: str = "NONE",
    window_left: object = -1,
    logits_soft_cap: object = None,
    sm_scale: object = None,
    rope_scale: object = None,
    rope_theta: object = None,
) -> Scoring:
    if isinstance(causal, Tensor) or causal not in (True, False):
        raise TypeError(f"causal has type {type(causal).__name__}, but must be True or False.")
    cap = 0.0 if logits_soft_cap is None else real("logits_soft_cap", logits_soft_cap)
    if cap < 0:
        raise ValueError(f"logits_soft_cap is {cap}, but must be positive, or None for no cap.")
    return Scoring(
        causal=bool(causal),
        pos_encoding_mode=one_of("pos_encoding_mode", pos_encoding_mode, POSITION_ENCODINGS),
        window_left=limit("window_left", window_left),
        logits_soft_cap=cap,
        sm_scale=None if sm_scale is None else real("sm_scale", sm_scale),
        rope_scale=1.0 if rope_scale is None else real("rope_scale", rope_scale),
        rope_theta=1e4 if rope_theta is None else real("rope_theta", rope_theta),
    )


@_remembering
def sizes_of(
    *,
    num_qo_heads: object,
    num_kv_heads: object,
    head_dim_qk: object,
    head_dim_vo: object,
    page_size: int,
    q_data_type: object,
    kv_data_type: object = None,
    o_data_type: object = None,
) -> Sizes:
    heads, kv_heads = positive("num_qo_heads", num_qo_heads), positive("num_kv_heads", num_kv_heads)
    if heads % kv_heads:
        raise ValueError(f"num_qo_heads is {heads}, but must be a multiple of num_kv_heads, {kv_heads}.")
    head_dim = positive("head_dim_qk", head_dim_qk)
    return Sizes(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        head_dim_v=head_dim if head_dim_vo is None else positive("head_dim_vo", head_dim_vo),
        page_size=page_size,
        **dtypes(q_data_type, kv_data_type, o_data_type),
    )


def with_hooks(scoring: Scoring, hooks: Hooks) -> Scoring:
    for name in hooks:
        if name not in Hooks.__optional_keys__:
            raise TypeError(f"Got an unexpected keyword argument {name!r}.")
    return scoring._replace(**hooks) if hooks else scoring


def splits_keys(fixed_split_size: int | None, disable_split_kv: bool) -> bool:
    """A fixed size asks for results that do not depend on the batch, which keys that are not split give."""
    return fixed_split_size in (None, -1, 0) and not disable_split_kv


def dtypes(
    q_data_type: object, kv_data_type: object, o_data_type: object, out_name: str = "o_data_type"
) -> dict[str, torch.dtype]:
    """The fields of `Sizes` that are dtypes."""
    q = dtype_of("q_data_type", q_data_type)
    kv = q if kv_data_type is None else dtype_of("kv_data_type", kv_data_type)
    if kv not in (q, FP8):
        raise TypeError(f"kv_data_type is {kv}, but must be q_data_type, {q}, or {FP8}. Pass both.")
    outs = (torch.bfloat16, torch.float16) if q == FP8 else (q,)
    out = outs[0] if o_data_type is None else dtype_of(out_name, o_data_type)
    if out not in outs:
        raise NotImplementedError(f"{out_name} is {out}, but q of {q} gives {' or '.join(map(str, outs))}.")
    return {"q_dtype": q, "kv_dtype": kv, "out_dtype": out}


def dtype_of(name: str, given: object) -> torch.dtype:
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if not isinstance(dtype, torch.dtype) or dtype not in DTYPES:
        raise TypeError(f"{name} is {given!r}, but must be float16, bfloat16, float32 or float8_e4m3fn.")
    return dtype


def positive(name: str, value: object) -> int:
    if type(value) is int and 0 < value < LARGEST_LIMIT:
        return value
    if not (number := count(name, value)):
        raise ValueError(f"{name} is 0, but must be positive.")
    return number


def one_of(name: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}.")
    return value


def refuse(**unserved: object) -> None:
    """Raises for the first of these arguments that is set: anything but None, False, 0 or an empty collection."""
    for name, value in unserved.items():
        if value is not None and value is not False and (isinstance(value, Tensor) or value):
            shown = f"is {value!r}" if isinstance(value, (numbers.Number, str)) else "is given"
            function, way_out = sys._getframe(1).f_code.co_qualname, _ALTERNATIVES.get(name, "Leave it out.")
            raise NotImplementedError(f"{name} {shown}, but jitattn does not serve it in {function}. {way_out}")


def refuse_output_scale(o_scale: object) -> None:
    if o_scale is not None and (isinstance(o_scale, Tensor) or o_scale != 1):
        raise NotImplementedError("o_scale is given and is not 1, but jitattn has no fp8 output. Scale the result.")
