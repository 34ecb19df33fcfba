"""What SGLang's backend for FlashAttention would run wrongly on jitattn, and what no kernel serves."""
# mypy: disable-error-code="import-not-found"

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from sglang.srt.configs.model_config import AttentionArch, is_deepseek_dsa

from jitattn.aot.layer import looks_absorbed
from jitattn.aot.servers import SGLANG
from jitattn.core.errors import JitAttnError
from jitattn.integrations.preload import kernel_refusal

# Methods with which a model makes a mask for one other backend, and leaves it out for the rest.
_IMAGE_MASKS = ("prepare_attn_masks", "_build_cross_attention_custom_mask")
# By the model's dtype. Over an fp8 cache the queries are fp8 too, and the result is then bfloat16.
_CACHE_DTYPES = {torch.bfloat16: (torch.bfloat16, torch.float8_e4m3fn), torch.float16: (torch.float16,)}


def refuse(reasons: Iterable[str]) -> None:
    if found := dict.fromkeys(reasons):
        raise JitAttnError(f"jitattn does not serve {', or '.join(found)}. Choose another attention backend.")


def of_flags(flags: Any, config: Any) -> Iterator[str]:
    """What shows before the weights load."""
    if flags.enable_deterministic_inference:
        if (flags.speculative_eagle_topk or 1) > 1:
            yield "a tree of drafts under deterministic inference, as SGLang merges it from two partial results"
        if flags.dcp_size > 1:
            yield "decode context parallelism under deterministic inference, as it merges the ranks' partial results"
    if config.attention_arch == AttentionArch.MLA:  # the sizes below are placeholders then
        yield from _of_mla(config)
        if flags.dcp_size > 1:
            yield "MLA under context parallelism in SGLang"
    else:
        sizes = (config.head_dim, config.v_head_dim), (config.swa_head_dim, config.swa_v_head_dim)
        yield from _of_heads(sizes, torch.bfloat16, torch.bfloat16)


def of_model(runner: Any, layers: list[Any], is_deterministic: bool) -> Iterator[str]:
    config = runner.model_config
    if config.attention_arch == AttentionArch.MLA:
        yield from _of_mla(config)
        layers = [layer for layer in layers if not looks_absorbed(layer.head_dim, layer.v_head_dim)]
    if config.is_multimodal and any(hasattr(each, name) for each in runner.model.modules() for name in _IMAGE_MASKS):
        yield "this model's own mask over image tokens"
    if runner.dtype not in _CACHE_DTYPES:
        yield f"a model in {runner.dtype}"
    elif runner.kv_cache_dtype not in _CACHE_DTYPES[runner.dtype] or runner.kv_cache_dtype_str == "mxfp8":
        yield f"--kv-cache-dtype {runner.kv_cache_dtype_str} with a model in {runner.dtype}"
    else:
        yield from _of_heads({(each.head_dim, each.v_head_dim) for each in layers}, runner.dtype, runner.kv_cache_dtype)
    if any(getattr(layer, name, None) for layer in layers for name in ("window_anchor_at_start", "out_dtype")):
        yield "anchored windows or an output dtype of their own"
    if is_deterministic and getattr(runner, "prefill_aware_swa", False):
        yield "windows that keep the prompt under deterministic inference, as a decode sees other keys than a prefill"


def _of_heads(sizes: Iterable[tuple[int, int]], dtype: torch.dtype, kv_dtype: torch.dtype) -> Iterator[str]:
    for each in sizes:
        too_large = max(each) > SGLANG.max_head_dim and f"in SGLang they end at {SGLANG.max_head_dim}"
        if reason := too_large or kernel_refusal(dtype, kv_dtype, *each):
            yield f"this model's heads ({reason})"


def _of_mla(config: Any) -> Iterator[str]:
    if is_deepseek_dsa(config.hf_config):
        yield "sparse attention in SGLang"
    elif (size := config.kv_lora_rank + config.qk_rope_head_dim) not in SGLANG.latent_dims:
        yield f"MLA with keys of {size}"
