"""Run as a process of its own: prints the seconds from `import jitattn` to the end of a first call."""

import json
import time

import torch


def main() -> None:
    q = torch.randn(1024, 32, 128, device="cuda", dtype=torch.bfloat16)
    kv = q[:, :8].contiguous()
    starts = torch.tensor([0, 400, 1024], device="cuda", dtype=torch.int32)
    torch.cuda.synchronize()

    began = time.perf_counter()
    import jitattn

    jitattn.flash_attn_varlen_func(q, kv, kv, starts, starts, 624, 624, causal=True)
    torch.cuda.synchronize()
    print(json.dumps({"seconds": time.perf_counter() - began, "compiled": jitattn.stats()["compiled"]}))


if __name__ == "__main__":
    main()
