"""Decodes of a few short requests, whose splits of the keys are merged through mailboxes."""

from dataclasses import replace

import pytest
import torch

from tests.support.backends import CUDA, EMULATED_CUDA, for_cases
from tests.support.case import FP8, PAGED, Case, decodes
from tests.support.check import check
from tests.support.neighbours import verify_isolation

# Two splits take up to 1,024 keys. Most splits of the shortest request are empty.
KEYS = (1024, 0, 333, 5)
# (queries, group) for 1 to 16 rows a KV head.
ROWS = ((1, 1), (2, 1), (1, 3), (1, 4), (1, 5), (3, 2), (1, 7), (2, 4), (3, 3), (5, 2), (1, 11), (3, 4), (1, 13))
ROWS += ((2, 7), (3, 5), (1, 16))

# On the emulator's 20 SMs the first has 5 splits and the second 2, beside a prefill.
FEW = Case(decodes(*KEYS, queries=4), kv_heads=1, **PAGED)
MIXED = Case(((1, 700), (40, 90), (1, 0), (3, 35)), kv_heads=1, kv_dtype=FP8, **PAGED)


def on_sms(case, count):
    return replace(case, options=(("sm_margin", torch.cuda.get_device_properties(0).multi_processor_count - count),))


@for_cases(
    (
        Case(decodes(*KEYS, queries=queries), group=group, kv_heads=1, head_dim=size, **PAGED)
        for size in (64, 72, 128, 256)
        for queries, group in ROWS
    ),
    (CUDA,),
)
def test_each_number_of_rows_and_of_splits(backend, case):
    """A CTA holds 16 rows, or 8 of the widest heads. The SMs that are left to a call set its splits."""
    rows = case.lengths[0][0] * case.group
    ctas = len(KEYS) * (2 if case.head_dim == 256 and rows > 8 else 1)
    for splits in range(2, 17):
        check(on_sms(case, splits * ctas), backend.device)


@for_cases(
    (Case(decodes(9000, queries=queries), kv_heads=heads, **PAGED) for queries, heads in ((1, 8), (4, 8), (1, 32))),
    (CUDA,),
)
def test_a_lone_request_that_fills_the_gpu_has_long_splits(backend, case):
    check(on_sms(case, 128), backend.device)


@pytest.mark.parametrize("sms", [16, 24, 40, 64])
@for_cases([MIXED, replace(MIXED, head_dim=256), replace(MIXED, head_dim=80, sinks="float32")], (CUDA,))
def test_splits_in_a_mixed_batch(backend, case, sms):
    """Over fp8, even a few decodes get half of the SMs, which makes 2, 3, 5 and 8 splits."""
    check(on_sms(case, sms), backend.device)


@for_cases([FEW, MIXED], (CUDA, EMULATED_CUDA))
def test_nan_is_neither_taken_for_an_empty_mailbox_nor_passed_on(backend, case):
    check(case, backend.device)
    verify_isolation(case, backend.device, 0, "v", torch.nan)
    verify_isolation(case, backend.device, 0, "q", torch.nan)
