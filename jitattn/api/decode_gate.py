"""Paged decode behind a gate: a server asks whether a step may come here, and otherwise takes its own path."""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from jitattn.api.decode_shapes import one_token
from jitattn.core import settings
from jitattn.core.errors import JitAttnError
from jitattn.core.scalars import count


@functools.cache
def _loaded() -> ModuleType | Exception:
    """The gate must answer even where the launcher does not load, so all that needs it is imported here."""
    try:
        return importlib.import_module("jitattn.api.paged_decode")
    except (ImportError, OSError, RuntimeError) as error:
        return error


def load_error() -> Exception | None:
    """What kept jitattn's launcher from loading, if anything did."""
    loaded = _loaded()
    return loaded if isinstance(loaded, Exception) else None


def is_available() -> bool:
    return load_error() is None


def paged_decode_enabled() -> bool:
    return settings.current().paged_decode != "off"


def paged_decode_required() -> bool:
    """If so, the caller should raise where the gate refuses a decode step, and not fall back."""
    return settings.current().paged_decode == "required"


def paged_decode_refusal(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor | None,
    seq_lens: Tensor,
    max_query_len: int,
    max_seq_len: int,
    dcp_world_size: int,
    use_cascade: bool,
    alibi_slopes: Tensor | None,
    sliding_window: Sequence[int] | None,
    output_scale: Tensor | None = None,
    output_block_scale: Tensor | None = None,
) -> str | None:
    """Why `paged_decode` cannot serve this step, or None if it can. It reads no tensor's contents."""
    if not paged_decode_enabled():
        return "JITATTN_PAGED_DECODE is off."
    if isinstance(decode := _loaded(), Exception):
        return f"jitattn's launcher does not load: {decode}"
    if max_query_len != 1:
        return f"max_query_len is {max_query_len}, but a decode step has one query for each request."
    if dcp_world_size != 1:
        return f"dcp_world_size is {dcp_world_size}, but paged_decode has no context parallelism."
    if use_cascade:
        return "use_cascade is set, but paged_decode has no cascade."
    if sliding_window is not None and sliding_window not in ((-1, -1), [-1, -1]):
        return f"sliding_window is {sliding_window}, but paged_decode takes no window."
    for name, value in (
        ("alibi_slopes", alibi_slopes),
        ("output_scale", output_scale),
        ("output_block_scale", output_block_scale),
    ):
        if value is not None:
            return f"{name} is given, but paged_decode does not take it."
    reason: str | None = decode.refusal(query, key_cache, value_cache, block_table, seq_lens, max_seq_len)
    return reason


@functools.wraps(paged_decode_refusal, assigned=())
def can_use_paged_decode(**step: Any) -> bool:
    """Whether `paged_decode` serves this step. Takes the arguments of `paged_decode_refusal`, which says why not."""
    return paged_decode_refusal(**step) is None


def prewarm_paged_decode(query: Tensor, max_seq_len: int) -> None:
    """Loads the launcher. No workspace needs preparing: each call takes its scratch from torch, under capture too."""
    one_token("query", query)
    count("max_seq_len", max_seq_len)
    if error := load_error():
        raise JitAttnError(f"jitattn's launcher does not load: {error}") from error
