"""Time attention variants beside compiled FlexAttention, and a block mask beside dense attention."""

import argparse
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

import jitattn
from jitattn.bench import timing
from tools.benchmark import host
from tools.benchmark.run import Figure, Run

HEAD_DIM, BLOCK, STEPS = 128, 128, 4


class Work(NamedTuple):
    """Each library gets its fastest form: FlexAttention has no `causal` but a block mask."""

    ours: dict[str, Any]
    score_mod: Callable[..., Tensor] | None
    mask_mod: Callable[..., Tensor]


def causal(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return kv_idx <= q_idx


def bias_work(score_mod: Callable[..., Tensor]) -> Work:
    return Work({"score_mod": score_mod, "causal": True}, score_mod, causal)


def linear_bias(tokens: int, heads: int, device: str) -> Work:
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device=device) / heads)
    return bias_work(lambda score, b, h, q_idx, kv_idx: score + slopes[h] * (kv_idx - q_idx))


def table_bias(tokens: int, heads: int, device: str) -> Work:
    table = torch.randn(heads, 2 * tokens, device=device)
    return bias_work(lambda score, b, h, q_idx, kv_idx: score + table[h, q_idx - kv_idx + tokens])


def documents(tokens: int, heads: int, device: str) -> Work:
    starts = torch.randperm(tokens)[:7]
    document = (torch.arange(tokens)[:, None] >= starts).sum(1).int().to(device)

    def same_document(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return document[q_idx] == document[kv_idx]

    ours = jitattn.create_block_mask(same_document, None, None, tokens, tokens, device)
    return Work({"block_mask": ours, "causal": True}, None, flex.and_masks(causal, same_document))


WORKS = {make.__name__: make for make in (linear_bias, table_bias, documents)}


def draw(tokens: int, heads: int, device: str) -> tuple[Tensor, ...]:
    torch.manual_seed(0)
    return torch.randn(3, 1, tokens, heads, HEAD_DIM, dtype=torch.bfloat16, device=device).unbind()


def race(name: str, contenders: dict[str, Callable[[], Tensor]], device: str) -> Figure:
    for contender in contenders.values():
        contender()
    us = timing.medians({who: timing.recorded([step] * STEPS, device) for who, step in contenders.items()})
    return Figure(name, us["ours"], baseline=us["other"])


def against_flex(name: str, tokens: int, heads: int, device: str) -> Figure:
    q, k, v = draw(tokens, heads, device)
    work, heads_first = WORKS[name](tokens, heads, device), [x.transpose(1, 2).contiguous() for x in (q, k, v)]
    blocks = flex.create_block_mask(work.mask_mod, None, None, tokens, tokens, device)
    attend: Any = flex.flex_attention if device == "cpu" else torch.compile(flex.flex_attention, dynamic=False)
    contenders: dict[str, Callable[[], Any]] = {
        "ours": lambda: jitattn.flash_attn_func(q, k, v, **work.ours),
        "other": lambda: attend(*heads_first, work.score_mod, blocks),
    }
    torch.testing.assert_close(contenders["ours"](), contenders["other"]().transpose(1, 2), rtol=0.02, atol=0.02)
    return race(f"{name}, against FlexAttention", contenders, device)


def against_dense(tokens: int, heads: int, device: str) -> Figure:
    q, k, v = draw(tokens, heads, device)
    kept = (torch.rand(tokens // BLOCK, tokens // BLOCK).argsort(1) < tokens // BLOCK / 4).to(device)
    block_mask = jitattn.BlockMask.from_blocks(kept, BLOCK)
    contenders = {
        "ours": lambda: jitattn.flash_attn_func(q, k, v, block_mask=block_mask),
        "other": lambda: jitattn.flash_attn_func(q, k, v),
    }
    seen = kept[-1].repeat_interleave(BLOCK)
    last_rows = jitattn.flash_attn_func(q[:, -BLOCK:], k[:, seen], v[:, seen])
    torch.testing.assert_close(contenders["ours"]()[:, -BLOCK:], last_rows, rtol=0.02, atol=0.02)
    return race("a quarter of the blocks, against dense attention", contenders, device)


def first_call(name: str, tokens: int, heads: int, device: str) -> float:
    """In a process that has made no call yet. It includes the tracing, and the making of the block mask."""
    q, k, v = draw(tokens, heads, device)
    with tempfile.TemporaryDirectory() as empty:
        jitattn.configure(cache_dir=empty)
        timing.synchronize(device)
        began = time.perf_counter()
        jitattn.flash_attn_func(q, k, v, **WORKS[name](tokens, heads, device).ours)
        timing.synchronize(device)
        return time.perf_counter() - began


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=int, default=8192, help=f"a multiple of {4 * BLOCK}")
    parser.add_argument("--heads", type=int, default=32)


def main(run: Run) -> None:
    sizes = run.options.tokens, run.options.heads, run.device
    for name in WORKS:
        seconds = host.in_new_process(first_call, name, *sizes)
        run.report([against_flex(name, *sizes), Figure(f"{name}, first call", seconds, "s")])
    run.report([against_dense(*sizes)])
