"""The arguments of a call, in the one form to which every entry point reduces them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Tensors(NamedTuple):
    """Starts with the fields of `Operands`, in their order. The rest belong to the append."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor | None = None
    lse: Tensor | None = None
    qv: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None
    page_table: Tensor | None = None
    cache_batch_idx: Tensor | None = None
    cache_leftpad: Tensor | None = None
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    k_new: Tensor | None = None
    v_new: Tensor | None = None
    cu_seqlens_k_new: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    rotary_seqlens: Tensor | None = None


class Options(NamedTuple):
    """Numbers and None alone, so that all of them can go into a plan's key."""

    entry: int  # which function was called
    softmax_scale: float | None = None
    causal: bool = False
    window_left: int = -1
    window_right: int = -1
    attention_chunk: int = 0
    softcap: float = 0.0
    num_splits: int = 1
    sm_margin: int = 0
    wants_lse: bool = False
    only_qv: bool = False
    backend: int | None = None  # a position in BACKENDS, or FIRST_THAT_SERVES; either overrules the setting
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    cache_seqlen: int | None = None  # cache_seqlens, when it is one number for all requests
    rotary_interleaved: bool = True


class Extension(NamedTuple):
    """What only some calls have. It stays apart from `Tensors` and `Options`, so that the others do not pay for it."""

    score_mod: Callable[..., Any] | None = None
    mask_mods: tuple[Callable[..., Any], ...] = ()  # a key is visible if all of them say so
    softmax: bool = True
    block_mask: object = None  # a BlockMask, unless the caller erred
    mask_starts: Tensor | None = None  # the three tensors are those of problem.EXTRA_TENSORS
    rope: tuple[float, float] | None = None  # theta and scale
    q_positions: Tensor | None = None
    k_positions: Tensor | None = None


FIRST_THAT_SERVES = -1

# The values of Options.entry.
PLAIN, KVCACHE, PAGED_DECODE, PLANNED = range(4)

_NAMES = {
    PLAIN: {},
    KVCACHE: {"k": "k_cache", "v": "v_cache", "seqused_k": "cache_seqlens", "k_new": "k", "v_new": "v"},
    PAGED_DECODE: {
        "q": "query",
        "k": "key_cache",
        "v": "value_cache",
        "page_table": "block_table",
        "seqused_k": "seq_lens",
        "softmax_scale": "scale",
        "max_seqlen_k": "max_seq_len",
    },
    PLANNED: {
        "page_table": "paged_kv_indices",
        "qv": "q_nope",
        "softmax_scale": "sm_scale",
        "softcap": "logits_soft_cap",
    },
}


def argument_name(field: str, entry: int) -> str:
    """What the caller knows a field as."""
    return _NAMES[entry].get(field, field)
