"""The launch that writes new tokens into a cache and applies the rotary embedding."""

from jitattn.core.problem import Layout, Problem
from jitattn.families.triton import recipes
from jitattn.families.triton.arguments import count_tiles, paging, strided, target_of
from jitattn.runtime.launch import Launch


def _tiling(layout: Layout | None, batch: int) -> tuple[int, int, int, int]:
    """Tokens, heads, tiles, and tiles of each request."""
    if layout is None:
        return 0, 1, 0, 0
    tokens, heads = layout.shape[-3:-1]
    return tokens, heads, *count_tiles(layout, batch, heads, recipes.APPEND_ROWS)


def launches(problem: Problem) -> tuple[Launch]:
    layouts, cos, sin = problem.layouts, problem.layouts.rotary_cos, problem.layouts.rotary_sin
    seqlen_k, kv_heads, key_tiles, key_tiles_per_request = _tiling(layouts.k, problem.batch)
    seqlen_q, heads, query_tiles, query_tiles_per_request = _tiling(layouts.q, problem.batch)
    arguments = {
        **strided("k", layouts.k),
        **strided("v", layouts.v),
        **strided("k_cache", layouts.k_cache),
        **strided("v_cache", layouts.v_cache),
        **strided("q", layouts.q),
        **strided("rotated_q", getattr(layouts, "rotated_q", None)),
        **paging(layouts.page_table, problem.variant.page_size),
        "batch": problem.batch,
        "kv_heads": kv_heads,
        "seqlen_k": seqlen_k,
        "key_tiles": key_tiles,
        "key_tiles_per_request": key_tiles_per_request,
        "heads": heads,
        "seqlen_q": seqlen_q,
        "query_tiles": query_tiles,
        "query_tiles_per_request": query_tiles_per_request,
        "queries_advance": problem.variant.mask != "full",  # or else each is rotated at the first new key's position
        "rotary_cos_stride": cos.strides[0] if cos else 0,
        "rotary_sin_stride": sin.strides[0] if sin else 0,
        "rotary_wide": cos is not None and cos.dtype == "float32",
        "rotary_pairs": cos.shape[1] if cos else 0,
        "rotary_interleaved": problem.rotary_interleaved,
    }
    # The first `batch` programs also write the new lengths.
    programs = max(key_tiles + query_tiles, problem.batch)
    return (Launch(recipes.append(problem.variant, target_of(problem.device)), (programs, 1, 1), arguments),)
