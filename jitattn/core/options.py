"""Every argument of a call, declared once.

The rows give the call's checks, `Problem`, `Variant`, kernels' names, the keys of warm-up files and recordings, the
schema of the torch operators, and the manual's reference. A family of kernels refuses each row that it does not name.
"""

import dataclasses
from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import Any, NamedTuple

from jitattn.core import scalars


class Op(StrEnum):
    FORWARD = "forward"
    APPEND = "append"  # of new tokens to a cache. Attention follows it, and knows nothing of it.
    MERGE = "merge"  # of a user's states
    SCATTER = "scatter"  # of a server's new tokens, to the slots that it names
    ROTATE = "rotate"  # of a server's new queries and keys, together with their scatter
    PROJECT = "project"  # of a server's heads, into MLA's latent or out of it
    BACKWARD = "backward"  # the gradients of a forward pass


class Kind(NamedTuple):
    name: str
    schema: str  # its type in a torch operator, if one can take it
    check: Callable[[str, Any], Any] | None = None  # of a scalar. dispatch/checks.py has those of tensors.
    takes_none: bool = True  # for the default


FLAG = Kind("bool", "bool", scalars.flag, takes_none=False)
STRICT_FLAG = Kind("bool", "bool", scalars.strict_flag, takes_none=False)
INTEGER = Kind("int", "SymInt?", scalars.integer)
COUNT = Kind("int", "SymInt?", scalars.count)
LIMIT = Kind("int", "SymInt?", scalars.limit, takes_none=False)
SPLITS = Kind("int", "SymInt?", lambda name, value: max(scalars.integer(name, value), 0), takes_none=False)
REAL = Kind("float", "float?", scalars.real)
CAP = Kind("float", "float?", scalars.cap)
PROBABILITY = Kind("float", "float?", scalars.probability)
HOOK = Kind("object", "")
TOKENS = Kind("([B,] tokens, heads, dim)", "Tensor?")  # a kernel gets each head aligned as its variant says
OFFSETS = Kind("(B + 1,) int32", "Tensor?")
PER_REQUEST = Kind("(B,) int32", "Tensor?")
INDEXES = Kind("int32 tensor", "Tensor?")
DESCALE = Kind("(B, Hk) float32", "Tensor?")
ROWS = Kind("tensor", "Tensor?")  # a kernel gets a last stride of 1
STRIDED = Kind("float32 tensor", "Tensor?")  # a kernel gets it as it is

_RESOLVED: tuple[Op, ...] = ()  # every family serves it, or it becomes other options before one is asked
ATTENTION, _FORWARD, _APPEND = (Op.FORWARD, Op.BACKWARD), (Op.FORWARD,), (Op.APPEND,)
_BOTH = (*ATTENTION, *_APPEND)


class Option(NamedTuple):
    name: str
    kind: Kind
    doc: str
    default: Any = None
    ops: tuple[Op, ...] = ATTENTION  # whose families must name it to get it
    tag: str = ""  # it changes the generated code, and a kernel's name has this where it is not at its default
    file_key: str = ""  # in warm-up files and recordings. For a tensor, that says whether there is one.
    shown_as: str = ""  # in messages and in the manual, if it is no keyword of this name

    @property
    def is_tensor(self) -> bool:
        return self.kind.schema == "Tensor?"


# Every attention function takes these two groups by keyword, whether or not its signature shows them.
SCORES = (
    Option("softmax_scale", REAL, "By default `D ** -0.5`, or `(D + Dv) ** -0.5` with `qv`.", ops=_RESOLVED),
    Option("causal", FLAG, "Sets the window's right side to 0.", False, _RESOLVED),
    Option("window_left", LIMIT, "Keys from `p - left` on. -1 is no limit.", -1, shown_as="window_size[0]"),
    Option("window_right", LIMIT, "Keys up to `p + right`. -1 is no limit.", -1, shown_as="window_size[1]"),
    Option("attention_chunk", COUNT, "Only keys with `j // chunk == p // chunk`. 0 is off.", 0, file_key="chunk"),
    Option("softcap", CAP, "A score becomes `cap * tanh(score / cap)`.", 0.0, tag="softcap", file_key="softcap"),
    Option("sinks", ROWS, "`(H,)`: a logit with no value, which is not scaled, capped or masked.", file_key="sinks"),
    Option("alibi_slopes", STRIDED, "`(H,)` or `(B, H)`: a score loses `slope * abs(p - j)`.", file_key="alibi"),
    Option("qv", TOKENS, "MLA's second query, which is multiplied with the values.", tag="qv", file_key="qv"),
    Option("only_qv", FLAG, "Drops the `q·k` term, and `D` from the default scale.", False, _RESOLVED),
    *(Option(f"{name}_descale", DESCALE, f"Multiplies `{name}` if that is fp8. It broadcasts.") for name in "qkv"),
    Option("score_mod", HOOK, "A function of `(score, b, h, q_idx, kv_idx)` that gives the new score."),
    Option("mask_mod", HOOK, "A function of `(b, h, q_idx, kv_idx)` that says whether the key is visible."),
    Option("softmax", STRICT_FLAG, "If false, the scores are the weights.", True, tag="nosoftmax", file_key="softmax"),
    Option("block_mask", HOOK, "A `BlockMask`, whose hidden blocks are never read."),
    Option("dropout_p", PROBABILITY, "The share of probabilities to drop.", 0.0, tag="dropout", file_key="dropout"),
)
SCHEDULING = (
    Option("num_splits", SPLITS, "0 or less: jitattn chooses. 1: the keys are never split. More: a hint.", 1, _FORWARD),
    Option("deterministic", FLAG, "The gradients have the same bits on every run.", False, (Op.BACKWARD,)),
    Option("sm_margin", COUNT._replace(takes_none=False), "A hint: SMs to leave free.", 0, _RESOLVED),
)
OPERANDS = (
    Option("q", TOKENS, "Queries: bfloat16, float16, float32 or float8_e4m3fn.", ops=_RESOLVED),
    Option("k", TOKENS, "Keys, of `q`'s dtype or fp8. With a page table, `(pages, page_size, Hk, D)`.", ops=_RESOLVED),
    Option("v", TOKENS, "Values, like the keys but for their head size.", ops=_RESOLVED),
    Option("out", TOKENS, "The result is written there, and that tensor is returned.", ops=_RESOLVED),
    Option("return_softmax_lse", FLAG, "Also returns each row's natural log-sum-exp.", False, _RESOLVED),
)
LENGTHS = (
    Option("cu_seqlens_q", OFFSETS, "Request `b` owns the rows from entry `b` up to entry `b + 1`.", ops=_BOTH),
    Option("cu_seqlens_k", OFFSETS, "The same for the keys."),
    Option("seqused_q", PER_REQUEST, "Replaces `Lq`. The first row stays where it is."),
    Option("seqused_k", PER_REQUEST, "Replaces `Lk`. A cache's `cache_seqlens` counts its left padding too."),
    Option("max_seqlen_q", COUNT, "The longest request. It steers speed, and never the result.", ops=_RESOLVED),
    Option("max_seqlen_k", COUNT, "The same for the keys.", ops=_RESOLVED),
    Option("cache_seqlen", COUNT, "The slots filled in every request.", ops=_RESOLVED, shown_as="cache_seqlens"),
    Option("cache_leftpad", PER_REQUEST, "The first slot that holds a key."),
    Option("cache_batch_idx", PER_REQUEST, "Each request's row of the cache, or of the page table.", ops=_BOTH),
    Option("page_table", INDEXES, "Slot `s` lies in page `page_table[row, s // page_size]`.", ops=_BOTH),
)
# The scalars that may change from one step of a layer to the next.
MOVING = ("max_seqlen_q", "max_seqlen_k", "cache_seqlen", "softmax_scale")
APPENDING = (
    Option("k_new", TOKENS, "New keys. Token `t` goes to slot `cache_seqlens[b] + t`.", ops=_RESOLVED, shown_as="k"),
    Option(
        "v_new", TOKENS, "New values. Both have the cache's dtype, and are not scaled.", ops=_RESOLVED, shown_as="v"
    ),
    Option("cu_seqlens_k_new", OFFSETS, "For packed new tokens. Without any, it is ignored.", ops=_APPEND),
    Option("rotary_cos", ROWS, "`(positions, R / 2)`. Rotates `R` channels of `q` and of the new keys.", ops=_APPEND),
    Option("rotary_sin", ROWS, "Like `rotary_cos`: of `q`'s dtype or float32. 16 divides `R`.", ops=_APPEND),
    Option("rotary_seqlens", PER_REQUEST, "The first new key's position, by default `cache_seqlens`.", ops=_APPEND),
    Option("rotary_interleaved", FLAG, "Pairs are channels `(2c, 2c + 1)`, or else `(c, c + R / 2)`.", True, _APPEND),
)
# Of `sparse_attention`, which has torch operators of its own.
SPARSE = (
    Option("indices", INDEXES, "Each token's slots of the cache.", ops=_FORWARD, tag="sparse", file_key="sparse"),
    Option("topk_length", INDEXES, "For each token or request, how many of its indices count.", ops=_FORWARD),
    Option("extra_k", TOKENS, "A second cache, whose chosen keys join the softmax.", ops=_FORWARD, shown_as="extra_kv"),
    Option("extra_indices", INDEXES, "Like `indices`, for that cache.", ops=_FORWARD),
    Option("extra_topk_length", INDEXES, "Like `topk_length`, for those.", ops=_FORWARD),
    Option("head_dim_v", COUNT._replace(takes_none=False), "So many channels of a key are its value.", 0, _RESOLVED),
    Option("return_max_logits", FLAG, "Also returns each row's largest logit.", False, _FORWARD),
)
LEAVES = ("q", "k", "v", "sinks")  # whose gradients a backward pass gives
# Of a backward pass, beside the options and the results of its forward pass.
GRADIENTS = (
    Option("dout", TOKENS, "The gradient of `out`.", ops=_RESOLVED),
    Option("dlse", ROWS, "That of the LSE, if the loss depends on it.", ops=_RESOLVED),
    *(Option(f"d{name}", TOKENS, f"Where the gradient of `{name}` goes.", ops=_RESOLVED) for name in "qkv"),
    Option("dsinks", ROWS, "Each row's share of the gradient of `sinks`.", ops=_RESOLVED),
)
_INTERNAL = (
    Option("entry", COUNT, "Which function was called: see dispatch/spellings.py.", 0, _RESOLVED),
    Option("backend", INTEGER, "A position in `Backend`, or -1 for the first that serves.", ops=_RESOLVED),
    Option("lse", STRIDED, "Where an operator's LSE goes.", ops=_RESOLVED),
    Option("needs_gradients", FLAG, "Whether autograd follows the call.", False, tuple(Op), shown_as="gradients"),
    Option("dropout_seeds", INDEXES, "Two words from torch's generator, which decide what is dropped.", ops=_RESOLVED),
    Option("mask_starts", PER_REQUEST, "`mask_mod` hides no key before this one.", ops=_RESOLVED),
    Option("rope", FLAG, "Rotates queries and keys as they are read.", False, tag="rope", file_key="rope"),
    Option("rope_theta", REAL, "The base of its frequencies.", ops=_RESOLVED),
    Option("rope_scale", REAL, "Divides its positions.", ops=_RESOLVED),
    Option("q_positions", INDEXES, "Where each packed query is rotated.", shown_as="q_rope_offset"),
    Option("k_positions", PER_REQUEST, "Where each request's first key is rotated.", shown_as="k_rope_offset"),
)

_GROUPS = (OPERANDS, SCORES, LENGTHS, APPENDING, SCHEDULING, SPARSE, GRADIENTS, _INTERNAL)
OPTIONS = {each.name: each for group in _GROUPS for each in group}
KEYWORDS = frozenset(each.name for each in (*SCORES, *SCHEDULING) if not each.shown_as)
SPECIALISING = tuple(each for each in OPTIONS.values() if each.tag)
IN_FILES = tuple(each for each in OPTIONS.values() if each.file_key)


def names_of(*kinds: Kind) -> tuple[str, ...]:
    return tuple(name for name, each in OPTIONS.items() if each.kind in kinds)


def record(defaults: Iterable[tuple[str, Any]]) -> Any:
    """A base for a frozen dataclass, with a keyword-only field for each of some rows."""
    fields = [(name, type(default), default) for name, default in defaults]
    return dataclasses.make_dataclass("Rows", fields, frozen=True, kw_only=True)
