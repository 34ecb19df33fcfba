"""Measure what jitattn costs beside its kernels: importing, a first call, host time, memory and disk."""

import argparse
import functools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import jitattn
from tools.benchmark import first_call, host
from tools.benchmark.run import Figure, Run

NEW_SHAPES = 10 * host.CALLS
SDPA_NEW_SHAPES = 20  # where torch picks cuDNN, each shape builds a plan


def starting(device: str) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as cache:
        cold, *cached = (host.in_new_process(first_call.measure, cache, device) for _ in range(4))
        largest = max((path.stat().st_size for path in Path(cache).rglob("*.kernel")), default=0)
    seconds = {event: statistics.median(each[event] for each in cached) for event in cold}
    yield Figure("import jitattn", seconds["package"] * 1e3, "ms")
    yield Figure("from jitattn import flash_attn_varlen_func", seconds["function"] * 1e3, "ms")
    failure = "" if cold["compiled"] or device == "cpu" else "it compiled nothing"
    yield Figure("import and first call, empty cache", cold["result"], "s", failure=failure)
    failure = "it compiled" if any(each["compiled"] for each in cached) else ""
    yield Figure("import and first call, cached", seconds["result"], "s", failure=failure)
    if largest:
        yield Figure("one kernel", largest / 1e3, "KB")


def _draw(*shape: int) -> Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def _indices(*values: int) -> Tensor:
    return torch.tensor(values, device="cuda", dtype=torch.int32)


def _sdpa(*packed: Tensor) -> Callable[[], object]:
    q, k, v = (tensor[None].transpose(1, 2) for tensor in packed)
    return functools.partial(scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True)


def calling() -> Iterator[Figure]:
    """Each beside SDPA's time for a repeated call."""
    pools, starts = [_draw(128 + NEW_SHAPES, heads, 128) for heads in (32, 8, 8)], _indices(0, 50, 128)
    packed, *unseen = ([pool[:tokens] for pool in pools] for tokens in (128, *range(len(pools[0]), 128, -1)))
    dense, token, new = [tensor[None] for tensor in packed], _draw(2, 1, 32, 128), _draw(2, 1, 8, 128)
    k, v, table = _draw(16, 16, 8, 128), _draw(16, 16, 8, 128), _indices(*range(16)).view(2, 8)
    decode = functools.partial(jitattn.flash_attn_with_kvcache, token, k, v, page_table=table, causal=True)
    lengths = _indices(50, 100)

    def ragged(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], object]:
        return functools.partial(jitattn.flash_attn_varlen_func, q, k, v, starts, starts, 78, 78, causal=True)

    repeated: dict[str, Callable[[], object]] = {
        "SDPA": _sdpa(*packed),
        "dense": functools.partial(jitattn.flash_attn_func, dense[0], dense[1], dense[2], causal=True),
        "ragged": ragged(*packed),
        "paged decode": functools.partial(decode, cache_seqlens=lengths),
        "paged decode with append": functools.partial(decode, new, new, cache_seqlens=lengths),
    }
    us = host.repeated_times(repeated, "cuda")
    us["ragged, new shape"] = host.time_of([ragged(*each) for each in unseen], "cuda")
    us["SDPA, new shape"] = host.time_of([_sdpa(*each) for each in unseen[:SDPA_NEW_SHAPES]], "cuda")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        us["SDPA held to FlashAttention-2, new shape"] = host.time_of([_sdpa(*each) for each in unseen], "cuda")
    return (Figure(f"host, {name}", value, baseline=us["SDPA"]) for name, value in us.items())


def memory() -> Figure:
    """What torch allocates beyond the result. The launcher's counters are not in it."""
    q, kv, starts = _draw(16384, 32, 128), _draw(16384, 8, 128), _indices(0, 5000, 16384)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = jitattn.flash_attn_varlen_func(q, kv, kv, starts, starts, 11384, 11384, causal=True)
    beyond = torch.cuda.max_memory_allocated() - before - out.nbytes
    return Figure("GPU memory beyond a prefill's result", beyond / 1e6, "MB")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--wheel", type=Path, metavar="FILE", help="a built wheel, to report its size")


def main(run: Run) -> None:
    if wheel := run.options.wheel:
        run.report([Figure("wheel", wheel.stat().st_size / 1e3, "KB")])
    run.report(starting(run.device))
    if run.device == "cuda":
        run.report([*calling(), memory()])
