"""One query for each request, over a paged cache."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from jitattn.api.decode_shapes import one_token
from jitattn.core.errors import JitAttnError
from jitattn.core.problem import Call
from jitattn.core.scalars import count
from jitattn.dispatch.lookup import dispatch, key_of, recall, remember, select
from jitattn.dispatch.operators import trace
from jitattn.dispatch.prepared import PreparedCall
from jitattn.dispatch.spellings import PAGED_DECODE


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
    call = _call(query, key_cache, value_cache, block_table, seq_lens)
    call.update(out=one_token("out", out), softmax_scale=scale, num_splits=0, max_seqlen_k=max_seq_len)
    (trace if is_compiling() else dispatch)(call)
    return out


def refusal(
    query: Any, key_cache: Any, value_cache: Any, block_table: Any, seq_lens: Any, max_seq_len: Any
) -> str | None:
    """The error that `paged_decode` would raise. Every layer asks at every step, so approvals are remembered."""
    key = key_of(query, key_cache, value_cache, block_table, seq_lens, PAGED_DECODE)
    try:
        if recall(key, {}) is None:
            select(_call(query, key_cache, value_cache, block_table, seq_lens))
            remember(key, PreparedCall())
        capacity = block_table.shape[1] * key_cache.shape[1]
        if not 0 < count("max_seq_len", max_seq_len) <= capacity:
            return f"max_seq_len is {max_seq_len}, but must be from 1 to the {capacity} keys that block_table holds."
    except (TypeError, ValueError, JitAttnError) as error:
        return str(error)
    return None


def _call(query: Tensor, k: Tensor, v: Tensor, block_table: Tensor, seq_lens: Tensor) -> Call:
    if block_table is None or seq_lens is None:
        raise TypeError(f"{'block_table' if block_table is None else 'seq_lens'} is None, but must be a torch.Tensor.")
    q = one_token("query", query)
    return {"entry": PAGED_DECODE, "q": q, "k": k, "v": v, "seqused_k": seq_lens, "page_table": block_table}
