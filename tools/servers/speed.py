"""Measure a server's tokens a second with jitattn, beside its default backend.

The two engines take turns at each load, with the same prompts. The weights are the server's dummies.
"""

import argparse
import concurrent.futures as futures
import contextlib
import functools
import json
import random
import statistics
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from tools.benchmark.run import Figure, Run
from tools.servers.case import Case
from tools.servers.process import EngineError, Process
from tools.servers.sglang import settings as sglang
from tools.servers.vllm import settings as vllm

# Half the layers of Llama 3.1 8B. The MLA model has the heads of DeepSeek V3 on one of eight ranks.
_SIZES = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 16}
_SIZES |= {"max_position_embeddings": 131072}
DENSE = _SIZES | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
DENSE |= {"num_attention_heads": 32, "num_key_value_heads": 8}
MLA = _SIZES | {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "first_k_dense_replace": 16}
MLA |= {"num_attention_heads": 16, "num_key_value_heads": 16, "moe_layer_freq": 1}
CACHE_GIB = {"dense": 10, "fp8": 5, "speculation": 11, "mla": 3}
CACHE_TOKENS = 163840  # SGLang's size is in tokens: these fill the dense model's
DRAFTS, ACCEPTED = 3, 2  # Dummy weights would leave acceptance to rounding, which differs between backends.
SHAPES = ((1, 512), (1, 32768), (16, 8192), (128, 1024))  # requests, and tokens in each
DECODED, UNCLOCKED = 68, 4  # tokens of each request
DECODES_A_ROUND = 6  # each is so short that one pause of the host moves it by a fifth


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--setups", default=",".join(CACHE_GIB), help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=4, help="each figure is the median of so many")
    parser.add_argument("--together", type=int, default=1, help="setups that start at once. Each takes up to 40 GiB.")
    parser.add_argument("--compile", action="store_true", help="with vLLM's torch.compile and piecewise graphs")


def _saved(config: dict[str, Any], folder: Path, run: Run) -> str:
    folder.mkdir(exist_ok=True)
    small = {"hidden_size": 512, "intermediate_size": 64, "num_hidden_layers": 1} if run.device == "cpu" else {}
    (folder / "config.json").write_text(json.dumps(config | small))
    return str(folder)


def _for_vllm(setup: str, default: bool, folder: Path, run: Run) -> dict[str, Any]:
    drafts = DRAFTS * (setup == "speculation")
    mode = "compiled" if run.options.compile else "decode-graphs"
    found = vllm.arguments(run, mode, default and run.device == "cuda", 128 * (1 + drafts))
    found |= {"model": _saved(MLA if setup == "mla" else DENSE, folder / setup, run), "load_format": "dummy"}
    found |= {"skip_tokenizer_init": True, "max_num_seqs": 128, "kv_cache_dtype": "fp8" if setup == "fp8" else "auto"}
    found |= {"max_model_len": 33000, "max_num_batched_tokens": 8192, "kv_cache_memory_bytes": CACHE_GIB[setup] << 30}
    if run.device == "cpu":
        found |= {
            "max_model_len": 256,
            "max_num_batched_tokens": 128,
            "max_num_seqs": 4,
            "kv_cache_memory_bytes": 2**24,
        }
    if drafts:
        draft = {"method": "draft_model", "model": _saved(DENSE | {"num_hidden_layers": 1}, folder / "draft", run)}
        rates = [float(place < ACCEPTED) for place in range(drafts)]
        fixed = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": rates}
        found["speculative_config"] = draft | fixed | {"num_speculative_tokens": drafts}
    return found


def _for_sglang(setup: str, default: bool, folder: Path, run: Run) -> dict[str, Any]:
    case = Case(setup, cache="fp8_e4m3" if setup == "fp8" else "auto", default=default and run.device == "cuda")
    found = sglang.arguments_of(case, Path(_saved(MLA if setup == "mla" else DENSE, folder / setup, run)), run)
    if run.device == "cuda":
        found |= {"context_length": 33000, "chunked_prefill_size": 8192}
        found |= {"max_running_requests": 128, "max_total_tokens": CACHE_TOKENS}
    if setup == "speculation":
        found |= sglang.drafts("STANDALONE", _saved(DENSE | {"num_hidden_layers": 1}, folder / "draft", run), DRAFTS)
    return found | {"load_format": "dummy"}


def _round(engine: ModuleType, pair: list[Process], index: int, is_small: bool) -> Iterator[tuple[str, list[float]]]:
    generator = random.Random(index)

    def text(length: int) -> list[int]:
        return generator.choices(range(3, 32000), k=length // 256 + 1 if is_small else length)

    def in_turn(*call: Any) -> list[float]:
        """Whichever goes second finds the GPU warmer, so the order changes with each round."""
        found = {each: each.call(*call) for each in (pair[::-1] if index % 2 else pair)}
        return [found[each] for each in pair]

    for requests, length in SHAPES:
        prompts = [text(length) for _ in range(1 if is_small else requests)]
        seconds = in_turn(engine.seconds, prompts, [1] * len(prompts))
        if requests * length > 1000:
            yield f"prefill {requests}x{length}", [sum(map(len, prompts)) / each for each in seconds]
        decode = engine.decode_rate, prompts, 16 if is_small else DECODED, UNCLOCKED
        for _ in range(1 if is_small else DECODES_A_ROUND):
            yield f"decode {requests}x{length}", in_turn(*decode)
    prompts = [text(generator.randint(50, 3000)) for _ in range(2 if is_small else 96)]
    new_tokens = [2 if is_small else generator.randint(20, 200) for _ in prompts]
    yield "mixed", [sum(new_tokens) / each for each in in_turn(engine.seconds, prompts, new_tokens)]


def _figures(setup: str, engine: ModuleType, pair: list[Process], run: Run) -> Iterator[Figure]:
    rounds = dict[str, list[list[float]]]()
    print(f"{setup}: {' against '.join(each.call(engine.backends) for each in pair)}", flush=True)
    for index in range(run.options.rounds):
        for load, rates in _round(engine, pair, index, run.device == "cpu"):
            rounds.setdefault(load, []).append(rates)
        run.keep(f"{setup}: rounds", rounds)
    ratios = []
    for load, rates in rounds.items():
        ours, theirs = map(statistics.median, zip(*rates, strict=True))
        ratios.append(ours / theirs)
        yield Figure(f"{setup}: {load}", ours, "tokens/s", theirs)
    yield Figure(f"{setup}: geometric mean of the ratios", statistics.geometric_mean(ratios), "")


def _process(case: Case, settings: ModuleType, folder: Path, run: Run) -> Process:
    environment = settings.environment_of(case, folder, run)
    if settings is sglang and case.model == "speculation":
        environment["SGLANG_SIMULATE_ACC_LEN"] = str(1 + ACCEPTED)
    return Process(run.options.logs / f"{case}.log", environment, run.options.deadline)


def _start(engine: ModuleType, is_small: bool, process: Process, arguments: dict[str, Any]) -> None:
    """With loads whose first run compiles some of the server's own kernels, for which the first engine alone pays."""
    process.call(engine.start, arguments)
    loads = [(9000, 10, 500, 3000, 10, 500), (100,) * 128, *((length,) * requests for requests, length in SHAPES)]
    for load, lengths in enumerate([(10,)] if is_small else loads):
        prompts = [[3 + 128 * load + i] * length for i, length in enumerate(lengths)]
        for new_tokens in (1, 8):
            process.call(engine.seconds, prompts, [new_tokens] * len(lengths))


def main(run: Run, folder: Path) -> None:
    setups, together = run.options.setups.split(","), run.options.together
    if run.options.compile and run.options.server != "vllm":
        raise SystemExit("--compile is for vLLM alone.")
    settings, arguments_of = (vllm, _for_vllm) if run.options.server == "vllm" else (sglang, _for_sglang)
    engine = settings.engine_of(Case("dense"))
    start = functools.partial(_start, engine, run.device == "cpu")
    for group in (setups[first : first + together] for first in range(0, len(setups), together)):
        with contextlib.ExitStack() as stack:
            pairs, starts = dict[str, list[Process]](), dict[str, list[Any]]()
            pool = stack.enter_context(futures.ThreadPoolExecutor(2 * together))
            for setup in group:
                arguments = [arguments_of(setup, default, folder, run) for default in (False, True)]
                processes = (_process(Case(setup, default=default), settings, folder, run) for default in (False, True))
                pairs[setup] = [stack.enter_context(contextlib.closing(each)) for each in processes]
                starts[setup] = [pool.submit(start, *each) for each in zip(pairs[setup], arguments, strict=True)]
            futures.wait(job for jobs in starts.values() for job in jobs)
            for setup, pair in pairs.items():
                try:
                    for job in starts[setup]:
                        job.result()
                    run.report(_figures(setup, engine, pair, run))
                except EngineError as error:
                    run.report([Figure(setup, failure=str(error))])
