"""Stands in for a server: one attention call with the layer of Llama 3.1 8B, on this rank's GPU if there is one."""

import os

import torch

import jitattn

device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
q, k, v = (torch.randn(1, 512, heads, 128, dtype=torch.bfloat16, device=device) for heads in (32, 8, 8))
out = jitattn.flash_attn_func(q, k, v, causal=True)
print(f"{tuple(out.shape)} on {device}: {jitattn.stats()}")
