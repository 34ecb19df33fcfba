"""The cases that stand for a model's layers."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from jitattn.aot.layer import DEFAULTS, Entry, Layer
from jitattn.bench.cases import Case
from jitattn.core import log
from jitattn.core.dtypes import FP8, DType
from jitattn.core.errors import InputError

MOST_BATCH, MOST_TOKENS = 2**14, 2**24


class Size(NamedTuple):
    batch: int
    tokens: int

    def __str__(self) -> str:
        return f"{self.batch}x{self.tokens}"


def parse_sizes(option: str, given: Sequence[str]) -> list[Size]:
    """From lists such as `8x1024,32k`. `none` leaves the kind of work out."""
    sizes = []
    for word in (word.strip() for text in given for word in text.split(",")):
        if word.lower() == "none":
            continue
        found = re.fullmatch(r"(?:(\d{1,9}) *x *)?(\d{1,9})(k?)", word, re.IGNORECASE | re.ASCII)
        size = Size(int(found[1] or 1), int(found[2]) * (1024 if found[3] else 1)) if found else Size(0, 0)
        if not (0 < size.batch <= MOST_BATCH and 0 < size.tokens <= MOST_TOKENS):
            raise InputError(
                f"{option} has {word!r}, but takes sizes such as 8x1024 or 32k: a batch of 1 to {MOST_BATCH}, "
                f"times 1 to {MOST_TOKENS} tokens."
            )
        sizes.append(size)
    return sizes


def untimed_traits(layer: Layer) -> list[str]:
    """What a case cannot stand for. Without it, the times would be those of another layer."""
    names = ("sparse", "hooks", "block_mask", "rope", "softmax")
    return [name for name in names if getattr(layer, name) != DEFAULTS[name]]


def _cases(entry: Entry, prefills: Sequence[Size], decodes: Sequence[Size]) -> Iterator[Case]:
    layer = entry.layer
    base = functools.partial(
        Case,
        **{
            name: getattr(layer, name) for name in ("heads", "kv_heads", "causal", "chunk", "softcap", "sinks", "alibi")
        },
        dim=layer.head_dim - layer.head_dim_v if layer.qv else layer.head_dim,
        dim_v=layer.head_dim_v,
        window=layer.window[0],
        lookahead=-1 if layer.causal else layer.window[1],
        fp8=entry.dtype == FP8,
        mla=layer.qv,
        dtype=torch.float16 if entry.dtype == "float16" else torch.bfloat16,
    )
    for size in prefills:
        lengths = (size.tokens,) * size.batch
        yield base(name=f"prefill {size}", q_lens=lengths, kv_lens=lengths)
    if not layer.causal:  # an encoder keeps no cache
        return
    # Keys that no call reads would fill the memory before those that are read outgrow L2. Servers free them too.
    reach = 2 * (layer.chunk or layer.window[0] + 1) or MOST_TOKENS
    fp8 = entry.kv_dtype == FP8
    for size in (Size(batch, min(tokens, reach)) for batch, tokens in decodes):
        for page in entry.page_size or (0,):
            name = f"decode {size}" + f" page{page}" * bool(page) + " fp8" * fp8
            lengths = (size.tokens,) * size.batch
            yield base(name=name, q_lens=(1,) * size.batch, kv_lens=lengths, page=page, fp8=fp8)


def cases_by_layer(
    entries: Iterable[Entry], prefills: Sequence[Size], decodes: Sequence[Size]
) -> dict[tuple[Layer, DType], list[Case]]:
    found: dict[tuple[Layer, DType], list[Case]] = {}
    for entry in entries:
        if traits := untimed_traits(entry.layer):
            log.warn_once(f"The layer ({entry.layer}) is left out, as no case can time its {' or '.join(traits)}.")
            continue
        found.setdefault((entry.layer, entry.dtype), []).extend(_cases(entry, prefills, decodes))
    return {layer: list(dict.fromkeys(cases)) for layer, cases in found.items() if cases}
