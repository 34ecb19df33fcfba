"""FlashInfer's layouts of keys and values, as views with the tokens before the heads."""

from typing import Any, TypeAlias

from torch import Tensor

from jitattn.api.wrappers.plan import Names

PagedCache: TypeAlias = Tensor | tuple[Tensor, Tensor]

PAGED_NAMES = Names(k="paged_kv_cache's K", v="paged_kv_cache's V")


def paged_views(cache: Any, heads_first: bool) -> tuple[Any, ...]:
    """Pages of one token may come without their axis."""
    if type(cache) is not tuple and isinstance(cache, Tensor):  # the first test is much quicker to fail
        shape = cache.shape
        if len(shape) == 5 and shape[1] == 2:
            return (cache.transpose(2, 3) if heads_first else cache).unbind(1)
        if len(shape) == 4 and shape[1] == 2:
            return cache.unsqueeze(2).unbind(1)
        inner = "heads, page_size" if heads_first else "page_size, heads"
        raise ValueError(f"paged_kv_cache has shape {tuple(shape)}, but must be (pages, 2, {inner}, dim), or a pair.")
    try:
        k, v = cache
        rank = k.dim()
        if rank == 4 and not heads_first:
            return k, v
        if rank == v.dim() == 4:
            return k.transpose(1, 2), v.transpose(1, 2)
        return (k.unsqueeze(1), v.unsqueeze(1)) if rank == v.dim() == 3 else (k, v)  # a run refuses other ranks
    except (AttributeError, TypeError, ValueError):
        raise TypeError(
            f"paged_kv_cache has type {type(cache).__name__}, but must be a tensor or a pair of them."
        ) from None


def ragged_views(k: Any, v: Any) -> tuple[Any, ...]:
    """From (heads, tokens, dim). Anything else is left for the run to refuse."""
    return tuple(each.transpose(0, 1) if isinstance(each, Tensor) and each.ndim == 3 else each for each in (k, v))
