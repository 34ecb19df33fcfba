"""Time a model of Llama 3.2 1B's sizes in transformers, with random weights, under `jitattn` and `sdpa`.

Nothing is compiled or captured. The two take turns, and times are medians of the wall clock. Before any timing, each
one's logits are compared with those of the same weights in float32. --cpu takes a tiny model.
"""

import argparse
import copy
import importlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitattn.bench import timing
from tools.benchmark.run import Figure, Run

CONTENDERS = ("jitattn", "sdpa")
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64, "tie_word_embeddings": True}
LLAMA_1B = HEADS | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
TINY = HEADS | {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 100}


class Work(NamedTuple):
    batch: int
    prompt: int  # the longest. The others are shorter, down to a quarter of it, and padded on the left.
    steps: int  # 0: the prefill is timed


def runner(work: Work, vocabulary: int, device: str) -> Callable[[Any], tuple[float, Tensor]]:
    """A function from a model to the milliseconds of one forward pass, and the last logits."""
    ids = torch.randint(vocabulary, (work.batch, work.prompt + work.steps), device=device)
    padding = torch.linspace(0, 0.75 * work.prompt, work.batch, device=device).long()
    mask = (torch.arange(ids.shape[1], device=device) >= padding[:, None]).long()
    positions = (mask.cumsum(1) - 1).clamp(min=0)

    def forward(model: Any, start: int, end: int, cache: Any) -> Any:
        inputs = {"attention_mask": mask[:, :end], "position_ids": positions[:, start:end], "past_key_values": cache}
        return model(ids[:, start:end], **inputs, use_cache=True, logits_to_keep=1)

    def now() -> float:
        timing.synchronize(device)
        return time.perf_counter()

    def run(model: Any) -> tuple[float, Tensor]:
        began = now()
        result = forward(model, 0, work.prompt, None)
        if work.steps:
            began = now()
            for start in range(work.prompt, work.prompt + work.steps):
                result = forward(model, start, start + 1, result.past_key_values)
        return (now() - began) * 1e3 / max(work.steps, 1), result.logits.float()

    return run


def measure(model: Any, exact: Any, work: Work, rounds: int) -> Iterator[Figure]:
    run = runner(work, model.config.vocab_size, model.device.type)
    want = run(exact)[1]
    title = f"{'a decode step after' if work.steps else 'prefill of'} {work.batch} x {work.prompt} tokens"
    errors, samples = {}, {name: list[float]() for name in CONTENDERS}
    for name in CONTENDERS:
        model.set_attn_implementation(name)
        errors[name] = ((run(model)[1] - want).norm() / want.norm()).item()
    if not errors["jitattn"] <= 1.5 * errors["sdpa"]:
        yield Figure(title, failure=f"wrong logits, with relative errors of {errors}")
        return
    for _ in range(rounds):
        for name in CONTENDERS:
            model.set_attn_implementation(name)
            samples[name].append(run(model)[0])
    for name, summary in (("median", statistics.median), ("fastest", min), ("slowest", max)):
        yield Figure(f"{title}, {name}, against sdpa", summary(samples["jitattn"]), "ms", summary(samples["sdpa"]))


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=21)


@torch.inference_mode()
def main(run: Run) -> None:
    import transformers  # the other benchmarks run without it

    importlib.import_module("jitattn.integrations.transformers")  # registers the implementation
    print("transformers", transformers.__version__)
    torch.manual_seed(0)
    sizes, scale = (TINY, 64) if run.device == "cpu" else (LLAMA_1B, 1)
    config = transformers.AutoConfig.for_model("llama", **sizes, max_position_embeddings=131072)
    with torch.device(run.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()  # type: ignore[no-untyped-call]
    exact = copy.deepcopy(model).float()
    exact.set_attn_implementation("sdpa")
    for work in (Work(1, 8192 // scale, 0), Work(16, 1024 // scale, 16)):
        run.report(measure(model, exact, work, run.options.rounds))
