"""Streams, threads and a second GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from tests.support.backends import COMPILED, NATIVE, ON_GPU, for_cases, served_on_this_gpu
from tests.support.call import prepare
from tests.support.case import EACH_KIND, LONG, Case, decodes
from tests.support.check import assert_same_bits, check, verify, verify_rows
from tests.support.graphs import delay, verify_side_by_side
from tests.support.processes import in_a_new_process

PREFILL = Case(LONG)
DECODE = Case(decodes(5000, 3, 700), "kvcache", page_size=16, appended=(1,), rotary_dim=64)


@for_cases([PREFILL, DECODE], ON_GPU)
def test_a_call_runs_on_the_current_stream(backend, case):
    want = check(case, backend.device)
    call = prepare(case, backend.device)
    q, queries = call.arguments["q"], call.arguments["q"].clone()
    stream, results = torch.cuda.Stream(), []
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(100):
            q.fill_(torch.nan)
            call.arguments["out"].fill_(torch.nan)
            delay(1)
            q.copy_(queries)
            results.append(call.rows_of(call.run()))
    stream.synchronize()
    assert_same_bits(call, results[0], want)
    assert torch.stack([(out == want[0]).all() for out, _ in results]).all()


@for_cases([PREFILL, DECODE], COMPILED)
def test_streams_do_not_disturb_each_other(backend, case):
    calls = [prepare(replace(case, seed=seed), backend.device) for seed in range(3)]
    calls[0].run()
    verify_side_by_side(calls, [call.run for call in calls])


@for_cases([Case(), DECODE], NATIVE)
def test_threads_that_make_their_first_call_together(backend, case):
    """With `out` and no `lse`, torch may have done nothing that gives these threads a CUDA context."""
    calls = [prepare(replace(case, seed=seed, lse=False), backend.device) for seed in range(6)]
    barrier = threading.Barrier(len(calls))

    def repeat(call):
        barrier.wait()
        return [call.run() for _ in range(10)][-1]

    with ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(repeat, calls))
    for call, result in zip(calls, results, strict=True):
        verify(call, result)


def start_cold_on_streams(device):
    calls = [
        prepare(replace(case, seed=seed, out=False), device)
        for case in served_on_this_gpu(EACH_KIND)
        for seed in (0, 1)
    ]
    barrier = threading.Barrier(len(calls))

    def repeat(call):
        with torch.cuda.stream(torch.cuda.Stream()):
            barrier.wait()
            return [call.run() for _ in range(20)]

    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(repeat, calls))
    torch.cuda.synchronize()
    for call, each in zip(calls, results, strict=True):
        first, *others = map(call.rows_of, each)
        verify_rows(call, *first)
        for rows in others:
            assert_same_bits(call, rows, first)


@for_cases([PREFILL], COMPILED)
def test_threads_on_their_own_streams_make_the_first_calls_of_a_process(backend, case):
    in_a_new_process("spawn", start_cold_on_streams, backend.device)


@for_cases([PREFILL, DECODE], ON_GPU)
def test_a_gpu_that_is_not_the_current_one(backend, case):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    first, second = ([part.cpu() for part in check(case, device)] for device in ("cuda:0", "cuda:1"))
    assert torch.cuda.current_device() == 0
    call = prepare(case, "cuda:0")
    assert_same_bits(call, second, first)
    with pytest.raises((TypeError, ValueError), match="cuda:1"):
        call.run(k=call.arguments["k"].to("cuda:1"))
