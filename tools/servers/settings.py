"""How both commands start an engine."""

from pathlib import Path
from typing import Any

from tools.benchmark.run import Run
from tools.servers.process import Process

MODES = {
    "compiled": {},  # vLLM's default: torch.compile, with whole and piecewise graphs
    "full-graphs": {"mode": 0, "cudagraph_mode": "FULL"},
    "decode-graphs": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    "eager": {"mode": 0, "cudagraph_mode": "NONE"},
}


def shrink(run: Run) -> int:
    """Lengths are divided by it."""
    return 1 if run.device == "cuda" else 16


def arguments(run: Run, mode: str, default: bool, graphs_up_to: int = 128) -> dict[str, Any]:
    """Engines share the GPU, so each is told the size of its cache."""
    found: dict[str, Any] = {"dtype": "bfloat16", "enable_prefix_caching": True, "gpu_memory_utilization": 0.02}
    found |= {} if default else {"attention_backend": "JITATTN"}
    if run.device == "cpu":
        plain = {"compilation_config": {"custom_ops": ["none"]}, "kernel_config": {"enable_jit_warmup": False}}
        return found | plain | {"enforce_eager": True}
    sizes = [1 << power for power in range(graphs_up_to.bit_length())]
    return found | {"compilation_config": MODES[mode] | {"cudagraph_capture_sizes": sizes}}


def process(run: Run, name: str, folder: Path, environment: dict[str, str], in_process: bool = True) -> Process:
    environment = environment | {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(not in_process))}
    environment["VLLM_CACHE_ROOT"] = str(folder / "vllm" / name)
    environment |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind"} if run.device == "cpu" else {}
    return Process(run.options.logs / f"{name}.log", environment, run.options.deadline)
