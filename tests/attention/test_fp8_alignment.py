"""fp8 heads such as those of 40 and 72 channels, which start at multiples of 8 bytes and not of 16."""

import pytest
import torch

import jitattn
from tests.support.backends import EMULATED_AMPERE, EMULATED_HOPPER, INTERPRETER, TORCH, TRITON, for_cases
from tests.support.case import FP8, LONG, PAGED, Case, decodes
from tests.support.check import check
from tests.support.small_calls import randn

# With an odd number of heads, every stride is an odd multiple of 8 too.
ODD = {"kv_heads": 1, "group": 3, "descales": "per_head"}
FORMATS = [{"kv_dtype": FP8, "head_dim": 72}, {"dtype": FP8, "head_dim": 40}]
APPENDING = {"function": "kvcache", "page_size": 3, "appended": (3, 1), "rotary_dim": 32}


@for_cases(
    (
        Case(lengths, **ODD | formats | fields)
        for formats in [*FORMATS, {"dtype": FP8, "head_dim": 64, "head_dim_v": 72}]
        for lengths, fields in [
            (((19, 19), (1, 70)), APPENDING),
            (((5, 9), (1, 20)), {"views": "misaligned"}),
            (LONG, {"kv_heads": 3}),
            (LONG, APPENDING | {"views": "side_by_side"}),
            (decodes(5000, 1, 300), PAGED | {"sinks": "float32"}),
            (decodes(700, 33, queries=2), {"function": "kvcache", "views": "sliced", "appended": (2,)}),
        ]
    ),
    (TORCH, INTERPRETER, TRITON),
)
def test_prefill_decode_and_append(backend, case):
    check(case, backend.device)


@pytest.mark.exhaustive
@for_cases(
    (Case(lengths, **ODD | formats | APPENDING) for formats in FORMATS for lengths in (LONG, decodes(700, 33))),
    (EMULATED_AMPERE, EMULATED_HOPPER),
)
def test_no_access_is_misaligned(backend, case):
    check(case, backend.device)


def test_a_cache_may_start_at_8_bytes_but_not_at_4(pretend):
    pretend()
    q, memory = randn(1, 1, 1, 72), torch.zeros(8 + 5 * 72, dtype=torch.float8_e4m3fn)
    at_8, at_4 = (memory[start : start + 5 * 72].view(1, 5, 1, 72) for start in (8, 4))
    assert jitattn.explain(jitattn.flash_attn_with_kvcache, q, at_8, at_8).family == "triton/attention"
    with pytest.raises(ValueError, match=r"k_cache starts 4 bytes past .* aligned to 8 bytes"):
        jitattn.flash_attn_with_kvcache(q, at_4, at_8)
