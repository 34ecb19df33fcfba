"""With `num_splits=1`, a token has the same bits however its prompt is cut, stored and batched."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from tests.support.backends import COMPILED, EMULATED, EMULATED_CUDA, EMULATED_HOPPER, EMULATED_SM86, for_cases
from tests.support.call import prepare
from tests.support.case import FP8, MLA, PAGED, Case
from tests.support.check import assert_same_bits, verify_rows
from tests.support.requests import draw_requests

PACKED = {"function": "varlen", "page_size": 0}
STORES = (PAGED, PACKED, PAGED | {"page_size": 1}, PAGED | {"page_size": 0}, PAGED | {"page_size": 256})
UNEVEN = 16.0  # as a gain, it stands for queries of very different sizes


def prompt(tokens, **fields):
    return Case(((tokens, tokens),), **{"kv_heads": 1, "options": (("num_splits", 1),), **fields, **PACKED})


def draw_prompt(case, device, rng):
    (request,) = draw_requests(case, device)
    if case.q_gain != UNEVEN:
        return request
    # Neighbours then outgrow their row max at different blocks, and some have huge logits.
    gains = [1 / 16, 1 / 4, 1, 1, 4, *[2.0**22] * (case.dtype == "bfloat16")]
    return replace(
        request, q=request.q * torch.tensor(rng.choices(gains, k=len(request.q)), device=device)[:, None, None]
    )


def piece(request, first, end):
    qv = None if request.qv is None else request.qv[first:end]
    return replace(request, q=request.q[first:end], qv=qv, k=request.k[:end], v=request.v[:end])


def batches(tokens, rng, count):
    """A chunked prefill, then decodes, drafts and a mix, as each request's first token and the one after its last."""
    yield list(pairwise([0, *sorted(rng.sample(range(1, tokens), count)), tokens]))
    for lengths in ([1], [rng.randint(2, 8)], [1, 3, 17, 70]):
        ends = rng.sample(range(1, tokens + 1), count)
        yield [(max(end - rng.choice(lengths), 0), end) for end in ends]


def compare_cuts(case, device, stores, count, **changes):
    rng = random.Random(str(case))
    request = draw_prompt(case, device, rng)
    call = prepare(case, device, [request])
    whole = call.rows_of(call.run())
    if case.q_gain != UNEVEN:
        verify_rows(call, *whole)
    for store in stores:
        for cuts in batches(len(request.q), rng, count):
            rng.shuffle(cuts)
            call = prepare(replace(case, **store), device, [piece(request, *cut) for cut in cuts])
            wanted = [torch.cat([part[first:end] for first, end in cuts]) for part in whole]
            assert_same_bits(call, call.rows_of(call.run(**changes)), wanted)


KINDS = [
    {},
    {"dtype": "float16"},
    {"window": (127, 0), "head_dim": 64, "group": 8, "sinks": "bfloat16"},
    {"window": (300, 0), "group": 1, "dtype": "float16"},
    {"window": (511, 0), "head_dim": 256, "group": 2, "softcap": 50.0},
    {"window": (40, 0), "group": 7},
    {"chunk": 200, "group": 5},
    {"group": 7, "sinks": "float32"},
    {"softcap": 30.0, "group": 2},
    {"head_dim": 64, "dtype": "float16", "group": 1},
    {"head_dim": 192, "head_dim_v": 128, "group": 1},
    {"head_dim": 72, "alibi": "per_head"},
    {"kv_dtype": FP8, "descales": "scalar", "window": (333, 0)},
    {"head_dim": 512, "group": 8, "window": (150, 0)},
    {"score_mod": "relative"},
]


@for_cases(
    [
        *(prompt(1300, **fields, q_gain=gain) for fields in KINDS for gain in (1.0, UNEVEN)),
        prompt(1300, dtype=FP8, descales="scalar", q_gain=8.0),
        prompt(1300, profile="rising", peak=200.0),
        prompt(1300, profile="rising", peak=200.0, dtype="float16"),
        prompt(9000, q_gain=UNEVEN, dtype="float16"),
        prompt(700, **MLA, q_gain=UNEVEN),
        prompt(700, **MLA, window=(100, 0)),
        prompt(700, **MLA, kv_dtype=FP8, descales="scalar", q_gain=8.0),
    ],
    (*COMPILED, *EMULATED),
)
def test_a_token_has_the_same_bits_wherever_its_prompt_is_cut(backend, case):
    compare_cuts(case, backend.device, STORES, 12)


@for_cases(
    [
        prompt(400, group=1, window=(150, 0), q_gain=UNEVEN, dtype="float16"),
        prompt(400, group=1, q_gain=UNEVEN),
    ],
    (EMULATED_CUDA, EMULATED_SM86, EMULATED_HOPPER),
    where=lambda backend, case: backend is EMULATED_CUDA or case.window[0] > 0,
)
def test_the_same_in_the_emulator(backend, case):
    compare_cuts(case, backend.device, [PAGED], 3)


@for_cases([prompt(1300, kv_heads=2)], COMPILED)
def test_splitting_the_keys_does_change_bits(backend, case):
    with pytest.raises(AssertionError, match="values are wrong"):
        compare_cuts(case, backend.device, [PAGED], 12, num_splits=0)


@for_cases(
    [prompt(700, **fields, q_gain=gain) for fields in KINDS[:5] for gain in (1.0, UNEVEN)],
    COMPILED,
)
@pytest.mark.parametrize("function", ["dense", "varlen"])
def test_training_has_the_bits_of_decoding(backend, case, function):
    request = draw_prompt(case, backend.device, random.Random(0))
    training = prepare(replace(case, function=function, out=False), backend.device, [request])
    for name in "qkv":
        training.arguments[name].requires_grad_()
    out, lse = training.rows_of(training.run())
    assert out.requires_grad

    tokens = range(0, 700, 13)
    decoding = prepare(replace(case, **PAGED), backend.device, [piece(request, each, each + 1) for each in tokens])
    assert_same_bits(decoding, decoding.rows_of(decoding.run()), (out.detach()[::13], lse.detach()[::13]))
