"""Each family of kernels gives right results in the emulator, and the emulator notices a broken one."""

import dataclasses
import functools

import pytest

from jitattn.compiler import render
from tests.emulator import device
from tests.support.backends import (
    EMULATED_AMPERE,
    EMULATED_CUDA,
    EMULATED_HOPPER,
    EMULATED_SM80,
    EMULATED_SM86,
    for_cases,
)
from tests.support.case import FP8, LONG, MLA, PAGED, Case, decodes
from tests.support.check import check

RAGGED = ((300, 300), (1, 777), (0, 50), (150, 530))
SPLIT = ((70, 3000), (1, 1500), (20, 200))
UNEVEN = ((40, 200),) * 3 + ((100, 6000), (1, 50), (33, 2500))
DECODES = decodes(3000, 0, 17, 600, queries=2)
EXTENDED = {"score_mod": "relative", "mask_mod": "documents", **PAGED}
SPARSE = Case(((130, 9000), (40, 70)), blocks="per_head", block_size=(64, 256), kv_heads=1, group=2)


@for_cases(
    [
        Case(LONG, sinks="bfloat16"),
        Case(LONG, head_dim=64, window=(100, 0), alibi="per_head"),
        Case(LONG, dtype=FP8, descales="per_head"),
        Case(SPLIT, head_dim=72, kv_heads=1, **PAGED),  # its last box is narrow
        Case(LONG, "kvcache", page_size=1, leftpad=(5, 0)),
        Case(SPLIT, kv_heads=1, sinks="float32", **PAGED),
        Case(((128, 5400),) * 2 + ((128, 130),), kv_heads=1, **PAGED),  # two waves of splits, and some are empty
        Case(UNEVEN, kv_heads=1, group=6, **PAGED),  # long tiles are split, and rows are spare
        Case(DECODES, **PAGED),
        Case(((70, 300), *decodes(*range(0, 200, 20))), **PAGED),  # enough decodes for a launch of their own
        Case(decodes(900), **PAGED),
        Case(((7, 2200), (2, 70)), kv_heads=1, **PAGED),
        Case(DECODES, kv_dtype=FP8, descales="per_head", **PAGED),
        Case(DECODES, **MLA),
        Case(decodes(600, 0, 17, 100), **MLA),  # on the narrow kernel
        Case(DECODES, dtype=FP8, descales="per_head", **MLA),
        Case(((20, 1100), (3, 70)), head_dim=512, kv_heads=1, **PAGED),
        Case(RAGGED, appended=(1, 1, 0, 2), rotary_dim=64, views="misaligned", **EXTENDED),  # with copies of q and out
        SPARSE,
    ],
    (EMULATED_CUDA,),
)
def test_cuda(backend, case):
    check(case, backend.device)


@pytest.mark.exhaustive
@for_cases(
    [
        Case(LONG, profile="rising", peak=200.0),
        Case(LONG, appended=(3, 1), rotary_dim=64, **PAGED),
        Case(RAGGED, **EXTENDED),
        Case(((96, 1100),) * 7, kv_heads=1, options=(("num_splits", 0),)),  # a whole wave, and then splits
        Case(decodes(5000, queries=3), **PAGED),
        Case(LONG, "kvcache", page_size=24),
        Case(LONG, head_dim=256, softcap=5.0, dtype="float16", causal=False),
        Case(DECODES, head_dim=512, **PAGED),
        Case(RAGGED, score_mod="sigmoid", softmax=False, lse=False, **PAGED),
    ],
    (EMULATED_CUDA,),
)
def test_cuda_in_further_cases(backend, case):
    check(case, backend.device)


@for_cases(
    [
        Case(LONG, sinks="bfloat16", group=7, kv_heads=1),
        Case(UNEVEN, kv_heads=1, **PAGED),
        Case(SPLIT, kv_heads=1, kv_dtype=FP8, descales="per_head", **PAGED),
        Case(RAGGED, head_dim=72, window=(100, 0), alibi="per_head", kv_heads=1),
        Case(LONG, "kvcache", head_dim=256, softcap=5.0, dtype="float16", page_size=3, leftpad=(5, 0), kv_heads=1),
        Case(LONG, head_dim=64, dtype=FP8, descales="per_head", kv_heads=1),
        Case(decodes(900), **PAGED),
        Case(DECODES, **PAGED),
        Case(RAGGED, **EXTENDED),
        SPARSE,
    ],
    (EMULATED_SM80, EMULATED_SM86),
)
@pytest.mark.sampled(every=9)
def test_cuda_on_mma_sync(backend, case):
    check(case, backend.device)


@for_cases([Case(DECODES, **EXTENDED), SPARSE], (EMULATED_AMPERE, EMULATED_HOPPER))
@pytest.mark.exhaustive
def test_triton(backend, case):
    check(case, backend.device)


@pytest.mark.parametrize(
    ("header", "old", "new", "complaint"),
    [
        ("sm80/decode/loader.cuh", "<2 * STAGES - 2>", "<2 * STAGES>", "are NaN"),
        ("sm80/decode/loader.cuh", "pool_.row(page, ", "pool_.row(-page, ", "none of the launch's tensors"),
        (
            "sm90/prefill/consumer.cuh",
            "wait_for_block<Values>(shared_.value_pipe, item_ - 1);",
            "",
            "wrong|deadlock|barrier",
        ),
        ("sm90/prefill/consumer.cuh", "release(shared_.value_pipe, item_ - 1, was_issued);", "", "deadlock"),
        ("common/tiles/claims.cuh", "*p.counters = 0;", ";", "counters"),
        ("common/tiles/merge.cuh", "partials[split].slice", "partials[0].slice", "error"),
    ],
)
@for_cases([Case(SPLIT + decodes(*[40] * 17), kv_heads=1, **PAGED)], (EMULATED_CUDA,))  # which takes both kernels
@pytest.mark.sampled(every=3)
def test_a_fault_is_noticed(backend, case, header, old, new, complaint, monkeypatch):
    def broken(recipe):
        source = render(recipe)
        files = {name: text.replace(old, new) if name == header else text for name, text in source.files}
        return dataclasses.replace(source, files=tuple(files.items()))

    monkeypatch.setattr(device, "render", broken)
    monkeypatch.setattr(device.store, "obtain", functools.cache(device.obtain.__wrapped__))
    with pytest.raises(AssertionError, match=complaint):
        check(case, backend.device)
