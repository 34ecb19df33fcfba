"""Hopper's backward kernels give right gradients in the emulator.

It runs one CTA at a time, so a tile that waited for any but an earlier one would show as a loop that does not end.
"""

import pytest

from tests.support.backends import EMULATED_CUDA, for_cases
from tests.support.case import Case
from tests.support.gradients import backward_family, check_gradients

RAGGED = ((260, 260), (1, 140), (0, 50), (70, 200), (130, 70), (2, 0))
ONE_SM = ("sm_margin", 1000)  # which leaves each tile a whole group of heads
DETERMINISTIC = ("deterministic", True)


@for_cases(
    [
        Case(RAGGED, kv_heads=1, group=2, sinks="float32", total_q=500, options=(ONE_SM,)),
        Case(RAGGED, kv_heads=1, group=2, options=(DETERMINISTIC,)),
        Case(RAGGED, kv_heads=1, group=2, head_dim=64, window=(100, 20), alibi="per_head", options=(DETERMINISTIC,)),
        Case(RAGGED, kv_heads=1, group=1, head_dim=256, softcap=5.0, dtype="float16", causal=False),
        Case(RAGGED, kv_heads=1, group=2, head_dim=192, head_dim_v=128, chunk=100, spare_q=3, spare_k=5),
        Case(RAGGED, "kvcache", kv_heads=1, group=2, leftpad=(3, 0, 70), scale=-0.1),
        Case(RAGGED, kv_heads=1, group=2, head_dim=160, head_dim_v=128, options=(ONE_SM, DETERMINISTIC)),
        Case(((200, 200),) * 3, "dense", kv_heads=3, group=1, head_dim=40, softcap=3.0, options=(ONE_SM,)),
        Case(RAGGED, kv_heads=1, group=2, score_mod="full_bias", mask_mod="stripes", causal=False, sinks="float32"),
        Case(RAGGED, kv_heads=1, group=1, score_mod="buried", lse=False, head_dim=64, window=(100, 0)),
        Case(RAGGED, kv_heads=1, group=2, score_mod="relative", mask_mod="documents", softcap=20.0, alibi="per_head"),
        Case(RAGGED, kv_heads=1, group=1, mask_mod="prefix", causal=False, alibi="per_head"),
        Case(tuple((1 + 7 * i % 20, 53 * i % 290) for i in range(40)), kv_heads=1, group=1, options=(ONE_SM,)),
    ],
    (EMULATED_CUDA,),
)
@pytest.mark.sampled(every=13)
def test_gradients(backend, case):
    assert backward_family(case, backend.device) == "sm90/backward"
    check_gradients(case, backend.device)
