"""Code that only some targets use: fp8 in software, and older GPUs' kernels, run on a newer one through their PTX."""

import dataclasses

import pytest
import torch

import jitattn
from tests.attention import test_sparse
from tests.support.backends import INTERPRETER, TRITON, on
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

on_triton = pytest.mark.parametrize(
    "backend", [pytest.param(each, id=each.id, marks=each.marks) for each in (INTERPRETER, TRITON)], indirect=True
)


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


def assert_upcasts_every_code(device):
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(torch.float8_e4m3fn).view(1, 1, 2, 128)
    zeros = torch.zeros(codes.shape, dtype=torch.bfloat16, device=device)
    out = jitattn.flash_attn_func(zeros, zeros.to(codes.dtype), codes)
    torch.testing.assert_close(out.float(), codes.float(), rtol=0, atol=0, equal_nan=True)


@on_triton
def test_every_fp8_code_is_upcast_exactly(backend):
    assert_upcasts_every_code(backend.device)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [TRITON], ids=["triton"], indirect=True)
def test_every_fp8_code_is_upcast_exactly_in_software(backend):
    run_as("sm_80")
    assert_upcasts_every_code("cuda")


@on_triton
def test_rotated_fp8_keys_round_to_nearest_even_and_saturate(backend):
    """Keys of 1 and a sine of 0 turn into the cosines: every value of e4m3, every tie, and their neighbours."""
    exact = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (exact[1:] + exact[:-1]) / 2
    positive = torch.cat([exact, ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1])])
    values = torch.cat([positive, torch.tensor([1e-30, 449, 464, 480, 1e9, torch.inf, torch.nan])])
    cos = torch.cat([values, -values]).view(16, 64).to(backend.device)
    ones = torch.ones(1, 16, 1, 128, device=backend.device).to(torch.float8_e4m3fn)
    k_cache, v_cache = ones.clone(), ones.clone()

    jitattn.flash_attn_with_kvcache(
        ones, k_cache, v_cache, ones, ones, rotary_cos=cos, rotary_sin=torch.zeros_like(cos), cache_seqlens=0
    )

    expected = cos.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    torch.testing.assert_close(k_cache.float()[0, :, 0, ::2], expected, rtol=0, atol=0, equal_nan=True)
