"""Sparse attention, in which each query token brings the indices of its keys. docs/sparse.md is its guide."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from jitattn.dispatch.operators import trace_sparse
from jitattn.dispatch.sparse import dispatch_sparse
from jitattn.dispatch.spellings import SPARSE


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    head_dim_v: int = 512,
    softmax_scale: float | None = None,
    sinks: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_kv: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    return_max_logits: bool = False,
) -> Any:
    """All heads of `q`, ([batch,] tokens, heads, dim), attend to the slots of `kv` that their token's `indices` name.

    A key's first `head_dim_v` channels are also its value. An index outside the cache, such as -1, is unused.
    Returns `out`, followed by the LSE and then the largest logits if those are asked for. Neither counts the sinks.
    """
    call = {
        "entry": SPARSE, "q": q, "k": kv, "indices": indices, "head_dim_v": head_dim_v, "softmax_scale": softmax_scale,
        "sinks": sinks, "topk_length": topk_length, "extra_k": extra_kv, "extra_indices": extra_indices,
        "extra_topk_length": extra_topk_length, "out": out, "num_splits": num_splits,
        "return_softmax_lse": return_softmax_lse, "return_max_logits": return_max_logits,
    }  # fmt: skip
    out, lse, max_logits = trace_sparse(call) if is_compiling() else dispatch_sparse(call)
    if not return_max_logits:
        return (out, lse) if return_softmax_lse else out
    return (out, lse, max_logits) if return_softmax_lse else (out, max_logits)
