"""Warms up the sample config, makes a real call, checks it against float32 and prints the times."""

import subprocess
import sys
import time
from collections.abc import Callable
from itertools import accumulate, pairwise
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention

import jitattn

CONFIG = Path(__file__).parents[1] / "examples" / "warmup.toml"
HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
LARGEST_ERROR = 0.01  # relative; bfloat16 itself gives about 0.002


def warm_up(on_gpu: bool) -> None:
    arch = "{}.{}".format(*torch.cuda.get_device_capability()) if on_gpu else "sm_90a"
    subprocess.run([sys.executable, "-m", "jitattn", "warmup", "--config", CONFIG, "--arch", arch], check=True)


def seconds_of(call: Callable[[], torch.Tensor], repeats: int) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        out = call()
    out[0, 0, 0].item()  # waits for the GPU
    return (time.perf_counter() - began) / repeats


def in_float32(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    heads_first = (tensor.float().transpose(0, 1) for tensor in (q, k, v))
    return scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True).transpose(0, 1)


def main() -> int:
    on_gpu = torch.cuda.is_available()
    if not on_gpu or torch.cuda.get_device_capability() >= (8, 0):  # older GPUs have no kernels to build
        warm_up(on_gpu)

    device, lengths = ("cuda", (4096, 1000, 3000, 17)) if on_gpu else ("cpu", (512, 100, 300, 17))
    starts = [0, *accumulate(lengths)]
    q, k, v = (
        torch.randn(starts[-1], heads, HEAD_DIM, dtype=torch.bfloat16, device=device)
        for heads in (HEADS, KV_HEADS, KV_HEADS)
    )
    offsets = torch.tensor(starts, dtype=torch.int32, device=device)
    arguments = (q, k, v, offsets, offsets, max(lengths), max(lengths))

    def call() -> torch.Tensor:
        return jitattn.flash_attn_varlen_func(*arguments, causal=True)

    first, later = seconds_of(call, 1), seconds_of(call, 100 if on_gpu else 3)
    want = torch.cat([in_float32(q[a:b], k[a:b], v[a:b]) for a, b in pairwise(starts)])
    error = float((call().float() - want).norm() / want.norm())
    flops = sum(2 * n * (n + 1) for n in lengths) * HEADS * HEAD_DIM

    print(f"\nCausal attention over requests of {lengths} tokens")
    print(f"  device       {torch.cuda.get_device_name() if on_gpu else 'CPU'}")
    print(f"  backend      {jitattn.explain(jitattn.flash_attn_varlen_func, *arguments, causal=True).backend}")
    print(f"  first call   {first * 1e3:.1f} ms, compiling {jitattn.stats()['compiled']} kernels")
    print(f"  later calls  {later * 1e3:.3f} ms, {flops / later / 1e12:.3g} TFLOP/s")
    print(f"  error        {error:.4f} against float32: {'ok' if error < LARGEST_ERROR else 'WRONG'}")
    return 0 if error < LARGEST_ERROR else 1


if __name__ == "__main__":
    sys.exit(main())
