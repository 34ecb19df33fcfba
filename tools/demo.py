"""Warms up the sample config, calls its kernels and checks them against plain torch. With no GPU they are emulated."""

import contextlib
import functools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import jitattn

ROOT = Path(__file__).parents[1]
CONFIG, CACHE = ROOT / "examples/warmup.toml", ROOT / "build/cache/jitattn"
HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
EMULATED_ARCH = "sm_90a"
MAX_ERROR = 0.01  # relative; bfloat16 itself gives about 0.002


class Batch(NamedTuple):
    name: str
    q_lens: list[int]
    kv_lens: list[int]
    page_size: int = 0


def batches(scale: int) -> list[Batch]:
    lengths = [130 * scale, 17, 40 * scale]
    return [
        Batch("Ragged prefill", lengths, lengths),
        Batch("Chunked prefill, pages of 16", [24 * scale, 1, 9], lengths, 16),
        Batch("Decode, pages of 1", [1, 1, 1], lengths, 1),
    ]


def in_float32(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    causal = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(len(k) - len(q))
    q, k, v = (tensor.float().transpose(0, 1) for tensor in (q, k, v))
    return scaled_dot_product_attention(q, k, v, causal, enable_gqa=True).transpose(0, 1)


def prepare(batch: Batch, device: str) -> tuple[Callable[[], Any], Tensor]:
    """The call, and what it should return."""
    draw = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    indices = functools.partial(torch.tensor, dtype=torch.int32, device=device)
    q, longest = draw(sum(batch.q_lens), HEADS, HEAD_DIM), max(batch.kv_lens)
    keywords: dict[str, Any] = {"causal": True, "max_seqlen_q": max(batch.q_lens)}
    keywords["cu_seqlens_q"] = indices([0, *accumulate(batch.q_lens)])
    if batch.page_size:
        pages = len(batch.kv_lens) * -(-longest // batch.page_size)
        table = torch.randperm(pages, dtype=torch.int32, device=device).view(len(batch.kv_lens), -1)
        k, v = draw(2, pages, batch.page_size, KV_HEADS, HEAD_DIM)
        keys, values = ([x[row].flatten(0, 1)[:n] for row, n in zip(table, batch.kv_lens, strict=True)] for x in (k, v))
        keywords |= {"page_table": table, "cache_seqlens": indices(batch.kv_lens)}
        call = functools.partial(jitattn.flash_attn_with_kvcache, q, k, v, **keywords)
    else:
        k, v = draw(2, sum(batch.kv_lens), KV_HEADS, HEAD_DIM)
        keys, values = (list(torch.split(x, batch.kv_lens)) for x in (k, v))
        keywords |= {"cu_seqlens_k": indices([0, *accumulate(batch.kv_lens)]), "max_seqlen_k": longest}
        call = functools.partial(jitattn.flash_attn_varlen_func, q, k, v, **keywords)
    return call, torch.cat(list(map(in_float32, torch.split(q, batch.q_lens), keys, values)))


def timed(call: Callable[[], Tensor], repeats: int) -> tuple[Tensor, float]:
    began = time.perf_counter()
    for _ in range(repeats):
        out = call()
    out[0, 0, 0].item()  # waits for the GPU
    return out, (time.perf_counter() - began) / repeats


def check(batch: Batch, device: str) -> bool:
    print(f"{batch.name}: {batch.q_lens} queries over {batch.kv_lens} keys", flush=True)
    call, expected = prepare(batch, device)
    out, first = timed(call, 1)
    if device == "cuda":
        print(f"  time    {first * 1e3:.1f} ms for the first call, then {timed(call, 100)[1] * 1e6:.0f} µs")
    error = float((out.float() - expected).norm() / expected.norm())
    print(f"  error   {error:.4f} against plain torch in float32: {'ok' if error < MAX_ERROR else 'WRONG'}")
    return error < MAX_ERROR


@contextlib.contextmanager
def emulated() -> Iterator[None]:
    """The emulator reads PTX, so it compiles a kernel's source again. The key shows that it is the same kernel."""
    from tests.emulator import device

    built = {kernel["key"] for kernel in jitattn.warmup(CONFIG, arch=EMULATED_ARCH, dry_run=True)["kernels"]}
    obtain = device.obtain

    def announced(recipe: Any) -> Any:
        artifact = obtain(recipe)
        if artifact.key not in built:
            raise RuntimeError(f"The warm-up did not build {artifact.name}.")
        print(f"  kernel  {artifact.name}", flush=True)
        return artifact

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(device, "obtain", announced)
        device.install(patches, EMULATED_ARCH)  # type: ignore[no-untyped-call]
        yield


def main() -> int:
    for name in [name for name in os.environ if name.startswith("JITATTN_")]:
        del os.environ[name]
    os.environ |= {"JITATTN_CACHE_DIR": str(CACHE), "JITATTN_HUB": "off"}
    on_gpu = torch.cuda.is_available() and torch.version.hip is None and torch.cuda.get_device_capability() >= (8, 0)
    arch = "{}.{}".format(*torch.cuda.get_device_capability()) if on_gpu else EMULATED_ARCH
    print(f"==> Building the kernels of {CONFIG.relative_to(ROOT)}", flush=True)
    subprocess.run([sys.executable, "-m", "jitattn", "warmup", "--config", CONFIG, "--arch", arch], check=True)

    if on_gpu:
        print(f"==> Calling them on the {torch.cuda.get_device_name()}")
        jitattn.configure(compile="forbid")
        results = [check(batch, "cuda") for batch in batches(scale=32)]
    else:
        print("==> With no supported GPU, running them in a PTX emulator. It is compiled at its first use.")
        with emulated():
            results = [check(batch, "cpu") for batch in batches(scale=1)]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
