"""Time the backward pass beside the peers, and both passes with a score_mod beside compiled FlexAttention."""

import argparse
import contextlib
import functools
import importlib
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex
from torch.nn.functional import scaled_dot_product_attention

import jitattn
from jitattn import Backend, JitAttnError
from jitattn.bench import contenders, timing
from jitattn.bench.building import build_ahead
from jitattn.bench.cases import Case
from jitattn.bench.inputs import Inputs, Layout, hidden
from jitattn.compiler import compile_recipe
from jitattn.core.options import Op
from jitattn.core.targets import HOPPER, target_of
from jitattn.dispatch.selection import BACKENDS
from jitattn.families import registry
from tools.benchmark import kernels, peers, variants
from tools.benchmark.run import Figure, Run

# Takes a case, its offsets, and q, k and v, which are packed unless the case is uniform.
Attend: TypeAlias = Callable[[Case, Tensor, Tensor, Tensor, Tensor], Any]

NAMES = ("full-d128-8k", "causal-d128-8k", "causal-d128-1k", "causal-d64-8k", "causal-d256-8k", "ragged-gqa")
BEYOND_THE_MEAN = ("causal-d192v128-8k",)
CASES = [case for case in kernels.CASES if case.name in NAMES + BEYOND_THE_MEAN]
SCORE_MODS = ("linear_bias", "table_bias")
PEERS = ("fa4", "cudnn", "fa2")
STEPS, MOST_ERROR, MOST_COMPILE_SECONDS = 2, 0.02, 5


def ours(case: Case, offsets: Tensor, q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Any:
    if case.uniform:
        return jitattn.flash_attn_func(q, k, v, causal=case.causal, **keywords)
    longest = max(case.q_lens)
    return jitattn.flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest, causal=case.causal, **keywords)


def fa4(case: Case, offsets: Tensor, q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Any:
    library = importlib.import_module("flash_attn.cute")
    if case.uniform:
        return library.flash_attn_func(q, k, v, causal=case.causal, **keywords)[0]
    keywords |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), offsets)
    keywords |= dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), max(case.q_lens))
    return library.flash_attn_varlen_func(q, k, v, causal=case.causal, **keywords)[0]


def _sdpa(backend: SDPBackend, case: Case, *tensors: Tensor) -> Tensor:
    q, k, v = (each.transpose(1, 2) for each in tensors)
    with sdpa_kernel(backend):
        out = scaled_dot_product_attention(q, k, v, is_causal=case.causal, enable_gqa=case.heads > case.kv_heads)
    return out.transpose(1, 2)


def cudnn(case: Case, offsets: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Any:
    if case.uniform:
        return _sdpa(SDPBackend.CUDNN_ATTENTION, case, q, k, v)
    lengths = offsets, offsets, *[max(case.q_lens)] * 2
    return torch.ops.aten._cudnn_attention_forward(q, k, v, None, *lengths, True, 0.0, case.causal)[0]


def fa2(case: Case, offsets: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Any:
    if case.uniform:
        return _sdpa(SDPBackend.FLASH_ATTENTION, case, q, k, v)
    lengths = offsets, offsets, *[max(case.q_lens)] * 2
    return torch.ops.aten._flash_attention_forward(q, k, v, *lengths, 0.0, case.causal, False)[0]


CONTENDERS: dict[str, Attend] = {
    "jitattn": ours,
    "jitattn_deterministic": functools.partial(ours, deterministic=True),
    "triton": functools.partial(ours, _backend=BACKENDS.index(Backend.TRITON)),
    "fa4": fa4,
    "fa4_deterministic": functools.partial(fa4, deterministic=True),
    "cudnn": cudnn,
    "fa2": fa2,
}

# Each of ours, the peers whose best time it is held against, and the least speed over that.
COMPARISONS = (
    ("jitattn", PEERS, 0.97),
    ("jitattn_deterministic", ("fa4_deterministic",), 1.0),
    ("triton", ("fa2",), 0.8),
)


def _sample(case: Case, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """The first KV head of the first sequence, as (heads, tokens, dim)."""
    tokens, group = case.q_lens[0], case.heads // case.kv_heads
    return [x.flatten(0, -3)[:tokens, :heads].transpose(0, 1).float() for x, heads in ((q, group), (k, 1), (v, 1))]


def _expected(case: Case, x: Inputs, dout: Tensor) -> Sequence[Tensor]:
    q, k, v = leaves = [each.requires_grad_() for each in _sample(case, x.q, x.k, x.v)]
    tokens = q.shape[1]
    scores = (q @ k.mT * case.scale).masked_fill(
        hidden(case, torch.arange(tokens, device=q.device), tokens), -torch.inf
    )
    return torch.autograd.grad(scores.softmax(-1) @ v, leaves, _sample(case, dout, x.k, x.v)[0])


def _check(got: Sequence[Tensor], want: Sequence[Tensor]) -> None:
    errors = [
        (each.float() - other.float()).norm() / other.float().norm() for each, other in zip(got, want, strict=True)
    ]
    if not (error := float(torch.stack(errors).max())) < MOST_ERROR:
        raise ValueError(f"its gradients have a relative error of {error:.3g}")


@contextlib.contextmanager
def _side_stream(device: str) -> Iterator[None]:
    """A backward pass runs on the stream of its forward pass, and the default stream cannot be captured."""
    timing.synchronize(device)
    with contextlib.nullcontext() if device == "cpu" else torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        yield


def backward_times(run: Run, case: Case, names: Sequence[str]) -> dict[str, float]:
    layout, replays = Layout(case, run.device), {}
    x = Inputs(case, layout)
    dout = x.q.new_empty(*x.q.shape[:-1], case.dim_v).normal_()
    want = _expected(case, x, dout)
    with _side_stream(run.device):
        for name in names:
            shaped = (contenders.batched(case, each) if case.uniform else each for each in (x.q, x.k, x.v))
            leaves = [each.detach().requires_grad_() for each in shaped]
            try:
                out = CONTENDERS[name](case, layout.cu_q, *leaves)
                step = functools.partial(torch.autograd.grad, out, leaves, dout.view(out.shape), retain_graph=True)
                _check(_sample(case, *step()), want)
                replays[name] = timing.recorded([step] * STEPS, run.device)
            except Exception as error:  # peers refuse in many ways
                print(f"{name} in {case.name}: {str(error).partition(chr(10))[0]}")
                run.failed |= name in [each for each, *_ in COMPARISONS]
        return timing.medians(replays)


def figures_of(case: Case, times: Mapping[str, float]) -> Iterator[Figure]:
    for name, others, least in COMPARISONS:
        if name in times and (
            best := min((each for each in others if each in times), key=times.__getitem__, default="")
        ):
            yield Figure(f"{case.name}, {name} against {best}", times[name], baseline=times[best], limit=1 / least)


def against_flex(name: str, tokens: int, heads: int, device: str) -> Figure:
    work, tensors = variants.WORKS[name](tokens, heads, device), variants.draw(tokens, heads, device)
    blocks = flex.create_block_mask(work.mask_mod, None, None, tokens, tokens, device)
    attend: Any = torch.compile(flex.flex_attention, dynamic=False)
    dout = torch.randn_like(tensors[0])
    *theirs, their_dout = (each.transpose(1, 2).contiguous() for each in (*tensors, dout))
    with _side_stream(device):
        leaves, their_leaves = ([each.detach().requires_grad_() for each in group] for group in (tensors, theirs))
        steps: dict[str, Callable[[], Any]] = {
            "ours": lambda: torch.autograd.grad(jitattn.flash_attn_func(*leaves, **work.ours), leaves, dout),
            "other": lambda: torch.autograd.grad(
                attend(*their_leaves, work.score_mod, blocks), their_leaves, their_dout
            ),
        }
        _check(steps["ours"](), [each.transpose(1, 2) for each in steps["other"]()])
        us = timing.medians({who: timing.recorded([step] * STEPS, device) for who, step in steps.items()})
    return Figure(f"{name}, both passes against FlexAttention", us["ours"], baseline=us["other"], limit=1 / 1.3)


def compile_times(cases: Sequence[Case], arch: str) -> Iterator[Figure]:
    """Of each backend's slowest backward kernel, one at a time and past the cache."""
    for backend in registry.COMPILED:
        recipes = {
            recipe
            for case in cases
            for family in registry.candidates(backend, Op.BACKWARD, case.variant, arch)
            for recipe in family.recipes(case.variant, arch)
        }
        seconds = {
            each.name: timing.recorded([functools.partial(compile_recipe, each)], "cpu")() / 1e6 for each in recipes
        }
        if slowest := max(seconds, key=seconds.__getitem__, default=""):
            yield Figure(f"compiling {slowest}", seconds[slowest], "s", limit=MOST_COMPILE_SECONDS)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", default="", metavar="REGEX", help="only those whose names match")
    parser.add_argument("--who", default=",".join(CONTENDERS), metavar="LIST", help="default: %(default)s")
    parser.add_argument(
        "--compile-times", action="store_true", help="time the backward kernels' builds, and nothing else"
    )


def main(run: Run) -> None:
    names, arch = run.options.who.split(","), contenders.arch_of(run.device)
    if unknown := [name for name in names if name not in CONTENDERS]:
        raise JitAttnError(f"--who names {', '.join(unknown)}, but the contenders are {', '.join(CONTENDERS)}.")
    for name in [name for name in names if name.startswith("fa4")]:
        if reason := peers.absence("fa4", arch):
            print(f"{name} was not run: {reason}")
            names.remove(name)
    cases = [case for case in CASES if re.search(run.options.cases, case.name)]
    if run.options.compile_times:
        run.report(compile_times(cases, target_of(arch or HOPPER)))
        return
    build_ahead(cases, arch, train=True, also=[Backend.TRITON] * ("triton" in names))
    speeds = []
    for case in cases:
        run.keep(case.name, times := backward_times(run, case, names))
        cells = (f"{name}={us:.0f} ({2.5 * case.flops / us / 1e6:.0f} TFLOP/s)" for name, us in times.items())
        print(f"{case.name:16}", *cells)
        run.report(figures_of(case, times))
        if case.name in NAMES and "jitattn" in times and (others := [times[name] for name in PEERS if name in times]):
            speeds.append(min(others) / times["jitattn"])
    if speeds:
        mean = statistics.geometric_mean(speeds)
        print(f"Speed over the best peer: geometric mean {mean:.3f}, lowest {min(speeds):.3f}")
    if arch:  # FlexAttention has no backward pass on a CPU
        run.report(
            against_flex(name, 8192, 32, run.device) for name in SCORE_MODS if re.search(run.options.cases, name)
        )
