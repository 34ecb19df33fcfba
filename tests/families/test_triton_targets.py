"""Older GPUs' Triton kernels, run on a newer one under JITATTN_ARCH."""

import dataclasses

import pytest
import torch

import jitattn
from tests.attention import test_sparse
from tests.support.backends import TRITON, on
from tests.support.case import FP8, LONG, Case
from tests.support.check import check
from tests.support.gradients import check_gradients

DECODES = ((1, 700), (2, 3000), (1, 0), (1, 33))
CASES = [
    Case(LONG, sinks="bfloat16"),
    Case(LONG, dtype="float16", head_dim=64, window=(100, 20), alibi="per_head"),
    Case(LONG, head_dim=256, softcap=30.0),
    Case(LONG, "kvcache", dtype=FP8, page_size=3, descales="per_head"),
    Case(DECODES, "kvcache", page_size=16, leftpad=(0, 5)),
    Case(DECODES[:2], "kvcache", kv_dtype=FP8, page_size=16, descales="per_head", appended=(1,), rotary_dim=64),
    Case(DECODES, "kvcache", head_dim=64, head_dim_v=512, qv=True, kv_heads=1, group=16, page_size=64),
    Case(LONG, head_dim=512, kv_heads=1),
    Case(DECODES, "kvcache", head_dim=512, kv_dtype=FP8, page_size=16, descales="per_head"),
    Case(DECODES[:2], "kvcache", head_dim=72, kv_dtype=FP8, kv_heads=1, page_size=3, appended=(1,)),
]


def run_as(arch):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("needs a GPU with the instructions and the shared memory of every older target")
    jitattn.configure(arch=arch)


@on(TRITON)
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_an_older_targets_code_is_right(backend, arch, case):
    run_as(arch)
    check(case, "cuda")


@on(TRITON)
@pytest.mark.parametrize("arch", ["sm_80", "sm_86"])
@pytest.mark.parametrize("case", CASES[:3], ids=str)
def test_an_older_targets_gradients_are_right(backend, arch, case):
    run_as(arch)
    check_gradients(case, "cuda")


@on(TRITON)
@pytest.mark.parametrize("arch", ["sm_80", "sm_86"])
@pytest.mark.parametrize("lengths", [LONG, DECODES], ids=["prefill", "decode"])
def test_an_older_target_reads_keys_as_values(backend, arch, lengths):
    run_as(arch)
    check(Case(lengths, head_dim=512, kv_heads=1, values_are_keys=True), "cuda")


@on(TRITON)
@pytest.mark.parametrize("arch", ["sm_80", "sm_86"])
@pytest.mark.parametrize("case", test_sparse.FORMATS, ids=str)
def test_an_older_targets_sparse_code_is_right(backend, arch, case):
    run_as(arch)
    for splits in (1, 3):
        test_sparse.check(dataclasses.replace(case, num_splits=splits), "cuda")
