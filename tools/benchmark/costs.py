"""What jitattn costs beside its kernels' time: starting, the host's part of a call, memory and disk."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention

import jitattn
from jitattn.bench.timing import HOST_CALLS, host_time, medians

CALLS = 10 * HOST_CALLS


def _draw(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def _indices(*values: int) -> torch.Tensor:
    return torch.tensor(values, device="cuda", dtype=torch.int32)


def _first_call(cache: str, must_compile: bool) -> float:
    script = Path(__file__).with_name("first_call.py")
    environment = os.environ | {"JITATTN_CACHE_DIR": cache}
    report = json.loads(subprocess.check_output([sys.executable, script], env=environment))
    if bool(report["compiled"]) != must_compile:
        raise RuntimeError(f"the first call compiled {report['compiled']} kernels")
    return float(report["seconds"])


def starting() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        cold = _first_call(cache, must_compile=True)
        cached = _first_call(cache, must_compile=False)
        largest = max(path.stat().st_size for path in Path(cache).rglob("*") if path.is_file())
    return {"first call, empty cache (s)": cold, "first call, cached (s)": cached, "one kernel (KB)": largest / 1e3}


def calling() -> dict[str, float]:
    q, k, v = _draw(1, 128, 32, 128), _draw(1, 128, 8, 128), _draw(1, 128, 8, 128)
    heads_first = [t.transpose(1, 2) for t in (q, k, v)]
    packed, starts = [t[0] for t in (q, k, v)], _indices(0, 50, 128)
    token, new = _draw(2, 1, 32, 128), _draw(2, 1, 8, 128)
    pages = _draw(16, 16, 8, 128), _draw(16, 16, 8, 128)
    cache = {"cache_seqlens": _indices(50, 100), "page_table": _indices(*range(16)).view(2, 8), "causal": True}
    repeated: dict[str, Callable[[], object]] = {
        "SDPA": lambda: scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True),
        "dense": lambda: jitattn.flash_attn_func(q, k, v, causal=True),
        "ragged": lambda: jitattn.flash_attn_varlen_func(*packed, starts, starts, 78, 78, causal=True),
        "paged decode": lambda: jitattn.flash_attn_with_kvcache(token, *pages, **cache),
        "paged decode with append": lambda: jitattn.flash_attn_with_kvcache(token, *pages, new, new, **cache),
    }
    for call in repeated.values():
        call()
    rounds = {
        f"host, {name} (us)": functools.partial(host_time, [call] * HOST_CALLS, "cuda")
        for name, call in repeated.items()
    }
    times = medians(rounds, rounds=41, rest=0)

    longest = 128 + CALLS
    pools = _draw(longest, 32, 128), _draw(longest, 8, 128), _draw(longest, 8, 128)
    unseen = [
        functools.partial(jitattn.flash_attn_varlen_func, *(t[:n] for t in pools), starts, starts, 78, 78, causal=True)
        for n in range(longest, 128, -1)
    ]
    return times | {"host, ragged with new shapes (us)": host_time(unseen, "cuda")}


def memory() -> dict[str, float]:
    """What torch allocates beyond the result. The launcher's counters take 0.26 MB more, once a device."""
    q, kv, starts = _draw(16384, 32, 128), _draw(16384, 8, 128), _indices(0, 5000, 16384)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = jitattn.flash_attn_varlen_func(q, kv, kv, starts, starts, 11384, 11384, causal=True)
    return {
        "GPU memory beyond a prefill's result (MB)": (torch.cuda.max_memory_allocated() - before - out.nbytes) / 1e6
    }


def measure(wheel: Path | None) -> dict[str, float]:
    return starting() | calling() | memory() | ({"wheel (KB)": wheel.stat().st_size / 1e3} if wheel else {})
