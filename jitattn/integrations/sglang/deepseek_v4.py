"""DeepSeek V4. Its backend keeps SGLang's caches, compressors and indexer, and calls jitattn in place of FlashMLA."""
# mypy: disable-error-code="import-not-found"

from typing import Any

import torch
from sglang.kernels.ops.attention import flash_mla_interface
from sglang.srt.layers.radix_attention import RadixAttention

from jitattn.integrations.deepseek_v4 import decode, entries, prefill
from jitattn.integrations.preload import preload


def serve(runner: Any) -> None:
    """Before the target's backend is made, since each binds the decode then. A draft's come later."""
    flash_mla_interface.flash_mla_with_kvcache, flash_mla_interface.flash_mla_sparse_fwd = decode, prefill
    layers = (module for module in runner.model.modules() if isinstance(module, RadixAttention))
    preload(entries((each.tp_q_head_num, each.head_dim) for each in layers), torch.device(runner.device))
