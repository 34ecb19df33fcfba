"""What the servers' vision towers share. Their layers have no cache and no mask."""

import torch

from jitattn.aot.layer import Layer
from jitattn.core.errors import JitAttnError
from jitattn.integrations.preload import entry_for, kernel_refusal, preload


def prepare(heads: int, kv_heads: int, head_dim: int) -> None:
    """While a server builds the layer, torch's default dtype is the model's. No weight is loaded by then."""
    dtype = torch.get_default_dtype()
    if reason := kernel_refusal(dtype, dtype, head_dim, head_dim):
        raise JitAttnError(f"jitattn does not serve this model's tower ({reason}). Choose another backend for it.")
    entry = entry_for(Layer(heads, kv_heads, head_dim, head_dim, causal=False), dtype, dtype, ())
    preload([entry], torch.device("cuda" if torch.cuda.is_available() else "cpu"))
