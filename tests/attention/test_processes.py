"""What only a new process can show: forks, first calls, and a warm-up that leaves nothing to compile."""

import os
from dataclasses import replace

import pytest
import torch

import jitattn
from tests.support.backends import COMPILED, TORCH, for_cases
from tests.support.call import prepare
from tests.support.case import LONG, PAGED, Case, decodes
from tests.support.check import check
from tests.support.graphs import capture, verify_replay
from tests.support.processes import in_a_new_process


def check_and_discard(case, device):
    check(case, device)


def import_and_fork(case, device):
    jitattn.configure()
    assert callable(jitattn.flash_attn_varlen_func)  # which imports all that it needs
    assert not torch.cuda.is_initialized()
    in_a_new_process("fork", check_and_discard, case, device)


@for_cases([Case()], (TORCH, *COMPILED))
def test_a_fork_before_cuda_starts(backend, case):
    in_a_new_process("spawn", import_and_fork, case, backend.device)


def fork_after_cuda_starts(case):
    check(case, "cuda")
    jitattn.configure(backend="torch")
    in_a_new_process("fork", check_and_discard, case, "cpu")
    check(case, "cuda")


@for_cases([Case()], COMPILED)
def test_a_fork_after_cuda_starts_may_use_the_cpu(backend, case):
    in_a_new_process("spawn", fork_after_cuda_starts, case)


def capture_the_first_call(case):
    call = prepare(case, "cuda")
    try:
        graph, result = capture(call)
    except RuntimeError as error:
        assert "warm" in str(error)
        call.run()
        graph, result = capture(call)
    for lengths in (case.lengths, case.lengths[::-1]):
        verify_replay(graph, result, call, replace(case, lengths=lengths))
    return jitattn.stats()["compiled"]


@for_cases([Case(LONG), Case(decodes(5000, 3, 700), **PAGED)], COMPILED)
@pytest.mark.parametrize("on_disk", [False, True])
def test_the_first_call_of_a_process_inside_a_capture(backend, case, on_disk, tmp_path):
    if on_disk:
        check(case, backend.device)
    else:
        os.environ["JITATTN_CACHE_DIR"] = str(tmp_path)
    compiled = in_a_new_process("spawn", capture_the_first_call, case)
    assert (compiled == 0) == on_disk


def warm_up_and_serve(config):
    jitattn.warmup(config)
    jitattn.configure(compile="forbid")
    for queries, requests in [(1, 1), (1, 257), (4, 3), (17, 3), (2000, 1)]:
        check(Case(decodes(*[128 + queries] * requests, queries=queries), appended=(queries,), **PAGED), "cuda")
    for causal in (True, False):
        check(Case(LONG, causal=causal, sinks="bfloat16", lse=causal), "cuda")

    long = Case(decodes(287_000), kv_heads=1, capacity=287_000, **PAGED)
    call = prepare(replace(long, lengths=decodes(128)), "cuda")
    verify_replay(*capture(call), call, long)


@pytest.mark.gpu
def test_nothing_compiles_after_a_warm_up(tmp_path):
    config = tmp_path / "layer.toml"
    config.write_text("page_size = 16\n[[layer]]\nheads = 8\nkv_heads = 2\nhead_dim = 128\n")
    os.environ["JITATTN_CACHE_DIR"] = str(tmp_path / "cache")
    in_a_new_process("spawn", warm_up_and_serve, config)
