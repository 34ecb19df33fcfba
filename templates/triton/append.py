# Writes new keys and values into the cache, and applies the rotary embedding to the keys and the queries.
# The first `key_tiles` programs take keys and values, and the next `query_tiles` take queries.
# ruff: noqa: F821
from collections import namedtuple

import triton
import triton.language as tl

# The tables are float32 if `wide`, and otherwise of their pointers' type. `starts` has each request's first position.
Rotary = namedtuple("Rotary", "cos cos_stride sin sin_stride wide pairs interleaved starts")


@triton.jit
def load_table(table, wide, offsets, wanted):
    if wide:
        entries = tl.load(table.to(tl.pointer_type(tl.float32)) + offsets, wanted, other=0)
    else:
        entries = upcast(tl.load(table + offsets, wanted, other=0))
    return entries


@triton.jit
def rotate(rotary, rows, addresses, wanted, request, steps):
    """`rows`, which came from `addresses`, each at its request's first position plus its step."""
    channels = tl.arange(0, PADDED_DIM)[None, :]
    leads = tl.where(rotary.interleaved != 0, channels % 2 == 0, channels < rotary.pairs)
    pairs = tl.where(rotary.interleaved != 0, channels // 2, tl.where(leads, channels, channels - rotary.pairs))
    distance = tl.where(rotary.interleaved != 0, 1, rotary.pairs)
    rotates = wanted[:, None] & (channels < 2 * rotary.pairs)

    positions = (tl.load(rotary.starts + request) + steps)[:, None]
    cos = load_table(rotary.cos, rotary.wide, positions * rotary.cos_stride + pairs, rotates)
    sin = load_table(rotary.sin, rotary.wide, positions * rotary.sin_stride + pairs, rotates)
    partners = upcast(tl.load(addresses[:, None] + channels + tl.where(leads, distance, -distance), rotates, other=0))
    rotated = upcast(rows) * cos + partners * tl.where(leads, -sin, sin)
    return tl.where(rotates, downcast(rotated, rows.dtype), rows)


@triton.jit
def rows_of_tile(tiling, tile):
    """The request, its first token, and each row's token within the request, its head, and whether it exists."""
    request, first_row = find_tile(tiling, tile, BLOCK_ROWS)
    first_token, token_count = tokens_of(tiling, request)
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    valid = (rows >= 0) & (rows < token_count * tiling.group)
    return request, first_token, rows // tiling.group, rows % tiling.group, valid


@triton.jit
def append(
    k, k_batch_stride, k_token_stride, k_head_stride,
    v, v_batch_stride, v_token_stride, v_head_stride,
    k_cache, k_cache_batch_stride, k_cache_token_stride, k_cache_head_stride,
    v_cache, v_cache_batch_stride, v_cache_token_stride, v_cache_head_stride,
    q, q_batch_stride, q_token_stride, q_head_stride,
    rotated_q, rotated_q_batch_stride, rotated_q_token_stride, rotated_q_head_stride,
    batch, cache_seqlens, new_seqlens, cache_batch_idx,
    page_table, page_table_stride, page_size, page_multiplier, page_shift,
    kv_heads, seqlen_k, cu_seqlens_k_new, key_tiles_per_request, key_tiles,
    heads, seqlen_q, cu_seqlens_q, query_tiles_per_request, query_tiles, queries_advance,
    rotary_cos, rotary_cos_stride, rotary_sin, rotary_sin_stride, rotary_wide, rotary_pairs, rotary_interleaved,
    rotary_seqlens,
):  # fmt: skip
    program = tl.program_id(0)
    key_tiling = Tiling(batch, seqlen_k, cu_seqlens_k_new, kv_heads, key_tiles_per_request)
    if not present(rotary_seqlens):
        rotary_seqlens = cache_seqlens
    rotary = Rotary(
        rotary_cos, rotary_cos_stride, rotary_sin, rotary_sin_stride,
        rotary_wide != 0, rotary_pairs, rotary_interleaved, rotary_seqlens,
    )  # fmt: skip

    if program < batch:
        tl.store(new_seqlens + program, tl.load(cache_seqlens + program) + tokens_of(key_tiling, program)[1])

    if program < key_tiles:
        request, first_token, tokens, row_heads, valid = rows_of_tile(key_tiling, program)
        sources = Strided(k, k_batch_stride, k_token_stride, k_head_stride)
        addresses = row_address(sources, request, first_token + tokens, row_heads)
        keys = load_rows(addresses, valid, HEAD_DIM, PADDED_DIM)
        if present(rotary_cos):
            keys = rotate(rotary, keys, addresses, valid, request, tokens)
        sources = Strided(v, v_batch_stride, v_token_stride, v_head_stride)
        values = load_rows(
            row_address(sources, request, first_token + tokens, row_heads), valid, HEAD_DIM_V, PADDED_DIM_V
        )

        cache_row = load_or(cache_batch_idx, request, request)
        page, in_page = tl.full([BLOCK_ROWS], cache_row, tl.int32), tl.load(cache_seqlens + request) + tokens
        if present(page_table):
            pages = Pages(page_table + cache_row * page_table_stride, page_size, page_multiplier, page_shift)
            page, in_page = find_slots(pages, in_page, valid)
        cache = Strided(k_cache, k_cache_batch_stride, k_cache_token_stride, k_cache_head_stride)
        store_rows(row_address(cache, page, in_page, row_heads), keys, valid, HEAD_DIM)
        cache = Strided(v_cache, v_cache_batch_stride, v_cache_token_stride, v_cache_head_stride)
        store_rows(row_address(cache, page, in_page, row_heads), values, valid, HEAD_DIM_V)
    elif program < key_tiles + query_tiles:
        tiling = Tiling(batch, seqlen_q, cu_seqlens_q, heads, query_tiles_per_request)
        request, first_token, tokens, row_heads, valid = rows_of_tile(tiling, program - key_tiles)
        originals = Strided(q, q_batch_stride, q_token_stride, q_head_stride)
        origins = row_address(originals, request, first_token + tokens, row_heads)
        queries = load_rows(origins, valid, HEAD_DIM, PADDED_DIM)
        queries = rotate(rotary, queries, origins, valid, request, tokens * queries_advance)
        results = Strided(rotated_q, rotated_q_batch_stride, rotated_q_token_stride, rotated_q_head_stride)
        store_rows(row_address(results, request, first_token + tokens, row_heads), queries, valid, HEAD_DIM)
