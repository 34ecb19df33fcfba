"""Reading keys from a cache: pages, rows, left padding, splits, and the decode call."""

from dataclasses import replace

import torch

from tests.support.backends import COMPILED, for_cases
from tests.support.call import prepare
from tests.support.case import FP8, LONG, MLA, PAGED, SHORT, Case, decodes, short_and_long
from tests.support.check import assert_same_bits, check, verify
from tests.support.requests import draw_requests


@for_cases(
    Case(lengths, "kvcache", page_size=page_size)
    for page_size in (0, 1, 3, 16, 19, 256)
    for lengths in (SHORT, LONG, decodes(300, 1, 0, 256, 257, 1500))
)
def test_page_sizes(backend, case):
    check(case, backend.device)


@for_cases(
    Case(((90, 1100), (40, 641)), "kvcache", kv_heads=1, page_size=page_size, **fields)
    for page_size in (1, 8, 24, 48, 100, 136, 384)
    for fields in ({"options": (("num_splits", 1),)}, {"window": (500, 0)})
)
def test_blocks_of_keys_that_straddle_pages(backend, case):
    check(case, backend.device)


@for_cases(
    Case(decodes(257, 30), "kvcache", kv_heads=kv_heads, group=heads // kv_heads, packed_q=False)
    for heads, kv_heads in [(40, 8), (24, 4), (28, 4), (64, 4), (71, 1), (128, 1), (3, 3), (2, 1)]
)
def test_decoding_with_any_ratio_of_heads(backend, case):
    check(case, backend.device)


@for_cases(
    [
        *(Case(decodes(70, 0, 9, queries=queries), packed_q=False, **PAGED) for queries in (1, 2, 5)),
        *(Case(decodes(3000, 17, 900, queries=queries), packed_q=False, **PAGED) for queries in (1, 2, 4, 5, 17, 130)),
        Case(decodes(*range(0, 900, 3)), **PAGED),
        Case(((1, 2000), (700, 1500), *decodes(*range(1, 1500, 37)), (0, 0), (4, 3000), (130, 130)), **PAGED),
        *short_and_long(total_q=700, capacity=5000, max_seqlen="inflated", **PAGED),
        *short_and_long(max_seqlen="absent", lse=False, out=False, **PAGED),
        *short_and_long(dtype="float16", causal=False, **PAGED),
        *short_and_long(dtype="float32", **PAGED),
        *short_and_long(head_dim=64, group=8, window=(127, 0), sinks="bfloat16", **PAGED),
        *short_and_long(head_dim=256, group=2, softcap=50.0, **PAGED),
        *short_and_long(head_dim=80, group=1, alibi="per_request", **PAGED),
        Case(decodes(0, 5), "kvcache"),
        Case(decodes(0, 0), sinks="float32", **PAGED),
    ]
)
def test_the_batches_of_a_server(backend, case):
    check(case, backend.device)


@for_cases(
    case
    for packed_k in (True, False)
    for case in short_and_long(page_size=16, packed_k=packed_k, spare_q=int(packed_k), spare_k=40)
)
def test_the_varlen_function_honours_a_page_table(backend, case):
    check(case, backend.device)


@for_cases(
    Case(lengths, "kvcache", page_size=page_size, **mask)
    for page_size in (1, 16)
    for mask in ({"window": (20, 0)}, {"window": (150, 3), "causal": False}, {"chunk": 48})
    for lengths in (((1, 200), (3, 70)), LONG, decodes(4000, 21, 22, 149, 1000))
)
def test_pages_left_of_a_window_are_never_followed(backend, case):
    check(case, backend.device)


@for_cases(
    (
        Case(decodes(5000, 100, 2000), window=(left, 0), **MLA | {"page_size": page_size})
        for page_size in (5, 256)
        for left in (-1, 100)
    ),
    COMPILED,
)
def test_mla_follows_only_the_pages_that_it_needs(backend, case):
    check(case, backend.device)


@for_cases(
    case
    for page_size in (0, 16)
    for fields in (
        {"batch_idx": True},
        {"leftpad": (0, 3, 16, 133, 7)},
        {"batch_idx": True, "leftpad": (37, 130, 1), "window": (12, 0), "alibi": "per_request"},
        {"leftpad": (5, 70), "chunk": 16},
    )
    for case in short_and_long(function="kvcache", page_size=page_size, **fields)
)
def test_cache_rows_and_left_padding(backend, case):
    check(case, backend.device)


@for_cases(Case(((2, 40), (1, 33), (3, 16)), "kvcache", page_size=size) for size in (0, 16))
def test_requests_may_share_a_row_and_its_pages(backend, case):
    first, *others = draw_requests(case, backend.device)
    prefixes = [replace(each, k=first.k[: len(each.k)], v=first.v[: len(each.v)]) for each in others]
    call = prepare(case, backend.device, [first, *prefixes])
    verify(call, call.run(cache_batch_idx=torch.zeros_like(call.arguments["cache_seqlens"])))


@for_cases(Case(decodes(48, 48, 48, queries=2), "kvcache", page_size=size, packed_q=False) for size in (0, 16))
def test_cache_seqlens_as_an_int_or_absent(backend, case):
    full, roomy = prepare(case, backend.device), prepare(replace(case, spare_k=20), backend.device)
    verify(full, full.run(cache_seqlens=None))
    verify(roomy, roomy.run(cache_seqlens=48))


@for_cases(
    case
    for views in ("sliced", "heads_first", "halves", "side_by_side", "misaligned", "spaced")
    for page_size in (0, 16)
    for case in (
        Case(((3, 40), (1, 9)), "kvcache", page_size=page_size, views=views, appended=(3, 1)),
        Case(LONG, "kvcache", page_size=page_size, views=views),
        Case(decodes(900, 31), "kvcache", page_size=page_size, views=views, packed_q=False),
    )
)
def test_views_of_a_cache(backend, case):
    check(case, backend.device)


@for_cases(Case(decodes(1, 13), "kvcache", page_size=size, capacity=256) for size in (0, 4, 128))
def test_unused_slots_change_no_bit(backend, case):
    call = prepare(case, backend.device)
    with_zeros, *others = (
        check(replace(case, poison=poison), backend.device) for poison in (0.0, torch.nan, torch.inf)
    )
    for rows in others:
        assert_same_bits(call, rows, with_zeros)


@for_cases(
    Case(lengths, kv_heads=1, options=(("num_splits", splits),), **PAGED, **fields)
    for lengths, counts in [(decodes(600, 3, 0), (0, 3)), (((1, 9000), (2, 1), (1, 0), (3, 2500)), (-1, 1, 2, 7, 1000))]
    for splits in counts
    for fields in (
        {},
        {"sinks": "float32"},
        {"window": (300, 0), "sinks": "bfloat16"},
        {"profile": "first", "peak": 200},
        {"profile": "rising", "peak": 40},
    )
)
def test_split_keys(backend, case):
    check(case, backend.device)


@for_cases(
    Case(lengths, kv_heads=1, **PAGED | fields)
    for lengths in (((70, 3000),), ((33, 5000), (1, 1500), (0, 9), (20, 1025), (18, 3)))
    for fields in (
        {},
        {"dtype": "float16", "causal": False},
        {"head_dim": 64, "window": (2000, 0), "sinks": "float32"},
        {"head_dim": 256, "softcap": 50.0},
        {"head_dim": 72, "alibi": "per_head"},
        {"dtype": FP8, "descales": "per_head"},
        {"score_mod": "relative", "mask_mod": "documents"},
        {"score_mod": "sigmoid", "softmax": False, "lse": False},
        {"page_size": 1, "leftpad": (5, 0)},
        {"chunk": 1490},
        {"function": "varlen", "page_size": 0, "options": (("num_splits", 0),)},
        *({"profile": profile, "peak": 200} for profile in ("first", "middle", "last", "rising")),
    )
)
def test_a_short_prefill_over_long_keys(backend, case):
    check(case, backend.device)


@for_cases(
    Case(lengths, options=(option,), **fields)
    for fields in ({}, PAGED)
    for option in (("pack_gqa", True), ("pack_gqa", False), ("sm_margin", 8), ("sm_margin", 1000), ("num_splits", 4))
    for lengths in (((3, 9),), LONG)
)
def test_hints_change_nothing_beyond_rounding(backend, case):
    check(case, backend.device)


@for_cases([Case(**PAGED)])
def test_arguments_that_are_ignored(backend, case):
    call = prepare(case, backend.device)
    garbage = torch.full((len(case.lengths) + 1,), 2**30, dtype=torch.int32, device=backend.device)
    verify(call, call.run(cu_seqlens_k_new=garbage, scheduler_metadata=garbage, attention_chunk=None, ver=3))


@for_cases(
    Case(lengths, "decode", page_size=16, causal=False, **fields)
    for lengths in (decodes(70, 1, 0, 16), decodes(1024, 1025, 5000, 3))
    for fields in ({}, {"dtype": "float16", "scale": 0.05}, {"views": "halves", "capacity": 6000})
)
def test_paged_decode(backend, case):
    check(case, backend.device)
