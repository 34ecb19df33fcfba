"""Small cases on few kernels. Without torch's caching allocator, the sanitizer knows where each tensor ends:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 pytest -m sanitizer
"""

import pytest

from tests.support.backends import COMPILED, for_cases
from tests.support.case import FP8, MLA, PAGED, Case, decodes
from tests.support.check import check
from tests.support.gradients import check_gradients

RAGGED = ((130, 130), (1, 300), (0, 5), (40, 7), (2, 0))


@pytest.mark.sanitizer
@for_cases(
    [
        Case(RAGGED, sinks="bfloat16"),
        Case(RAGGED, spare_q=1, spare_k=3, views="sliced"),
        Case(((3, 0),)),
        Case(RAGGED, head_dim=64, group=8, window=(50, 0)),
        Case(((67, 201),) * 2, "dense", head_dim=256, kv_heads=1),
        Case(RAGGED, "kvcache", page_size=16, appended=(7, 1), rotary_dim=64, leftpad=(3, 0), batch_idx=True),
        Case(decodes(1500, 0, 17), "kvcache", page_size=16, options=(("num_splits", 3),)),
        Case(decodes(1500, 0, 17), "kvcache", page_size=16, capacity=20_000),
        Case(((70, 3000), (1, 1500)), "kvcache", page_size=16),
        Case(((70, 900), (1, 333)), head_dim=72, window=(100, 0), options=(("num_splits", 1),), **PAGED),
        Case(((70, 900), (1, 333)), "kvcache", page_size=1, window=(100, 0), options=(("num_splits", 1),)),
        Case(((128, 6144),) * 5, kv_heads=4, options=(("num_splits", 0),)),
        Case(((40, 200), (100, 6000), (33, 2500)), "kvcache", page_size=16, kv_heads=1, group=7),
        Case(decodes(1500), "kvcache", page_size=16, capacity=20_000),
        Case(RAGGED, "kvcache", page_size=16, dtype=FP8, descales="per_head"),
        Case(decodes(300, 0, 17), **MLA),
        Case(decodes(300, 0, 17), kv_dtype=FP8, **MLA),
        Case(decodes(300, 0, 17), "kvcache", page_size=16, head_dim=512, group=8),
        Case(decodes(5000), dtype=FP8, **MLA),
        Case(((8, 9000), (3, 70), (0, 5)), "kvcache", page_size=16, group=12),
        Case(RAGGED, "kvcache", page_size=16, head_dim=512, group=8),
        Case(((20, 3000), (9, 1100)), head_dim=320, head_dim_v=392, options=(("num_splits", 0),)),
        Case(RAGGED, "kvcache", page_size=1, head_dim=512, kv_dtype=FP8, values_are_keys=True),
        Case(RAGGED, "kvcache", page_size=16, score_mod="full_bias", mask_mod="documents"),
        Case(RAGGED, blocks="per_head", block_size=(64, 32)),
    ],
    COMPILED,
)
def test_small_cases(backend, case):
    check(case, backend.device)


@pytest.mark.sanitizer
@for_cases(
    [
        Case(RAGGED, sinks="bfloat16", total_q=300),
        Case(RAGGED, spare_q=1, spare_k=3, views="sliced", alibi="per_head"),
        Case(((67, 201),) * 2, "dense", head_dim=256, kv_heads=1, group=2),
        Case(RAGGED, head_dim=192, head_dim_v=128, group=1),
        Case(RAGGED, score_mod="full_bias", mask_mod="documents"),
        Case(RAGGED, head_dim=64, window=(50, 0), options=(("deterministic", True), ("sm_margin", 1000))),
        Case(((130, 130), (1, 300)), blocks="per_head", block_size=(64, 32), score_mod="full_bias"),
    ],
    COMPILED,
)
def test_small_backward_passes(backend, case):
    check_gradients(case, backend.device)
