"""Attention over the paged cache of continuous batching. Nothing here waits for the GPU.

A batch is one packed row. Layers of full attention read their pages in place. A sliding layer's cache is a ring, in
which new keys replace some that the same step needs, so transformers gathers those keys first.
"""

from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from jitattn.api.flash import flash_attn_varlen_func, flash_attn_with_kvcache
from jitattn.integrations.transformers.kernels import num_splits

# Earlier releases pad a batch with a request that has queries but no keys, and so no place in the cache.
READS_IN_PLACE = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 17)

# The keyword under which a layer's `Step` travels from the cache to the attention function.
STEP = "jitattn_step"


class Pages(NamedTuple):
    keys: Tensor  # (pages, page_size, heads, dim)
    values: Tensor
    table: Tensor
    overlap: bool = False  # the two are views of the same memory, and only the table keeps them apart


class Step(NamedTuple):
    """What one layer attends to."""

    key: Tensor  # (1, heads, tokens, dim). With `pages` the new ones, which are not written yet, and otherwise all.
    value: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_k: int
    window: int | None  # counts the query's own token
    pages: Pages | None = None


def step_of_allocator(cache: Any, key: Tensor, value: Tensor, layer: int, keywords: dict[str, Any]) -> Step:
    """For the releases whose cache has an allocator for each kind of layer."""
    allocator = cache.layer_to_allocator[layer]
    offsets, longest = (keywords[name][allocator.layer_type] for name in ("cu_seq_lens_k", "max_length_k"))
    window = allocator.sliding_window if allocator.layer_type == "sliding_attention" else None
    if allocator.supports_block_table and _has_cached_keys(keywords, allocator.index):
        keys, values = allocator.get_cache_for_block_table(layer)
        pages = Pages(keys, values, _table(keywords, allocator.index, offsets, keys.shape[1]), overlap=True)
        return Step(key, value, offsets, longest, window, pages)
    indices = (keywords[name][allocator.index] for name in ("read_index", "write_index"))
    key, value = allocator.update(key[0].transpose(0, 1), value[0].transpose(0, 1), layer, *indices)
    return Step(key.transpose(0, 1)[None], value.transpose(0, 1)[None], offsets, longest, window)


def _step_of_group(cache: Any, key: Tensor, value: Tensor, layer: int, keywords: dict[str, Any]) -> Step:
    """For the earlier ones, whose cache has groups of layers."""
    group, place = cache.layer_index_to_group_indices[layer]
    window = None if cache.sliding_windows[layer] == 1 else cache.sliding_windows[layer]
    offsets, longest = keywords["cu_seq_lens_k"], keywords["max_seqlen_k"]
    if isinstance(offsets, dict):
        kind = "sliding_attention" if window else "full_attention"
        offsets, longest = offsets[kind], longest[kind]
    if window and not READS_IN_PLACE:
        raise NotImplementedError(
            f"The model has sliding layers, but transformers is {transformers.__version__}. Early releases read the "
            "wrong keys from their paged cache once the window is full. Install 5.17 or later, or use generate."
        )
    if not READS_IN_PLACE:
        offsets = offsets.cummax(0).values  # those of the padding are 0
    elif not window and _has_cached_keys(keywords, group):
        keys, values = (x[place].unflatten(0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache))
        pages = Pages(keys, values, _table(keywords, group, offsets, cache.block_size))
        return Step(key, value, offsets, longest, window, pages)
    key, value = cache.update(key, value, layer, keywords["read_index"], keywords["write_index"])
    return Step(key.transpose(0, 1)[None], value.transpose(0, 1)[None], offsets, longest, window)


def _has_cached_keys(keywords: dict[str, Any], group: int) -> bool:
    return keywords.get("block_table") is not None or keywords["read_index"][group].numel() > 0


def _table(keywords: dict[str, Any], group: int, offsets: Tensor, page_size: int) -> Tensor:
    """transformers has a table only where every request decodes. Otherwise it lists the slot of each key."""
    if (tables := keywords.get("block_table")) is not None:
        return tables[group]  # type: ignore[no-any-return]
    slots: Tensor = keywords["read_index"][group]
    # As wide as all requests together: a CUDA graph would freeze the length of the longest.
    firsts = offsets[:-1, None] + torch.arange(0, len(slots), page_size, device=slots.device)
    return (slots[firsts.clamp_(max=len(slots) - 1)] // page_size).int()


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], keywords: dict[str, Any]
) -> Tensor:
    """Takes (1, heads, tokens, dim), and returns (1, tokens, heads, dim)."""
    step = keywords.get(STEP)
    if step is None:
        if (cache := keywords.get("cache")) is None:
            raise NotImplementedError(
                f"{type(module).__name__} does not keep its keys in the paged cache, so jitattn cannot serve it under "
                "continuous batching. Use generate."
            )
        find = step_of_allocator if hasattr(cache, "layer_to_allocator") else _step_of_group
        step = find(cache, key, value, module.layer_idx, keywords)
        key, value = step.key, step.value
    elif step.pages and (key is not step.key or value is not step.value):
        raise NotImplementedError(
            f"{type(module).__name__} changes its keys or values after it has cached them, but jitattn reads the "
            "paged cache in place. Use generate, or attn_implementation='sdpa'."
        )

    q, k, v = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    longest = keywords.get("max_length_q", keywords.get("max_seqlen_q"))
    run = _run_outside_graph if step.pages and step.pages.overlap and torch.compiler.is_compiling() else _run
    return run(q, k, v, keywords["cu_seq_lens_q"], longest, step, options)


def _run(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: Any, step: Step, options: dict[str, Any]) -> Tensor:
    out = q.new_zeros(*q.shape[:-1], v.shape[-1])  # tokens that only pad the batch are not written
    options = options | {"window_size": (step.window - 1 if step.window else -1, 0), "out": out}
    options["num_splits"] = num_splits(step.pages is not None or len(q) < len(k), q, k, v)
    if step.pages is None:
        flash_attn_varlen_func(q, k, v, offsets, step.cu_seqlens_k, longest, step.max_seqlen_k, **options)
    else:
        keys, values, table, _ = step.pages
        options |= {"cu_seqlens_q": offsets, "cu_seqlens_k_new": offsets, "max_seqlen_q": longest}
        cached = (step.cu_seqlens_k - offsets).diff()
        flash_attn_with_kvcache(q, keys, values, k, v, cache_seqlens=cached, page_table=table, **options)
    return out[None]


_run_outside_graph = torch.compiler.disable(  # type: ignore[no-untyped-call]
    _run, reason="a graph cannot write to overlapping views of the paged cache"
)
