"""Times a model of Llama 3.2 1B's sizes, with random weights, under `jitattn` and `sdpa`.

    python -m tools.transformers_benchmark [--tiny]

Nothing is compiled or captured. The two take turns, and times are medians of the wall clock. Before any timing, each
one's logits are compared with those of the same weights in float32.
"""

import argparse
import copy
import json
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import jitattn
import jitattn.integrations.transformers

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
        if device == "cuda":
            torch.cuda.synchronize()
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


def measure(model: Any, exact: Any, work: Work, rounds: int) -> dict[str, Any]:
    run = runner(work, model.config.vocab_size, model.device.type)
    want = run(exact)[1]
    errors, samples = {}, {name: [] for name in CONTENDERS}
    for name in CONTENDERS:
        model.set_attn_implementation(name)
        errors[name] = ((run(model)[1] - want).norm() / want.norm()).item()
    if not errors["jitattn"] <= 1.5 * errors["sdpa"]:
        raise SystemExit(f"Wrong logits for {work}: the relative errors are {errors}.")
    for _ in range(rounds):
        for name in CONTENDERS:
            model.set_attn_implementation(name)
            samples[name].append(run(model)[0])
    times = {name: statistics.median(each) for name, each in samples.items()}
    return work._asdict() | {
        "ms": {name: round(each, 2) for name, each in times.items()},
        "ms_range": {name: [round(min(each), 2), round(max(each), 2)] for name, each in samples.items()},
        "error": {name: round(each, 4) for name, each in errors.items()},
        "speedup": round(times["sdpa"] / times["jitattn"], 3),
    }


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tiny", action="store_true", help="a small model and short prompts, to try the script")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not options.tiny:
        parser.error("there is no GPU. Pass --tiny to try the script on the CPU.")

    torch.manual_seed(0)
    config = transformers.LlamaConfig(**(TINY if options.tiny else LLAMA_1B), max_position_embeddings=131072)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    exact = copy.deepcopy(model).float()
    exact.set_attn_implementation("sdpa")

    hardware = torch.cuda.get_device_name() if device == "cuda" else "cpu"
    print(json.dumps({"device": hardware, "torch": torch.__version__, "transformers": transformers.__version__}))
    scale = 64 if options.tiny else 1
    for work in (Work(1, 8192 // scale, 0), Work(16, 1024 // scale, 16)):
        print(json.dumps(measure(model, exact, work, options.rounds)), flush=True)
    print(json.dumps(jitattn.stats()))


if __name__ == "__main__":
    main()
