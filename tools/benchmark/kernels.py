"""Time the fixed cases beside the peers."""

import random
from typing import Any

from jitattn.bench.cases import Case
from tools.benchmark import race
from tools.benchmark.run import Run


def skewed(count: int, median: int, seed: float) -> tuple[int, ...]:
    rng = random.Random(seed)
    return tuple(min(32768, max(8, int(median * rng.lognormvariate(0, 1)))) for _ in range(count))


def prefill(name: str, lens: tuple[int, ...], **rest: Any) -> Case:
    return Case(name, lens, lens, **rest)


MHA: dict[str, Any] = {"heads": 16, "kv_heads": 16}
MLA: dict[str, Any] = {"kv_heads": 1, "dim": 64, "dim_v": 512, "page": 64, "mla": True}
CASES = [
    prefill("full-d128-8k", (8192,) * 2, causal=False, **MHA),
    prefill("causal-d128-8k", (8192,) * 2, **MHA),
    prefill("causal-d128-1k", (1024,) * 16, **MHA),
    prefill("causal-d64-8k", (8192,) * 2, heads=32, kv_heads=32, dim=64, dim_v=64),
    prefill("causal-d256-8k", (8192,) * 2, heads=8, kv_heads=8, dim=256, dim_v=256),
    prefill("causal-d192v128-8k", (8192,) * 2, dim=192, **MHA),
    prefill("causal-fp8-8k", (8192,) * 2, fp8=True, **MHA),
    prefill("ragged-gqa", skewed(16, 600, 1)),
    prefill("window4k-softcap", (8192,) * 2, kv_heads=16, window=4095, softcap=50.0),
    prefill("window128-d64", (8192,) * 2, heads=64, dim=64, dim_v=64, window=127),
    Case("chunked-page16", (512,) * 8, (8192,) * 8, page=16),
    Case("chunked-page1", (512,) * 8, (8192,) * 8, page=1),
    Case("mixed-page16", (2048,) + (1,) * 64, (4096, *skewed(64, 2000, 2)), page=16),
    Case("decode-b64-4k-page16", (1,) * 64, (4096,) * 64, page=16),
    Case("decode-b64-4k-page1", (1,) * 64, (4096,) * 64, page=1),
    Case("decode-b128-skewed", (1,) * 128, skewed(128, 1000, 3), page=16),
    Case("decode-b8-1k", (1,) * 8, (1024,) * 8, page=16),
    Case("decode-b1-1k", (1,), (1024,), page=16),
    Case("decode-b1-32k", (1,), (32768,), page=16),
    Case("decode-spec4-b32-4k", (4,) * 32, (4096,) * 32, page=16),
    Case("decode-fp8-b64-4k", (1,) * 64, (4096,) * 64, page=16, fp8=True),
    Case("mla-h16-b64-4k", (1,) * 64, (4096,) * 64, heads=16, **MLA),
    Case("mla-h128-b64-4k", (1,) * 64, (4096,) * 64, heads=128, **MLA),
]

add_options = race.add_options


def main(run: Run) -> None:
    race.time_all(run, CASES)
