"""Every code of e4m3 is read and written exactly, also by the software that stands in for missing instructions."""

import torch

import jitattn
from tests.families.test_triton_targets import run_as
from tests.support.backends import CUDA, EMULATED_SM80, INTERPRETER, TRITON, on


def assert_upcasts_every_code(device):
    """A prefill and a decode upcast in different places."""
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(torch.float8_e4m3fn).view(1, 1, 2, 128)
    zeros = torch.zeros(codes.shape, dtype=torch.bfloat16, device=device)
    for function in (jitattn.flash_attn_func, jitattn.flash_attn_with_kvcache):
        out = function(zeros, zeros.to(codes.dtype), codes)
        torch.testing.assert_close(out.float(), codes.float(), rtol=0, atol=0, equal_nan=True)


@on(INTERPRETER, TRITON, CUDA)
def test_every_fp8_code_is_upcast_exactly(backend):
    assert_upcasts_every_code(backend.device)


@on(TRITON, CUDA)
def test_every_fp8_code_is_upcast_exactly_in_software(backend):
    run_as("sm_80")
    assert_upcasts_every_code("cuda")


@on(INTERPRETER, TRITON, CUDA, EMULATED_SM80)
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
