"""DeepSeek V4. Its layers keep vLLM's caches, compressors and indexer, and call jitattn in place of FlashMLA."""
# mypy: disable-error-code="import-not-found"

import sys
from typing import Any

from vllm import envs

from jitattn.core.errors import JitAttnError
from jitattn.integrations.deepseek_v4 import decode, entries, prefill
from jitattn.integrations.preload import preload

_MODULE = "vllm.models.deepseek_v4.nvidia.flashmla"


def is_its_layer(layer: Any) -> bool:
    return type(layer).__module__ == _MODULE


def serve(layers: list[Any]) -> None:
    if envs.VLLM_BATCH_INVARIANT:
        raise JitAttnError(
            "jitattn does not serve DeepSeek V4 under VLLM_BATCH_INVARIANT, since vLLM gives a token's keys to a "
            "prefill and to a decode in different forms. Turn one of the two off."
        )
    module: Any = sys.modules[_MODULE]
    module.flash_mla_with_kvcache, module.flash_mla_sparse_fwd = decode, prefill
    preload(entries((each.padded_heads, each.head_dim) for each in layers), layers[0].attn_sink.device)
