"""Plain causal attention on a CPU: the torch backend's time beside SDPA's, and its memory at a great length.

Run it on an idle machine: python -m tools.cpu_benchmark
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import jitattn

# Batch, tokens, heads, KV heads, head size.
SHAPES = [(16, 128, 12, 12, 64), (4, 512, 12, 12, 64), (1, 1024, 32, 8, 128), (1, 4096, 8, 2, 128)]
TIME_LIMIT = 1.2  # times SDPA's
MEMORY_LIMIT = 10**9  # bytes beyond the inputs


def inputs(dtype: torch.dtype, batch: int, tokens: int, heads: int, kv_heads: int, dim: int) -> list[Tensor]:
    return [torch.randn(batch, tokens, count, dim, dtype=dtype) for count in (heads, kv_heads, kv_heads)]


def contenders(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Callable[[], Tensor]]:
    batch, tokens = q.shape[:2]
    offsets = torch.arange(batch + 1, dtype=torch.int32) * tokens
    qt, kt, vt = (x.transpose(1, 2) for x in (q, k, v))
    qp, kp, vp = (x.flatten(0, 1) for x in (q, k, v))
    return {
        "sdpa": lambda: scaled_dot_product_attention(qt, kt, vt, is_causal=True, enable_gqa=True).transpose(1, 2),
        "dense": lambda: jitattn.flash_attn_func(q, k, v, causal=True),
        "varlen": lambda: jitattn.flash_attn_varlen_func(qp, kp, vp, offsets, offsets, causal=True).view_as(q),
    }


def median_seconds(calls: dict[str, Callable[[], Tensor]], rounds: int) -> dict[str, float]:
    """The calls take turns, so that a change in the machine's speed reaches them all."""
    for call in calls.values():
        torch.testing.assert_close(call(), calls["sdpa"]())
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def bytes_beyond_inputs(tokens: int, heads: int) -> int:
    """The rise of the peak resident size, the result included. Only a fresh process can measure it."""
    q, k, v = inputs(torch.bfloat16, 1, tokens, heads, max(1, heads // 4), 128)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    jitattn.flash_attn_func(q, k, v, causal=True)
    return 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--tokens", type=int, default=32768, help="of the memory measurement")
    parser.add_argument("--heads", type=int, default=32, help="of the memory measurement")
    arguments = parser.parse_args()

    # First, since a child starts with its parent's peak.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        used = pool.apply(bytes_beyond_inputs, (arguments.tokens, arguments.heads))
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"{arguments.tokens} tokens, {arguments.heads} heads of 128, bf16: {used / 1e6:.0f} MB beyond the inputs\n")

    print(f"{'batch, tokens, heads, KV heads, dim':<38}{'dtype':<16}{'SDPA, ms':>9}{'dense':>8}{'varlen':>8}")
    ratios: list[float] = []
    for dtype in (torch.bfloat16, torch.float32):
        for shape in SHAPES:
            seconds = median_seconds(contenders(*inputs(dtype, *shape)), arguments.rounds)
            dense, varlen = seconds["dense"] / seconds["sdpa"], seconds["varlen"] / seconds["sdpa"]
            print(f"{shape!s:<38}{dtype!s:<16}{seconds['sdpa'] * 1e3:>9.1f}{dense:>7.2f}x{varlen:>7.2f}x")
            ratios += dense, varlen
    print(f"\nLimits: {TIME_LIMIT}x SDPA's time, and {MEMORY_LIMIT / 1e6:.0f} MB.")
    return int(max(ratios) > TIME_LIMIT or used > MEMORY_LIMIT)


if __name__ == "__main__":
    raise SystemExit(main())
