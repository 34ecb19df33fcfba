"""A server meets new shapes for as long as it runs."""

import ctypes
import gc
import resource
from pathlib import Path

import torch

import jitattn
from tests.support.backends import COMPILED, for_cases
from tests.support.call import prepare
from tests.support.case import PAGED, Case, decodes
from tests.support.check import verify
from tests.support.processes import in_a_new_process

STEPS = 2500  # of two calls each, which overflow the table of 4,096 prepared calls


def held():
    """Resident bytes, bytes on the device, and kernels."""
    torch.cuda.synchronize()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    counts = jitattn.stats()
    return resident, torch.cuda.memory_allocated(), counts["compiled"] + counts["cache"]


def meet_new_shapes(case, device):
    decode = prepare(case, device)
    prefill = prepare(Case(((200, 400),), "dense", lse=False, out=False), device)
    q, k, v = (prefill.arguments[name] for name in "qkv")
    marks = []
    for first in range(0, 3 * STEPS, STEPS):
        for step in range(first, first + STEPS):
            queries, keys = 1 + step % 199, 1 + step % 397  # primes, so that no pair comes twice
            prefill.run(q=q[:, :queries], k=k[:, :keys], v=v[:, :keys])
            decode.run(max_seqlen_k=1 + step * 7 % 20_000)
        marks.append(held())
    for call in (prefill, decode):
        verify(call, call.run())
    return marks


@for_cases([Case(decodes(900, 30, 400), capacity=20_000, out=False, **PAGED)], COMPILED)
def test_new_shapes_take_no_more_memory_and_no_more_kernels(backend, case):
    """In a new process, since a leak could hide in what earlier tests have freed."""
    (resident, *rest), _, (later_resident, *later_rest) = in_a_new_process(
        "spawn", meet_new_shapes, case, backend.device
    )
    assert later_rest == rest
    assert later_resident - resident < 20 * 2**20  # keeping every prepared call would take 30 MiB
