"""One query for each request, over a paged cache."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from jitattn import settings
from jitattn.api.call import PAGED_DECODE, Options, Tensors
from jitattn.api.dispatch import dispatch, key_of, remember, select
from jitattn.api.operators import trace
from jitattn.api.options import count
from jitattn.errors import JitAttnError


def paged_decode(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    out: Tensor,
    *,
    scale: float,
    max_seq_len: int,
) -> Tensor:
    """Attention of `query`, (batch, heads, dim), over each request's first `seq_lens` keys. Fills and returns `out`."""
    tensors = _tensors(query, key_cache, value_cache, block_table, seq_lens, _one_token("out", out))
    options = Options(PAGED_DECODE, scale, num_splits=0, max_seqlen_k=max_seq_len)
    if is_compiling():
        trace(tensors, options)
    else:
        dispatch(tensors, options)
    return out


def refusal(
    query: Any, key_cache: Any, value_cache: Any, block_table: Any, seq_lens: Any, max_seq_len: Any
) -> str | None:
    """The error that `paged_decode` would raise. Every layer asks at every step, so approvals are remembered."""
    key, _ = key_of((query, key_cache, value_cache, block_table, seq_lens), ())
    approved = _approved()
    try:
        if key not in approved:
            select(_tensors(query, key_cache, value_cache, block_table, seq_lens, None), Options(PAGED_DECODE))
            remember(approved, key, None)
        capacity = block_table.shape[1] * key_cache.shape[1]
        if not 0 < count("max_seq_len", max_seq_len) <= capacity:
            return f"max_seq_len is {max_seq_len}, but must be from 1 to the {capacity} keys that block_table holds."
    except (TypeError, ValueError, JitAttnError) as error:
        return str(error)
    return None


@settings.remembered
def _approved() -> dict[int | None, None]:
    return {}


def _tensors(query: Tensor, k: Tensor, v: Tensor, block_table: Tensor, seq_lens: Tensor, out: Tensor | None) -> Tensors:
    if block_table is None or seq_lens is None:
        raise TypeError(f"{'block_table' if block_table is None else 'seq_lens'} is None, but must be a torch.Tensor.")
    return Tensors(_one_token("query", query), k, v, out, seqused_k=seq_lens, page_table=block_table)


def _one_token(name: str, tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} has type {type(tensor).__name__}, but must be a torch.Tensor.")
    if tensor.ndim != 3:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must be (batch, heads, dim).")
    return tensor.unsqueeze(1)
