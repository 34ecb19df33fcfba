"""Wide heads whose keys and values are one tensor, which a kernel may then load once."""

from dataclasses import replace

import pytest

from tests.support.backends import EMULATED_AMPERE, EMULATED_HOPPER, INTERPRETER, TRITON, for_cases
from tests.support.call import prepare
from tests.support.case import LONG, PAGED, Case, decodes
from tests.support.check import check, verify
from tests.support.requests import draw_requests

WIDE = {"head_dim": 512, "kv_heads": 1}


@for_cases(
    [
        Case(((2, 70),), sinks="float32", **WIDE, **PAGED),
        Case(decodes(3000, 64, 0, 129), **WIDE, **PAGED),
        Case(decodes(700, 30, queries=2), window=(100, 0), softcap=30.0, dtype="float16", head_dim=320, **PAGED),
        Case(LONG, alibi="per_head", **WIDE),
    ],
    (INTERPRETER, TRITON),
)
def test_one_tensor(backend, case):
    check(replace(case, values_are_keys=True), backend.device)


@pytest.mark.exhaustive
@for_cases([Case(decodes(300, 0, 33), **WIDE, **PAGED)], (EMULATED_AMPERE, EMULATED_HOPPER))
def test_one_tensor_in_the_emulator(backend, case):
    check(replace(case, values_are_keys=True), backend.device)


@for_cases([Case(decodes(3, 3), "dense", head_dim=512)], (INTERPRETER, TRITON))
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_one_address_with_other_strides_is_two_tensors(backend, case, axis):
    """The keys are the first half of a buffer along one axis, and the values every other entry."""
    requests = draw_requests(case, backend.device)
    k = prepare(case, backend.device, requests).arguments["k"]
    size = k.shape[axis]
    buffer = k.repeat_interleave(2, axis).normal_()
    k, v = buffer.narrow(axis, 0, size), buffer.unflatten(axis, (size, 2)).select(axis + 1, 0)
    requests = [replace(each, k=k[row].float(), v=v[row].float()) for row, each in enumerate(requests)]
    call = prepare(case, backend.device, requests)
    verify(call, call.run(k=k, v=v))
