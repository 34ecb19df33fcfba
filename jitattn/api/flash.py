"""The FlashAttention-3 interface, with SGLang's order of arguments. docs/api.md is its guide.

Each function lists its arguments in a tuple. Its form names them after the rows of core/options.py, in the same order.
"""

import inspect
from collections.abc import Callable, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from jitattn.api.dropout import dropout_options
from jitattn.core.options import KEYWORDS
from jitattn.core.problem import Call
from jitattn.dispatch.bound_hooks import GivenHooks
from jitattn.dispatch.lookup import dispatch
from jitattn.dispatch.operators import trace
from jitattn.dispatch.positional import Form, dispatch_positional
from jitattn.dispatch.spellings import KVCACHE

if TYPE_CHECKING:
    from jitattn.hooks.block_masks import BlockMask

_Function = TypeVar("_Function", bound=Callable[..., Any])

_NO_WINDOW = (-1, -1)

# Keywords of other libraries' functions that change no result.
_INERT = frozenset(("ver", "fa_version", "scheduler_metadata"))

# Keywords that would change the result, each with the one value that is served.
_UNSERVED = {
    "aux_tensors": None,
    "output_scale": None,
    "cp_world_size": 1,
    "cp_rank": 0,
    "cp_tot_seqused_k": None,
}


# Keywords of other libraries' functions, and the module that has those.
_DIALECTS = {
    "jitattn.compat.flash_attn": "block_table",
    "jitattn.compat.flash_attn_interface": "return_attn_probs num_heads_q",
    "jitattn.compat.torch": "attn_mask is_causal enable_gqa scale return_lse kernel_options",
    "jitattn.compat.flashinfer": "sm_scale window_left logits_soft_cap kv_layout pos_encoding_mode custom_mask",
    "jitattn.integrations.vllm": "q_v s_aux",
}


def _options_among(keywords: dict[str, Any], v: object) -> Call:
    options: Call = {}
    for name, value in keywords.items():
        if name == "dropout_p":
            options.update(dropout_options(value, v))
        elif name == "deterministic" and value is False:
            continue
        elif name in KEYWORDS or name == "_backend":  # which `get_attn_backend` binds
            options[name.removeprefix("_")] = value
        elif name in _UNSERVED:
            served = _UNSERVED[name]
            if value is not None and (served is None or isinstance(value, Tensor) or value != served):
                shown = "a tensor" if isinstance(value, Tensor) else repr(value)
                raise NotImplementedError(f"{name} is {shown}, but jitattn serves only {name}={served}.")
        elif name not in _INERT:
            homes = [
                f" It belongs to the functions of {home}." for home, own in _DIALECTS.items() if name in own.split()
            ]
            raise TypeError(f"Got an unexpected keyword argument {name!r}.{''.join(homes)}")
    return options


def _bound(given: Any) -> Any:
    """A tensor is read, as FlashAttention reads it, unless a graph is being made: no result depends on a bound."""
    if not isinstance(given, Tensor) or given.numel() != 1:
        return given
    return None if is_compiling() or (given.is_cuda and torch.cuda.is_current_stream_capturing()) else given.item()


def _either(name: str, given: Tensor | None, alias: str, keywords: dict[str, Any]) -> Tensor | None:
    other: Tensor | None = keywords.pop(alias, None)
    if given is not None and other is not None:
        raise TypeError(f"Got both {name} and {alias}, which is vLLM's name for it. Pass one.")
    return given if other is None else other


def _sides(window_size: Any) -> Sequence[Any]:
    if window_size is None:
        return _NO_WINDOW
    if not isinstance(window_size, (tuple, list)):
        if not isinstance(window_size, Tensor) or window_size.ndim != 1:
            raise TypeError(f"window_size has type {type(window_size).__name__}, but must be a pair (left, right).")
        window_size = window_size.tolist()
    if len(window_size) != 2:
        raise ValueError(f"window_size is {window_size}, but must be a pair (left, right), with -1 for no limit.")
    return window_size[0], window_size[1]


def _attend(
    form: Form,
    values: tuple[Any, ...],
    keywords: dict[str, Any],
    window_size: Sequence[Any] | Tensor | None,
    qv: Tensor | None,
    sinks: Tensor | None,
    alibi_slopes: Tensor | None,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    score_mod: Callable[..., Any] | None,
    mask_mod: Callable[..., Any] | None,
    block_mask: "BlockMask | None",
) -> tuple[Tensor, Tensor | None]:
    """Adds the arguments that are not one option each, and those that most calls need not pay for."""
    if not (qv is sinks is alibi_slopes is q_descale is k_descale is v_descale is None):
        form += "qv", "sinks", "alibi_slopes", "q_descale", "k_descale", "v_descale"
        values += qv, sinks, alibi_slopes, q_descale, k_descale, v_descale
    if keywords and (options := _options_among(keywords, values[2])):
        form, values = form + tuple(options), values + tuple(options.values())
    if (compiling := is_compiling()) or window_size is not _NO_WINDOW:
        left, right = window_size if type(window_size) is tuple and len(window_size) == 2 else _sides(window_size)
        if type(left) is Tensor or type(right) is Tensor:
            left, right = (side.item() if isinstance(side, Tensor) else side for side in (left, right))
        form += "window_left", "window_right"
        values += left, right
    if score_mod is not None or mask_mod is not None or block_mask is not None:
        form += ("hooks",)
        values += (GivenHooks(score_mod, () if mask_mod is None else (mask_mod,), block_mask),)
    elif not compiling:
        return dispatch_positional(form, values)
    call = dict(zip(form, values, strict=True))
    return trace(call) if compiling else dispatch(call)


def _scale_by_position(given: float, by_keyword: float | None) -> float:
    if isinstance(given, (float, Real)) and given == 0:
        raise ValueError(
            "The fourth argument is 0. That is dropout_p in FlashAttention-2, but softmax_scale here, where 0 gives "
            "every key the same weight. Import the function from jitattn.compat.flash_attn, or pass softmax_scale=0.0."
        )
    if by_keyword is not None:
        raise TypeError(
            "Got softmax_scale by keyword and as the fourth argument, which is dropout_p only in "
            "jitattn.compat.flash_attn."
        )
    return given


def _showing_the_scale_fourth(function: _Function) -> _Function:
    """Two parameters tell a scale by position from one by keyword, where a wrapper would slow every call."""
    signature = inspect.signature(function)
    shown = dict(signature.parameters)
    shown["_scale"] = shown.pop("softmax_scale").replace(kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
    function.__signature__ = signature.replace(parameters=[*shown.values()])  # type: ignore[attr-defined]
    return function


@_showing_the_scale_fourth
def flash_attn_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    _scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[Any] | Tensor | None = _NO_WINDOW,
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    softmax_scale: float | None = None,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    only_qv: bool = False,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    block_mask: "BlockMask | None" = None,
    softmax: bool = True,
    **keywords: Any,
) -> Any:
    """Attention over a batch of equal lengths. q, k and v are (batch, tokens, heads, dim).

    Returns `out`, or `(out, lse)` with `return_attn_probs`, where lse is (batch, heads, tokens).
    """
    if _scale is not None:
        softmax_scale = _scale_by_position(_scale, softmax_scale)
    form = (
        "q", "k", "v", "out", "softmax_scale", "causal", "attention_chunk", "softcap", "softmax", "only_qv",
        "num_splits", "sm_margin", "return_softmax_lse",
    )  # fmt: skip
    values = (
        q, k, v, out, softmax_scale, causal, attention_chunk, softcap, softmax, only_qv,
        num_splits, sm_margin, return_attn_probs,
    )  # fmt: skip
    if deterministic:
        keywords["deterministic"] = deterministic
    results = _attend(
        form, values, keywords, window_size, qv, sinks, alibi_slopes, q_descale, k_descale, v_descale,
        score_mod, mask_mod, block_mask,
    )  # fmt: skip
    return results if return_attn_probs else results[0]


def flash_attn_varlen_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[Any] | Tensor | None = _NO_WINDOW,
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    *,
    out: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    only_qv: bool = False,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    block_mask: "BlockMask | None" = None,
    softmax: bool = True,
    **keywords: Any,
) -> Any:
    """Attention over requests of different lengths, packed as (tokens, heads, dim) at the offsets `cu_seqlens_*`.

    Returns `out`, or `(out, lse, None, None)` with `return_softmax_lse`, where lse is (heads, tokens).
    """
    if seqused_q is not None and isinstance(seqused_q, (float, int)):
        raise TypeError(
            f"seqused_q is {seqused_q}, but must be a tensor. The eighth argument is dropout_p only in "
            "FlashAttention-2's order. Import the function from jitattn.compat.flash_attn."
        )
    if page_table is not None and isinstance(page_table, float):
        raise TypeError(
            f"page_table is {page_table}, but must be a tensor. The tenth argument is softmax_scale only in "
            "FlashAttention-3's own order. Import the function from jitattn.compat.flash_attn_interface."
        )
    if type(max_seqlen_q) is Tensor or type(max_seqlen_k) is Tensor:
        max_seqlen_q, max_seqlen_k = _bound(max_seqlen_q), _bound(max_seqlen_k)
    if keywords:
        page_table = _either("page_table", page_table, "block_table", keywords)
        qv, sinks = _either("qv", qv, "q_v", keywords), _either("sinks", sinks, "s_aux", keywords)
    form = (
        "q", "k", "v", "out", "softmax_scale", "causal", "attention_chunk", "softcap", "softmax", "only_qv",
        "num_splits", "sm_margin", "return_softmax_lse",
        "cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "page_table", "max_seqlen_q", "max_seqlen_k",
    )  # fmt: skip
    values = (
        q, k, v, out, softmax_scale, causal, attention_chunk, softcap, softmax, only_qv,
        num_splits, sm_margin, return_softmax_lse,
        cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, page_table, max_seqlen_q, max_seqlen_k,
    )  # fmt: skip
    out, lse = _attend(
        form, values, keywords, window_size, qv, sinks, alibi_slopes, q_descale, k_descale, v_descale,
        score_mod, mask_mod, block_mask,
    )  # fmt: skip
    return (out, lse, None, None) if return_softmax_lse else out


def flash_attn_with_kvcache(
    q: Tensor | None,
    k_cache: Tensor | None,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[Any] | Tensor | None = _NO_WINDOW,
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    *,
    out: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    only_qv: bool = False,
    max_seqlen_k: int | Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    block_mask: "BlockMask | None" = None,
    softmax: bool = True,
    **keywords: Any,
) -> Any:
    """Attention over a KV cache, paged or not. New tokens `k` and `v` are first written into it at `cache_seqlens`.

    Returns `out`, or `(out, lse, None, None)` with `return_softmax_lse`. `cache_seqlens` is not advanced.
    """
    if type(max_seqlen_q) is Tensor or type(max_seqlen_k) is Tensor:
        max_seqlen_q, max_seqlen_k = _bound(max_seqlen_q), _bound(max_seqlen_k)
    form: Form = (
        "q", "k", "v", "out", "softmax_scale", "causal", "attention_chunk", "softcap", "softmax", "only_qv",
        "num_splits", "sm_margin", "return_softmax_lse",
        "entry", "cu_seqlens_q", "max_seqlen_q", "max_seqlen_k", "page_table", "seqused_k",
    )  # fmt: skip
    values: tuple[Any, ...] = (
        q, k_cache, v_cache, out, softmax_scale, causal, attention_chunk, softcap, softmax, only_qv,
        num_splits, sm_margin, return_softmax_lse,
        KVCACHE, cu_seqlens_q, max_seqlen_q, max_seqlen_k, page_table, cache_seqlens,
    )  # fmt: skip
    if not isinstance(cache_seqlens, Tensor):
        form = (*form[:-1], "cache_seqlen")
    if cache_batch_idx is not None or cache_leftpad is not None:
        form += "cache_batch_idx", "cache_leftpad"
        values += cache_batch_idx, cache_leftpad
    if not (k is v is rotary_cos is rotary_sin is None):  # callers pass the rest of these even when they append nothing
        rotary_seqlens = None if rotary_cos is None else rotary_seqlens
        form += "k_new", "v_new", "cu_seqlens_k_new", "rotary_interleaved", "rotary_cos", "rotary_sin", "rotary_seqlens"
        values += k, v, cu_seqlens_k_new, rotary_interleaved, rotary_cos, rotary_sin, rotary_seqlens
    out, lse = _attend(
        form, values, keywords, window_size, qv, sinks, alibi_slopes, q_descale, k_descale, v_descale,
        score_mod, mask_mod, block_mask,
    )  # fmt: skip
    return (out, lse, None, None) if return_softmax_lse else out


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[Any] | Tensor | None = _NO_WINDOW,
    attention_chunk: int | None = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An opaque int32 tensor for `scheduler_metadata`. Kernels schedule themselves, so no result depends on it."""
    if not isinstance(cache_seqlens, Tensor):
        raise TypeError(f"cache_seqlens has type {type(cache_seqlens).__name__}, but must be a torch.Tensor.")
    return cache_seqlens.new_zeros(1, dtype=torch.int32)
