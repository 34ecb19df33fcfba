"""The two calls of FlashMLA that both servers make for DeepSeek V4. Neither reads more than the output."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from jitattn.aot.layer import Entry, Layer
from jitattn.api.sparse import sparse_attention
from jitattn.integrations.preload import entry_for


def entries(sizes: Iterable[tuple[int, int]]) -> list[Entry]:
    """For each count of heads, with their size."""
    layers = {Layer(heads, 1, dim, dim).but(sparse=True) for heads, dim in sizes}
    return [entry_for(each, torch.bfloat16, torch.float8_e4m3fn, ()) for each in layers]


def decode(*, q: Tensor, k_cache: Tensor, indices: Tensor, out: Tensor | None = None, **call: Any) -> tuple[Any, None]:
    """Over the packed caches: the window's, and that of the compressed keys."""
    options = {name: call[name] for name in ("topk_length", "extra_topk_length", "softmax_scale")}
    options |= {"extra_kv": call["extra_k_cache"], "extra_indices": call["extra_indices_in_kvcache"]}
    return sparse_attention(q, k_cache, indices, sinks=call["attn_sink"], out=out, **options), None


def prefill(*, sm_scale: float, attn_sink: Tensor, d_v: int = 512, **call: Any) -> tuple[Any, None, None]:
    """Over a copy of both at 16 bits."""
    return sparse_attention(**call, head_dim_v=d_v, softmax_scale=sm_scale, sinks=attn_sink), None, None
