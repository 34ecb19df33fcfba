"""Time cases drawn at random from real models' layers and a server's steps.

Tuning on a seed spends it: publish figures only from one that is new.
"""

import argparse
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from random import Random

from jitattn import JitAttnError
from jitattn.bench.cases import Case
from tools.benchmark import race
from tools.benchmark.kernels import MLA, skewed
from tools.benchmark.run import Run

DECODERS = (  # query heads, KV heads, head size
    ("gemma-3-12b", 16, 8, 256),
    ("glm-4.5", 96, 8, 128),
    ("gpt-oss", 64, 8, 64),
    ("llama-3.1-8b", 32, 8, 128),
    ("llama-3.1-70b", 64, 8, 128),
    ("llama-3.1-405b", 128, 8, 128),
    ("llama-3.2-1b", 32, 8, 64),
    ("llama-3.2-3b", 24, 8, 128),
    ("mixtral-8x22b", 48, 8, 128),
    ("phi-3-mini", 32, 32, 96),
    ("qwen2.5-0.5b", 14, 2, 64),
    ("qwen2.5-7b", 28, 4, 128),
    ("qwen3-14b", 40, 8, 128),
    ("qwen3-235b", 64, 4, 128),
    ("qwen3-next", 16, 2, 256),
)
ENCODERS = (  # heads, head size, the usual tokens of an input, and whether those vary
    ("bert-base", 12, 64, 200, True),
    ("flux", 24, 128, 4608, False),
    ("llama-4-vision", 16, 88, 577, False),
    ("minilm", 12, 32, 100, True),
    ("qwen2-vl-vision", 16, 80, 2048, False),
    ("siglip-so400m", 16, 72, 1024, False),
    ("whisper-large", 20, 64, 1500, False),
)
PAGE_SIZES = {1: 1, 16: 2, 64: 1}  # each with its odds
TENSOR_PARALLEL = {1: 2, 2: 1, 4: 1, 8: 1}
CACHE_TOKENS = 2**18  # bounds the requests times their median length


def _log_uniform(rng: Random, low: int, high: int) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _pick(rng: Random, odds: dict[int, int]) -> int:
    return rng.choices(list(odds), list(odds.values()))[0]


def _cached(rng: Random, max_batch: int) -> tuple[int, ...]:
    """The keys that each request has before this step."""
    median = _log_uniform(rng, 512, 16384)
    return skewed(min(_log_uniform(rng, 1, max_batch), CACHE_TOKENS // median), median, rng.random())


def _decoder(rng: Random, new: tuple[int, ...], cached: tuple[int, ...]) -> Case:
    model, heads, kv_heads, dim = rng.choice(DECODERS)
    tp = _pick(rng, {size: odds for size, odds in TENSOR_PARALLEL.items() if kv_heads % size == 0})
    keys = tuple(old + count for old, count in zip(cached, new, strict=True))
    layer = Case(f"{model}-tp{tp}", new, keys, heads=heads // tp, kv_heads=kv_heads // tp, dim=dim, dim_v=dim)
    return replace(layer, page=_pick(rng, PAGE_SIZES)) if any(cached) else layer


def prefill(rng: Random) -> Case:
    prompts = skewed(_log_uniform(rng, 1, 12), _log_uniform(rng, 256, 3072), rng.random())
    return _decoder(rng, prompts, (0,) * len(prompts))


def suffix(rng: Random) -> Case:
    cached = _cached(rng, 24)
    return _decoder(rng, skewed(len(cached), _log_uniform(rng, 16, 384), rng.random()), cached)


def decode(rng: Random) -> Case:
    cached = _cached(rng, 256)
    return _decoder(rng, (1,) * len(cached), cached)


def drafts(rng: Random) -> Case:
    cached = _cached(rng, 256)
    return _decoder(rng, (rng.randint(2, 8),) * len(cached), cached)


def mixed(rng: Random) -> Case:
    """A chunk of one prompt beside the decodes, which in a third of the draws verify drafts."""
    cached, tokens = _cached(rng, 256), rng.choice((1, 1, rng.randint(2, 8)))
    return _decoder(rng, (_log_uniform(rng, 128, 4096), *[tokens] * len(cached)), (_log_uniform(rng, 1, 8192), *cached))


def encoder(rng: Random) -> Case:
    model, heads, dim, tokens, varies = rng.choice(ENCODERS)
    batch = math.ceil(_log_uniform(rng, 4096, 32768) / tokens)
    lengths = skewed(batch, tokens, rng.random()) if varies else (tokens,) * batch
    return Case(model, lengths, lengths, heads=heads, kv_heads=heads, dim=dim, dim_v=dim, causal=False)


def mla(rng: Random) -> Case:
    cached, tokens, tp = _cached(rng, 128), _pick(rng, {1: 2, 2: 1, 4: 1}), 2 ** rng.randrange(5)
    keys = tuple(old + tokens for old in cached)
    return Case(f"deepseek-v3-tp{tp}", (tokens,) * len(keys), keys, heads=128 // tp, **MLA)


STEPS: tuple[Callable[[Random], Case], ...] = prefill, suffix, decode, drafts, mixed, encoder, mla


def cases(seed: int, count: int) -> Iterator[Case]:
    """The kinds of step take turns. A draw does not depend on `count`."""
    for number, step in zip(range(count), itertools.cycle(STEPS)):
        case = step(Random(f"{seed}/{number}"))
        sizes = f"b{len(case.q_lens)}-q{max(case.q_lens)}-k{max(case.kv_lens)}" + f"-page{case.page}" * bool(case.page)
        yield replace(case, name=f"{number}-{step.__name__}-{case.name}-{sizes}")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("seed", type=int)
    parser.add_argument("count", type=int, help=f"a multiple of {len(STEPS)} weighs the kinds of step equally")
    race.add_options(parser)


def main(run: Run) -> None:
    if run.options.count < 1:
        raise JitAttnError(f"count is {run.options.count}, but must be at least 1.")
    race.time_all(run, cases(run.options.seed, run.options.count))
