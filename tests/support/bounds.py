"""How far a result may be from the reference. The rules for `out` are those of FlashAttention-3's tests."""

from dataclasses import dataclass

import torch

from tests.support.case import FP8
from tests.support.reference import attend
from tests.support.requests import rounded

FLOAT32_TOLERANCE = 1e-4  # there plain PyTorch is the reference itself, so its error sets no bound


@dataclass(frozen=True)
class Expected:
    out: torch.Tensor  # computed in float32, and rounded to the output's dtype
    lse: torch.Tensor
    max_error: float
    mean_error: float
    lse_tolerance: float  # relative and absolute


def expected(case, requests):
    exact = [attend(case, request) for request in requests]
    out, lse = (torch.cat(parts) for parts in zip(*exact, strict=True))
    out = rounded(out, case.out_dtype)
    lse_tolerance = 1e-2 if case.fp8 or case.rotary_dim else 1e-3
    if case.dtype == "float32" or out.numel() == 0:
        return Expected(out, lse, FLOAT32_TOLERANCE, torch.inf, lse_tolerance)

    plain = (torch.cat([attend(case, request, case.out_dtype)[0] for request in requests]) - out).abs()
    rounding = slack(out.to(getattr(torch, case.out_dtype)))
    plain_max, plain_mean, rounding = torch.stack([plain.max(), plain.mean(), rounding]).tolist()
    assert plain_max < torch.inf, "plain PyTorch overflows on this case, which therefore has no bound"
    if case.cached:
        of_max, of_mean = (4, 3) if case.fp8 else (2, 1.5)
        return Expected(out, lse, of_max * plain_max + 1e-5, of_mean * plain_mean, lse_tolerance)
    bound = (3 if case.softcap > 0 else 2) * plain_max + rounding
    return Expected(out, lse, bound, torch.inf, lse_tolerance)


def slack(values):
    """What arithmetic in their dtype does to them."""
    return 2 * (values + 0.3 - 0.3 - values).abs().max().float()


def rotated_key_bound(case, keys):
    """A tolerance, or one unit in the last place."""
    tolerance = 1e-1 if case.key_dtype == FP8 else 1e-3
    last_place = torch.finfo(getattr(torch, case.key_dtype)).eps * keys.abs().log2().floor().exp2()
    return torch.maximum(tolerance * (1 + keys.abs()), last_place)
