"""SGLang's cases, and the flags that start each."""

from pathlib import Path
from types import ModuleType
from typing import Any

from tools.benchmark.run import Run
from tools.servers import images
from tools.servers.case import Case
from tools.servers.models import shrink
from tools.servers.sglang import server

MODES = {
    "default-graphs": {},  # SGLang's default: graphs for prefills too
    "decode-graphs": {"disable_prefill_cuda_graph": True},
    "eager": {"disable_prefill_cuda_graph": True, "disable_decode_cuda_graph": True},
}

CASES = (
    Case("llama", invariant=True),
    Case("gemma2", invariant=True),
    Case("deepseek", invariant=True),
    Case("gptoss", extra="fa3", invariant=True),
    Case("llama", "default-graphs"),
    Case("llama", extra="draft"),
    Case("llama", cache="fp8_e4m3"),
    Case("gemma2", "eager"),
    Case("gptoss", extra="fa3"),
    Case("gemma3"),
    Case("gemma4", "default-graphs"),
    Case("gemma4-small"),
    Case("gemma4", cache="fp8_e4m3"),
    *(Case(model, extra="tower") for model in images.FAMILIES),
    Case("deepseek"),
    Case("deepseek", cache="fp8_e4m3"),
    Case("deepseek32", "default-graphs"),
    Case("deepseek32", cache="fp8_e4m3"),
    Case("deepseek4", "default-graphs"),
    Case("glm5"),
    Case("glm5-experts", extra="mtp"),
)
BUDGETS = ()  # it is fixed at the start. Batch mates and a cached prefix still move the cuts.


def engine_of(case: Case) -> ModuleType:
    return server


def drafts(algorithm: str, path: str, count: int) -> dict[str, Any]:
    """A chain of so many."""
    chain = {"num_steps": count, "eagle_topk": 1, "num_draft_tokens": count + 1}
    flags = {"algorithm": algorithm, "draft_model_path": path, **chain}
    return {f"speculative_{name}": value for name, value in flags.items()}


def arguments_of(case: Case, path: Path, run: Run) -> dict[str, Any]:
    found: dict[str, Any] = {"model_path": str(path), "dtype": "bfloat16", "kv_cache_dtype": case.cache}
    found |= {"skip_tokenizer_init": True, "skip_server_warmup": True, "max_running_requests": 16}
    found |= {"context_length": 4096 // shrink(run), "max_total_tokens": 16384 // shrink(run)}
    found["sleep_on_idle"] = True  # or a waiting server spins, and may share a core with the one that is being timed
    found["chunked_prefill_size"] = 1024 // min(shrink(run), 8)
    if backend := run.options.baseline if case.default else "fa3" if case.extra == "fa3" else "jitattn":
        found["attention_backend"] = backend
    if case.model in images.FAMILIES:
        del found["skip_tokenizer_init"]
        # On Hopper, the towers' default leaves out Gemma 4's mask over padding.
        found |= {"enable_multimodal": True, "mm_attention_backend": "jitattn" if case.extra == "tower" else "sdpa"}
        if case.default:  # the one backend of its own that has the two-way masks of both, if no chunk cuts an image
            found |= {"attention_backend": run.options.baseline or "triton", "chunked_prefill_size": -1}
            found["prefill_max_requests"] = 1  # there, Gemma 3 crashes if only some of a step's prompts have images
    if case.model == "deepseek4":  # its windows' share of so small a cache would hold no chunk
        found["swa_full_tokens_ratio"] = 1.0
    if case.invariant:
        found["enable_deterministic_inference"] = True
    if case.extra in ("draft", "mtp"):
        found |= drafts("STANDALONE" if case.extra == "draft" else "EAGLE", str(path), 3)
    if run.device == "cpu":
        return found | MODES["eager"] | {"device": "cpu", "disable_overlap_schedule": True}
    return found | MODES[case.mode]


def environment_of(case: Case, folder: Path, run: Run) -> dict[str, str]:
    found = {"JITATTN_SGLANG_REPLACE_FA3": str(int(case.extra == "fa3"))}
    # Servers that start together could choose the same port for torch's store, which also listens on every address.
    return found | {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (folder / f"{case}.store").as_uri()}
