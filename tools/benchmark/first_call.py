"""The times of a process's start. This module must not import jitattn before its clock runs."""

import os
import time

import torch


def measure(cache: str, device: str) -> dict[str, float]:
    """The seconds from `import jitattn` to each event, once torch and CUDA have started."""
    os.environ["JITATTN_CACHE_DIR"] = cache
    q = torch.randn(1024, 32, 128, device=device, dtype=torch.bfloat16)
    kv = q[:, :8].contiguous()
    starts = torch.tensor([0, 400, 1024], device=device, dtype=torch.int32)
    synchronize = torch.get_device_module(device).synchronize
    synchronize()

    began = time.perf_counter()
    import jitattn

    times = {"package": time.perf_counter() - began}
    attend = jitattn.flash_attn_varlen_func
    times["function"] = time.perf_counter() - began
    attend(q, kv, kv, starts, starts, 624, 624, causal=True)
    synchronize()
    return times | {"result": time.perf_counter() - began, "compiled": jitattn.stats()["compiled"]}
