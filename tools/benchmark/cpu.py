"""Time causal attention on a CPU beside SDPA, and measure its memory at a great length."""

import argparse
import itertools
import resource
from collections.abc import Iterator

import torch

import jitattn
from jitattn.bench import contenders, measuring
from jitattn.bench.cases import Case
from jitattn.bench.contenders import batched
from jitattn.bench.inputs import Layout
from tools.benchmark import host
from tools.benchmark.run import Figure, Run

# Batch, tokens, heads, KV heads, head size.
SHAPES = [(16, 128, 12, 12, 64), (4, 512, 12, 12, 64), (1, 1024, 32, 8, 128), (1, 4096, 8, 2, 128)]
MAX_RATIO, MAX_MEGABYTES = 1.2, 1000


def dense(case: Case, layout: Layout) -> measuring.Call:
    return lambda x: jitattn.flash_attn_func(batched(case, x.q), batched(case, x.k), batched(case, x.v), causal=True)


def times() -> Iterator[Figure]:
    for dtype, (batch, tokens, heads, kv_heads, dim) in itertools.product((torch.bfloat16, torch.float32), SHAPES):
        name, lengths = f"{batch} x {tokens}, {heads}/{kv_heads} heads of {dim}, {dtype}", (tokens,) * batch
        case = Case(name, lengths, lengths, heads=heads, kv_heads=kv_heads, dim=dim, dim_v=dim, dtype=dtype)
        row = measuring.measure(case, {"sdpa": contenders.sdpa, "dense": dense, "ragged": contenders.jitattn}, "cpu")
        for entry in ("dense", "ragged"):
            failure = row[entry].failed or row["sdpa"].failed or ""
            yield Figure(f"{entry}, {name}", row[entry].us, baseline=row["sdpa"].us, limit=MAX_RATIO, failure=failure)


def megabytes_beyond_inputs(tokens: int, heads: int) -> float:
    """The rise of the peak resident size, the result included."""
    q, k, v = (torch.randn(1, tokens, n, 128, dtype=torch.bfloat16) for n in (heads, *[max(1, heads // 4)] * 2))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    jitattn.flash_attn_func(q, k, v, causal=True)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e6


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=int, default=32768, help="of the memory measurement")
    parser.add_argument("--heads", type=int, default=32, help="of the memory measurement")


def main(run: Run) -> None:
    tokens, heads = run.options.tokens, run.options.heads
    used = host.in_new_process(megabytes_beyond_inputs, tokens, heads)  # first, as it starts with its parent's peak
    run.report([Figure(f"beyond the inputs, {tokens} tokens, {heads} heads of 128", used, "MB", limit=MAX_MEGABYTES)])
    run.report(times())
