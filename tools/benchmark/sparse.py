"""Time sparse attention beside FlashMLA, both through FlashMLA's functions.

Each token picks its keys at random. With --cpu the cases shrink.
"""

import argparse
import functools
import importlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitattn.bench import contenders, measuring, timing
from jitattn.compat import flash_mla
from tools.benchmark import peers
from tools.benchmark.run import Figure, Run

PAGE = 64


class Sparse(NamedTuple):
    requests: int
    tokens: int  # of each
    heads: int
    keys: int  # of each
    dim: int = 576
    topk: int = 2048
    packed: bool = True  # a decode; otherwise a prefill over bfloat16


CASES = {
    **{f"prefill-h{heads}-4k-of-32k": Sparse(1, 4096, heads, 32768, packed=False) for heads in (64, 128)},
    **{f"decode-h{heads}-b64-q1": Sparse(64, 1, heads, 16384) for heads in (64, 128)},
    **{f"decode-h{heads}-b128-q2": Sparse(128, 2, heads, 16384) for heads in (64, 128)},
    "decode-h128-b2-q1": Sparse(2, 1, 128, 16384),
    "prefill-d512-h64-4k-of-8k": Sparse(1, 4096, 64, 8192, dim=512, topk=640, packed=False),
    "decode-d512-h64-b128-q1": Sparse(128, 1, 64, 8192, dim=512, topk=640),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", default="", metavar="REGEX", type=re.compile, help="only those whose names match")


def packed(kv: Tensor) -> Tensor:
    """With scales of 1. It rounds `kv` to what the cache holds."""
    slots, narrow = len(kv), 512 if kv.shape[1] == 576 else 448
    kv[:, :narrow] = fp8 = kv[:, :narrow].to(torch.float8_e4m3fn)
    fp8, wide = fp8.view(torch.uint8), kv[:, narrow:].contiguous().view(torch.uint8)
    if narrow == 512:
        scales = torch.ones(slots, 4, device=kv.device).view(torch.uint8)
        return torch.cat((fp8, scales, wide), 1).view(-1, PAGE, 1, 656)
    keys = torch.cat((fp8, wide), 1).view(-1, PAGE * 576)
    pages = torch.cat((keys, keys.new_full((len(keys), 576), 127)), 1)  # the exponents, and padding as in a server
    return pages[:, : PAGE * 584].view(-1, PAGE, 1, 584)


def measure(name: str, case: Sparse, libraries: dict[str, Any], device: str) -> Figure:
    rows, scale = case.requests * case.tokens, case.dim**-0.5
    q = 3 * torch.randn(rows, case.heads, case.dim, dtype=torch.bfloat16, device=device)
    kv = torch.randn(case.requests * case.keys, case.dim, dtype=torch.bfloat16, device=device)
    cache = packed(kv).view(torch.float8_e4m3fn) if case.packed else kv[:, None]
    firsts = torch.arange(rows, device=device)[:, None] // case.tokens * case.keys
    draws = (torch.rand(rows, case.keys, device=device) for _ in range(12 if case.packed else 2))
    picks = [(each.topk(case.topk).indices + firsts).int() for each in draws]
    checked = [0, rows // 3, rows - 1]
    seen = kv[picks[0][checked].long()].float()
    wanted = (q[checked].float() @ seen.mT * scale).softmax(-1) @ seen[..., :512]

    def call_of(library: Any) -> Callable[[Tensor], Any]:
        if not case.packed:
            return lambda pick: library.flash_mla_sparse_fwd(q, cache, pick[:, None], scale, use_legacy=True)
        arguments = q.view(case.requests, -1, *q.shape[1:]), cache, None, None, 512, *library.get_mla_metadata(), scale
        return lambda pick: library.flash_mla_with_kvcache(
            *arguments, indices=pick.view(case.requests, -1, case.topk), use_legacy=True
        )

    replays = {}
    for who, library in libraries.items():
        call = call_of(library)
        error = float((call(picks[0])[0].view(rows, case.heads, -1)[checked] - wanted).norm() / wanted.norm())
        if not error < measuring.MOST_ERROR:
            return Figure(name, failure=f"{who} is off float32 by {error:.3g}")
        replays[who] = timing.recorded([functools.partial(call, pick) for pick in picks], device)
    us = timing.medians(replays)
    return Figure(name, us["jitattn"], baseline=us.get("flashmla"))


def main(run: Run) -> None:
    libraries: dict[str, Any] = {"jitattn": flash_mla}
    if reason := peers.absence("flashmla", contenders.arch_of(run.device)):
        print(f"flashmla was not run: {reason}")
    else:
        libraries["flashmla"] = importlib.import_module("flash_mla")
    for name, case in CASES.items():
        if run.options.cases.search(name):
            small = case._replace(requests=min(case.requests, 2), tokens=min(case.tokens, 2), keys=128, topk=16)
            run.report([measure(name, small if run.device == "cpu" else case, libraries, run.device)])
