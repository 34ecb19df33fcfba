"""One call to test, as a value."""

from dataclasses import dataclass, fields
from typing import Literal

FP8 = "float8_e4m3fn"
PAGED = {"function": "kvcache", "page_size": 16}
MLA = {"qv": True, "head_dim": 64, "head_dim_v": 512, "kv_heads": 1, "group": 16, **PAGED}
SPLITS = (("num_splits", 0),)

# (queries, keys) of each request: a prefill, a decode, more queries than keys, and an empty one of each kind.
SHORT = ((19, 19), (1, 70), (0, 5), (5, 3), (2, 0))
LONG = ((300, 300), (1, 777), (0, 50), (150, 530), (200, 70), (2, 0), (3, 260))


@dataclass(frozen=True, slots=True)
class Case:
    lengths: tuple[tuple[int, int], ...] = SHORT  # the keys include appended ones, and not the left padding
    function: Literal["dense", "varlen", "kvcache", "decode"] = "varlen"

    # These, and the kind of mask, may choose the kernel: each new combination can cost a compile.
    dtype: str = "bfloat16"
    kv_dtype: str = ""  # empty: that of the queries
    head_dim: int = 128
    head_dim_v: int = 0  # 0: head_dim
    group: int = 4
    softcap: float = 0.0
    page_size: int = 0
    qv: bool = False
    only_qv: bool = False
    score_mod: str = ""  # these two name a hook of tests/support/hooks.py
    mask_mod: str = ""
    softmax: bool = True
    blocks: Literal["", "shared", "per_request", "per_head", "of_mask_mod"] = ""  # random ones, or those of mask_mod
    block_size: tuple[int, int] = (128, 128)

    kv_heads: int = 2
    causal: bool = True
    window: tuple[int, int] = (-1, -1)
    chunk: int = 0
    scale: float | None = None
    sinks: str = ""  # their dtype
    alibi: Literal["", "per_head", "per_request"] = ""
    descales: Literal["", "per_head", "expanded", "scalar"] = ""
    options: tuple[tuple[str, object], ...] = ()  # further keywords, passed as they are
    lse: bool = True
    out: bool = True

    # Only with a cache. The tuples repeat over the requests.
    appended: tuple[int, ...] = ()
    leftpad: tuple[int, ...] = ()
    batch_idx: bool = False
    rotary_dim: int = 0
    rotary_dtype: str = ""  # empty: that of the queries
    rotary_interleaved: bool = True
    rotary_seqlens: bool = False

    # Where the data lies. Whatever holds none of it holds `poison`.
    packed_q: bool = True  # "dense" and "decode" are never packed, nor is a cache
    packed_k: bool = True
    spare_q: int = 0  # unused rows after each request's own, which call for seqused_q
    spare_k: int = 0
    total_q: int = 0  # the least number of rows in a packed q
    capacity: int = 0  # the least number of slots for each request. With total_q, it fixes the shapes for a graph.
    views: Literal["contiguous", "sliced", "heads_first", "halves", "side_by_side", "misaligned", "spaced"] = (
        "contiguous"
    )
    values_are_keys: bool = False  # one tensor serves as both
    max_seqlen: Literal["exact", "absent", "inflated", "one", "half"] = "exact"
    poison: float = float("nan")

    # The values, which are otherwise unit normal.
    q_gain: float = 1.0
    profile: Literal["", "first", "middle", "last", "rising", "falling", "step", "level"] = ""  # whose logits move
    peak: float = 0.0  # and how far
    seed: int = 0

    @property
    def heads(self):
        return self.kv_heads * self.group

    @property
    def value_dim(self):
        return self.head_dim_v or self.head_dim

    @property
    def key_dtype(self):
        return self.kv_dtype or self.dtype

    @property
    def out_dtype(self):
        return "bfloat16" if self.dtype == FP8 else self.dtype

    @property
    def fp8(self):
        return self.key_dtype == FP8

    @property
    def cached(self):
        return self.function in ("kvcache", "decode")

    def __str__(self):
        """The fields that are not at their defaults, short enough for a test's name."""
        lengths = "+".join(f"{queries}x{keys}" for queries, keys in self.lengths[:3])
        if len(self.lengths) > 3:
            lengths += f"+{len(self.lengths) - 3}more"
        changed = [
            f"{field.name}={value}"
            for field in fields(self)[2:]
            if str(value := getattr(self, field.name)) != str(field.default)
        ]
        return "-".join([self.function, *changed, lengths]).replace(" ", "").replace("'", "")


def short_and_long(**fields):
    """The same call on lengths that the interpreter can afford, and on lengths that span several tiles."""
    return [Case(SHORT, **fields), Case(LONG, **fields)]


def decodes(*keys, queries=1):
    return tuple((queries, count) for count in keys)


# A batch for each way in which the Hopper kernels share out their work.
MIXED = Case(((1, 5000), (1, 300), (200, 3000), *decodes(*range(40, 100)), (700, 700)), **PAGED)
EACH_KIND = (
    Case(((300, 300), (77, 477), (513, 1513))),
    Case(((128, 9000), (128, 8000)), options=SPLITS),
    Case(decodes(9000, 30, 4000, 1, 700), **PAGED),
    Case(decodes(300, 500), **PAGED),
    Case(decodes(20_000), **PAGED),
    MIXED,
    Case(((100, 12_000), (100, 7000)), **PAGED),
    Case(decodes(5000, 100, 2000), **MLA),
    Case(decodes(5000, 100, 2000), kv_dtype=FP8, scale=0.09, **MLA),
    Case(((1, 3000), (90, 2500), (1, 40)), head_dim=512, group=8, **PAGED),
    Case(decodes(9000, 30, 4000, queries=6), **PAGED),
    Case(decodes(5000, 100, 2000, queries=2), **MLA),  # too many rows for the narrow kernel
)
