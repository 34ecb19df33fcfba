"""A GPU that is shared: with other threads on one stream, among green contexts, and with a kernel that does not end."""

import contextlib
import ctypes
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import jitattn
from jitattn.compiler import nvrtc
from tests.support.backends import COMPILED, for_cases, served_on_this_gpu
from tests.support.call import prepare
from tests.support.case import EACH_KIND, MIXED, PAGED, Case, decodes
from tests.support.check import assert_same_bits, check, verify
from tests.support.gradients import run_backward, verify_gradients
from tests.support.graphs import delay
from tests.support.processes import in_a_new_process

# Like a collective, it holds its SMs until another stream says so. It gives up after four seconds.
HOG = """
extern "C" __global__ void hog(volatile int* flags) {
  for (const long long start = clock64(); !flags[0];) {
    if (clock64() - start > 8'000'000'000) return void(flags[1] = 1);
  }
}
"""


def hammer_one_stream(cases, calls_each=200):
    calls = [prepare(replace(case, lse=False), "cuda") for case in served_on_this_gpu(cases)]
    wanted = [check(call.case, "cuda")[0] for call in calls]
    barrier = threading.Barrier(len(calls))

    def repeat(call):
        outs = torch.full((calls_each, *call.arguments["out"].shape), torch.nan, dtype=torch.bfloat16, device="cuda")
        views = outs.unbind()
        barrier.wait()
        for out in views:
            call.run(out=out)
        return outs

    with ThreadPoolExecutor(len(calls)) as pool:
        for _ in range(4):
            for outs, want in zip(list(pool.map(repeat, calls)), wanted, strict=True):
                assert (outs == want).all()


@pytest.mark.parametrize("cases", [(MIXED,) * 4, (MIXED, EACH_KIND[0]), EACH_KIND], ids=["mixed", "two", "all"])
@for_cases([MIXED], COMPILED)
def test_threads_on_one_stream(backend, case, cases):
    in_a_new_process("spawn", hammer_one_stream, cases)


def run_in_a_green_context(sms, on_its_stream):
    from torch.cuda.green_contexts import GreenContext

    calls = [prepare(case, "cuda") for case in served_on_this_gpu(EACH_KIND)]
    wanted = [check(call.case, "cuda") for call in calls]
    green = GreenContext.create(num_sms=sms, device_id=0)
    torch.cuda.synchronize()
    if on_its_stream:
        torch.cuda.set_stream(green.Stream())
    else:
        green.set_context()
    for call, want in zip(calls, wanted, strict=True):
        q, queries = call.arguments["q"], call.arguments["q"].clone()
        q.fill_(torch.nan)
        delay(10)
        q.copy_(queries)
        assert_same_bits(call, call.rows_of(call.run()), want)
    check(Case(decodes(70), head_dim=64, **PAGED), "cuda")  # which is loaded only now

    # A plan's copy must not overtake the run before it.
    wrapper = jitattn.BatchPrefillWithRaggedKVCacheWrapper(torch.empty(0, device="cuda"))
    q = torch.zeros(1, 1, 128, dtype=torch.bfloat16, device="cuda")
    kv = torch.arange(8, device="cuda").to(q)[:, None, None].repeat(1, 1, 128)
    means = []
    for keys in (8, 2, 4, 6):
        wrapper.plan(torch.tensor([0, 1]), torch.tensor([0, keys]), 1, 1, 128, q_data_type=q.dtype)
        delay(10)
        means.append(wrapper.run(q, kv[:keys], kv[:keys]).flatten()[0])
    assert torch.stack(means).tolist() == [3.5, 0.5, 1.5, 2.5]


@pytest.mark.parametrize(("sms", "on_its_stream"), [(12, False), (16, False), (16, True)])
@for_cases([MIXED], COMPILED)
def test_a_green_context(backend, case, sms, on_its_stream):
    in_a_new_process("spawn", run_in_a_green_context, sms, on_its_stream)


def run_beside_a_hog(cases=EACH_KIND, run=lambda call: call.run(), verify=verify):
    calls, card = [prepare(case, "cuda") for case in served_on_this_gpu(cases)], torch.cuda.get_device_properties(0)
    binary, log = nvrtc._run(HOG, {}, [f"-arch=sm_{card.major}{card.minor}"], "CUBIN")
    assert binary, log
    driver, module, hog = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert not driver.cuModuleLoadData(ctypes.byref(module), binary)
    assert not driver.cuModuleGetFunction(ctypes.byref(hog), module, b"hog")
    assert not driver.cuFuncSetAttribute(hog, 8, card.shared_memory_per_block_optin)
    flags, theirs, ours = torch.zeros(2, dtype=torch.int32, device="cuda"), torch.cuda.Stream(), torch.cuda.Stream()
    address = ctypes.c_void_p(flags.data_ptr())

    def run_all():
        with torch.cuda.stream(ours):
            results = [run(call) for call in calls]
            flags[:1].fill_(1)
        torch.cuda.synchronize()
        return results

    torch.cuda.synchronize()
    run_all()  # loading a kernel and allocating may wait for the whole device
    count = card.multi_processor_count
    for held in (16, count // 2, count * 3 // 4, count - 1):
        if held == count - 1:  # wide heads take a cluster of two SMs
            calls = [call for call in calls if call.case.head_dim <= 256]
        for tensor in (flags, *(call.arguments["out"] for call in calls if call.case.out)):
            tensor.zero_()
        torch.cuda.synchronize()
        sizes = held, 1, 1, 32, 1, 1, card.shared_memory_per_block_optin
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(address))
        assert not driver.cuLaunchKernel(hog, *sizes, ctypes.c_void_p(theirs.cuda_stream), arguments, None)
        time.sleep(0.2)
        results = run_all()
        assert not flags[1], f"with {held} SMs held, a call waited for them"
        for call, result in zip(calls, results, strict=True):
            verify(call, result)


@for_cases([MIXED], COMPILED)
def test_calls_make_progress_on_whatever_is_free(backend, case):
    in_a_new_process("spawn", run_beside_a_hog)


def train_beside_a_hog():
    case = Case(((1500, 1500), (700, 2100)), kv_heads=4, out=False)
    cases = case, replace(case, options=(("deterministic", True),))
    run_beside_a_hog(cases, lambda call: run_backward(call)[1], verify_gradients)


@for_cases([MIXED], COMPILED)
def test_backward_passes_make_progress_on_whatever_is_free(backend, case):
    in_a_new_process("spawn", train_beside_a_hog)


def run_out_of_memory(case):
    call = prepare(replace(case, lse=False), "cuda")
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)  # other tests need the card
    held = []
    for size in (2**21, 4096):  # torch has a pool for each kind
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    with pytest.raises(torch.OutOfMemoryError):
        call.run()
    torch.cuda.set_per_process_memory_fraction(1.0)
    verify(call, call.run())


@for_cases([Case(decodes(9000, 30, 4000), **PAGED)], COMPILED)
def test_a_call_with_no_memory_for_scratch_spoils_no_later_one(backend, case):
    in_a_new_process("spawn", run_out_of_memory, case)
