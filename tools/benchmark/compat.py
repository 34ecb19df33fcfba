"""Measure jitattn.compat: a cascade over a shared prefix, and what each module adds on the host.

With --cpu the cases shrink, and no limit is judged.
"""

import math
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import jitattn
from jitattn.bench import measuring, timing
from jitattn.bench.cases import PEAKS
from jitattn.compat import flash_attn, flash_attn_interface, flashinfer
from jitattn.compat.torch import scaled_dot_product_attention
from tools.benchmark import host
from tools.benchmark.run import Figure, Run

HEADS, KV_HEADS, DIM, PAGE, DTYPE = 32, 8, 128, 16, torch.bfloat16
LEAST_SPEEDUP, MOST_FLOOR_RATIO, MOST_ADDED_US = 5.0, 1.5, 3.0


def randn(device: str, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=DTYPE, device=device)


def tables(pages: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For requests that each fill a row of `pages`."""
    requests, count = pages.shape
    return torch.arange(requests + 1) * count, pages.flatten(), torch.full((requests,), PAGE)


def cascade(device: str) -> Iterator[Figure]:
    batch, shared, own = (4, 256, 32) if device == "cpu" else (64, 16384, 256)
    order = torch.randperm((shared + batch * own) // PAGE, device=device).int()
    prefix, suffixes = order[None, : shared // PAGE], order[shared // PAGE :].view(batch, -1)
    whole, sizes = torch.cat((prefix.expand(batch, -1), suffixes), 1), (HEADS, KV_HEADS, DIM, PAGE)
    workspace = torch.empty(0, device=device)
    plain = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace)
    plain.plan(*tables(whole), *sizes, q_data_type=DTYPE)
    buffers = [prefix.flatten().clone(), suffixes.flatten().clone()]
    levels = flashinfer.MultiLevelCascadeAttentionWrapper(2, workspace, "NHD", True, paged_kv_indices_buf_arr=buffers)
    indptrs, indices, lasts = zip(tables(prefix), tables(suffixes), strict=True)
    levels.plan([torch.tensor([0, batch]), torch.arange(batch + 1)], indptrs, indices, lasts, *sizes, q_data_type=DTYPE)

    # Peaked scores, so that a level that is left out shows. Each cache is larger than L2.
    q, caches = 3 * randn(device, batch, HEADS, DIM), [randn(device, len(order), 2, PAGE, KV_HEADS, DIM) for _ in "ab"]
    wrappers: dict[str, Any] = {"cascade": levels, "plain": plain}
    checked = [0, batch // 3, batch - 1]
    k, v = caches[0][whole[checked]].float().permute(2, 0, 4, 1, 3, 5).flatten(3, 4)
    scores = q[checked].float().view(3, KV_HEADS, -1, DIM) @ k.mT / math.sqrt(DIM)
    wanted = (scores.softmax(-1) @ v).flatten(1, 2)
    errors = {
        name: float((wrapper.run(q, caches[0])[checked] - wanted).norm() / wanted.norm())
        for name, wrapper in wrappers.items()
    }
    name = f"cascade of {batch} decodes, {shared} + {own} keys"
    if not all(error < measuring.MOST_ERROR for error in errors.values()):
        yield Figure(name, failure=f"both must match float32, but their errors are {errors}")
        return

    def replay(wrapper: Any) -> timing.Replay:
        return timing.recorded([lambda cache=cache: wrapper.run(q, cache) for cache in caches * 2], device)

    us = timing.medians({name: replay(wrapper) for name, wrapper in wrappers.items()})
    figures = [Figure(f"{name}, against plain decode", us["cascade"], baseline=us["plain"], limit=1 / LEAST_SPEEDUP)]
    if device != "cpu" and (peaks := PEAKS.get(torch.cuda.get_device_name())):
        floor = 1e6 * max(4 * q.numel() * (shared + own) / peaks[0], caches[0].nbytes / peaks[1])
        figures.append(Figure(f"{name}, against the floor", us["cascade"], baseline=floor, limit=MOST_FLOOR_RATIO))
    is_met = not all(figure.missed for figure in figures)  # either limit will do
    yield from (replace(figure, limit=math.inf) if is_met and figure.missed else figure for figure in figures)


def pairs(device: str) -> dict[str, tuple[Callable[[], Any], Callable[[], Any]]]:
    """A call through each module, and jitattn's own with the same effect. They need few kernels between them."""
    keys = 16 if device == "cpu" else 256
    q, k, v = randn(device, 1, 1, HEADS, DIM), *(randn(device, 1, keys, KV_HEADS, DIM) for _ in "kv")
    lone_q, packed, heads_first = q[0, 0], (q[0], k[0], v[0]), [each.transpose(1, 2) for each in (q, k, v)]
    cu_q, cu_k, lengths = (torch.tensor(each, dtype=torch.int32, device=device) for each in ([0, 1], [0, keys], [keys]))
    pages = k.view(-1, PAGE, KV_HEADS, DIM), v.view(-1, PAGE, KV_HEADS, DIM)
    table = torch.arange(keys // PAGE, dtype=torch.int32, device=device)[None]
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(q)
    wrapper.plan(*tables(table), HEADS, KV_HEADS, DIM, PAGE, q_data_type=DTYPE)
    dense, varlen, kvcache = jitattn.flash_attn_func, jitattn.flash_attn_varlen_func, jitattn.flash_attn_with_kvcache
    return {
        "FlashAttention-2, dense": (
            lambda: flash_attn.flash_attn_func(q, k, v, causal=True),
            lambda: dense(q, k, v, causal=True, num_splits=0),
        ),
        "FlashAttention-2, varlen": (
            lambda: flash_attn.flash_attn_varlen_func(*packed, cu_q, cu_k, 1, keys, causal=True),
            lambda: varlen(*packed, cu_q, cu_k, 1, keys, causal=True, num_splits=0),
        ),
        "FlashAttention-2, kvcache": (
            lambda: flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, causal=True),
            lambda: kvcache(q, k, v, cache_seqlens=lengths, causal=True),
        ),
        "FlashAttention-3": (
            lambda: flash_attn_interface.flash_attn_func(q, k, v, causal=True, num_splits=0),
            lambda: dense(q, k, v, causal=True, num_splits=0),
        ),
        "SDPA": (
            lambda: scaled_dot_product_attention(*heads_first, enable_gqa=True),
            lambda: dense(q, k, v, num_splits=0),
        ),
        "FlashInfer, single_decode": (
            lambda: flashinfer.single_decode_with_kv_cache(lone_q, packed[1], packed[2]),
            lambda: dense(q, k, v, causal=True, num_splits=0),
        ),
        "FlashInfer, a wrapper's run": (
            lambda: wrapper.run(packed[0], pages),
            lambda: kvcache(q, *pages, page_table=table, cache_seqlens=lengths, causal=True),
        ),
    }


def on_the_host(device: str) -> Iterator[Figure]:
    for name, (through, own) in pairs(device).items():
        wanted = own().flatten().float()
        if not (error := float((through().flatten() - wanted).norm() / wanted.norm())) < measuring.MOST_ERROR:
            yield Figure(name, failure=f"it is off jitattn's own call by {error:.3g}")
            continue
        steps = {"through": through, "own": own}
        if device == "cpu":
            us = {side: host.time_of([step], device) for side, step in steps.items()}
        else:
            us = host.repeated_times(steps, device)
        yield Figure(f"on the host, {name}", us["through"], baseline=us["own"])
        yield Figure(f"added on the host, {name}", us["through"] - us["own"], limit=MOST_ADDED_US)


def main(run: Run) -> None:
    for measure in (cascade, on_the_host):
        try:
            run.report(each if run.device == "cuda" else replace(each, limit=math.inf) for each in measure(run.device))
        except Exception:  # one failure should not cost the other figures
            run.report([Figure(measure.__name__, failure=traceback.format_exc())])
