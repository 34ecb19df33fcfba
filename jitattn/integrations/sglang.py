"""`--attention-backend jitattn`: SGLang's FlashAttention backend, with its two functions replaced by jitattn's."""
# mypy: disable-error-code="import-not-found, misc"

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention

from jitattn.aot.layer import Layer
from jitattn.aot.servers import SGLANG
from jitattn.api.flash import flash_attn_varlen_func, flash_attn_with_kvcache
from jitattn.core.errors import JitAttnError
from jitattn.integrations.plugins import NOT_INVARIANT
from jitattn.integrations.preload import entry_for, kernel_refusal, preload

# Methods with which a model makes a mask for one other backend, and leaves it out for the rest.
_IMAGE_MASKS = ("prepare_attn_masks", "_build_cross_attention_custom_mask")


class JitAttnBackend(FlashAttentionBackend):
    def __init__(self, runner: Any) -> None:
        layers = [module for module in runner.model.modules() if isinstance(module, RadixAttention)]
        if reasons := dict.fromkeys(_refusals(runner, layers)):
            raise JitAttnError(f"jitattn does not serve {', or '.join(reasons)}. Choose another attention backend.")
        super().__init__(runner)
        if self.num_splits == 1:  # for some models, SGLang chooses fa3 after the plugin has checked its flags
            raise JitAttnError(f"Deterministic inference is not served, as {NOT_INVARIANT}. Choose another backend.")
        # A tree of draft tokens is verified with a second call, which takes each slot for a page.
        page_sizes = (runner.page_size, 1) if self.topk > 1 else (runner.page_size,)
        entries = (entry_for(_layer(each), runner.dtype, runner.kv_cache_dtype, page_sizes) for each in layers)
        preload(entries, torch.device(runner.device))

    def _init_flash_attention_functions(self, device_capability: object) -> None:
        self._fa_kernels = {3: (flash_attn_varlen_func, flash_attn_with_kvcache)}
        self._get_scheduler_metadata = self._get_fa_runtime_policy = None


def _refusals(runner: Any, layers: list[Any]) -> Iterator[str]:
    """What the parent class leaves to FlashAttention-4, or would run with the wrong mask, and what no kernel serves."""
    config = runner.model_config
    if config.attention_arch == AttentionArch.MLA:
        yield "SGLang's MLA path"
        return
    if config.is_multimodal and any(hasattr(each, name) for each in runner.model.modules() for name in _IMAGE_MASKS):
        yield "this model's own mask over image tokens"
    if runner.dtype not in (torch.bfloat16, torch.float16):
        yield f"a model in {runner.dtype}"
    elif runner.kv_cache_dtype not in (runner.dtype, torch.float8_e4m3fn) or runner.kv_cache_dtype_str == "mxfp8":
        yield f"--kv-cache-dtype {runner.kv_cache_dtype_str} with a model in {runner.dtype}"
    else:
        for sizes in {(layer.head_dim, layer.v_head_dim) for layer in layers}:
            if reason := kernel_refusal(runner.dtype, runner.kv_cache_dtype, *sizes):
                yield f"this model's heads ({reason})"
    if max(config.head_dim, *(max(layer.head_dim, layer.v_head_dim) for layer in layers), 0) > SGLANG.max_head_dim:
        yield f"heads larger than {SGLANG.max_head_dim}"
    if any(layer.window_anchor_at_start or layer.out_dtype is not None for layer in layers):
        yield "anchored windows or an output dtype of their own"


def _layer(layer: Any) -> Layer:
    causal = layer.attn_type == AttentionType.DECODER and not layer.is_cross_attention
    left = layer.sliding_window_size  # already without the query's own token
    window = (-1, -1) if left < 0 else (left, 0 if causal else left)
    heads = {"heads": layer.tp_q_head_num, "kv_heads": layer.tp_k_head_num}
    dims = {"head_dim": layer.head_dim, "head_dim_v": layer.v_head_dim}
    return Layer(**heads, **dims, causal=causal, window=window, softcap=layer.logit_cap or 0.0)
