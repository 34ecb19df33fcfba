"""vLLM's cases, and the arguments that start an engine."""

from pathlib import Path
from types import ModuleType
from typing import Any

from tools.benchmark.run import Run
from tools.servers import images
from tools.servers.case import Case
from tools.servers.models import shrink
from tools.servers.vllm import engine, server

MODES = {
    "compiled": {},  # vLLM's default: torch.compile, with whole and piecewise graphs
    "full-graphs": {"mode": 0, "cudagraph_mode": "FULL"},
    "decode-graphs": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    "eager": {"mode": 0, "cudagraph_mode": "NONE"},
}

CASES = (
    Case("llama", "compiled", invariant=True),
    *(Case(model, invariant=True) for model in ("gptoss", "gemma2", "deepseek")),
    Case("llama", extra="control", invariant=True),
    # In graphs, vLLM pads a draft model's batch with a stale -1 from a step that had no drafts, and embeds it.
    Case("llama", "eager", extra="draft", invariant=True),
    Case("llama", cache="fp8", invariant=True),
    *(Case(model, "compiled") for model in ("llama", "gemma2", "gptoss", "deepseek-yarn", "gemma3")),
    *(Case(model, "compiled", cache="fp8") for model in ("llama", "deepseek")),
    Case("llama", "compiled", extra="draft"),
    Case("deepseek", "compiled", extra="mtp"),
    Case("llama", extra="http"),
    Case("deepseek32"),
    Case("deepseek32", cache="fp8_ds_mla"),
    Case("deepseek4"),
    Case("glm5"),
    Case("glm5", extra="mtp"),
    Case("gemma4"),
    *(Case(model, extra="tower") for model in ("gemma3", "qwen2_5_vl")),  # Gemma 4's is transformers' own
    Case("gptoss"),
    Case("deepseek", extra="mtp"),
    Case("deepseek", cache="fp8"),
    Case("llama", extra="draft"),
    Case("llama", "full-graphs"),
    Case("llama", cache="fp8"),
    Case("gemma2", "eager"),
    Case("one-kv-head", extra="dcp"),
    Case("deepseek", extra="dcp"),
)
BUDGETS = (1000, 77)  # tokens a step. An invariant engine starts with one that takes any prompt whole.


def engine_of(case: Case) -> ModuleType:
    return server if case.extra == "http" else engine


def arguments(run: Run, mode: str, default: bool, graphs_up_to: int = 128) -> dict[str, Any]:
    """Engines share the GPU, so each is told the size of its cache."""
    found: dict[str, Any] = {"dtype": "bfloat16", "enable_prefix_caching": True, "gpu_memory_utilization": 0.02}
    if backend := run.options.baseline if default else "JITATTN":
        found["attention_backend"] = backend
    if run.device == "cpu":
        plain = {"compilation_config": {"custom_ops": ["none"]}, "kernel_config": {"enable_jit_warmup": False}}
        return found | plain | {"enforce_eager": True}
    sizes = [1 << power for power in range(graphs_up_to.bit_length())]
    return found | {"compilation_config": MODES[mode] | {"cudagraph_capture_sizes": sizes}}


def arguments_of(case: Case, path: Path, run: Run) -> dict[str, Any]:
    found = arguments(run, case.mode, case.default) | {"model": str(path), "kv_cache_dtype": case.cache}
    found |= {"max_model_len": 4096 // shrink(run), "max_num_seqs": 16, "kv_cache_memory_bytes": 2**29 // shrink(run)}
    # Prefills come in chunks, and share steps with decodes.
    found["max_num_batched_tokens"] = (4096 if case.invariant else 1024) // min(shrink(run), 8)
    if case.mode != "compiled" and case.extra != "http":  # vLLM's own kernels are then compiled only if they are used
        found["kernel_config"] = {"enable_jit_warmup": False}
    if run.device == "cpu":  # as vLLM would choose on a GPU
        found["block_size"] = 64 if case.model.startswith(("deepseek", "glm5")) else 16
    if case.model in images.FAMILIES:
        found["limit_mm_per_prompt"] = {"image": 2, "video": 0}
        found["mm_encoder_attn_backend"] = "JITATTN" if case.extra == "tower" else "TORCH_SDPA"
    if case.extra in ("draft", "mtp"):
        method = {"method": "draft_model", "model": str(path)} if case.extra == "draft" else {"method": "mtp"}
        found |= {"speculative_config": method | {"num_speculative_tokens": 3}, "disable_log_stats": False}
    if case.extra == "dcp":
        found |= {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    return found


def environment_of(case: Case, folder: Path, run: Run) -> dict[str, str]:
    found = {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(case.extra == "http"))}
    found |= {"VLLM_BATCH_INVARIANT": str(int(case.invariant)), "VLLM_CACHE_ROOT": str(folder / "vllm" / str(case))}
    if case.invariant:  # vLLM's invariant bmm would round Llama's RoPE angles to TF32, for ten times the error
        found["TRITON_F32_DEFAULT"] = "ieee"
    return found | ({"VLLM_CPU_OMP_THREADS_BIND": "nobind"} if run.device == "cpu" else {})
