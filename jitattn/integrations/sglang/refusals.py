"""What SGLang's backend for FlashAttention would run wrongly on jitattn, and what no kernel serves."""
# mypy: disable-error-code="import-not-found"

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import attention_backends_of
from sglang.srt.configs.model_config import AttentionArch, is_deepseek_dsa, is_deepseek_v4
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_platform

from jitattn.aot.layer import looks_absorbed
from jitattn.aot.servers import SGLANG
from jitattn.core.errors import JitAttnError
from jitattn.integrations.preload import kernel_refusal
from jitattn.integrations.sglang import gemma

# Methods with which a model makes a mask for one other backend, and leaves it out for the rest.
_IMAGE_MASKS = ("prepare_attn_masks", "_build_cross_attention_custom_mask")
_OWN_IMAGE_MASKS = ("Gemma4UnifiedForConditionalGeneration", "MossVLForConditionalGeneration")
_ANCHORED_DRAFTS = ("Inkling2ForConditionalGenerationMTP",)  # their own code anchors each local layer's window
_SPARSE_MODELS = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")
# Other towers pass masks, windows or padded batches, each with a meaning of its own.
_TOWERS = ("gemma3", "gemma4", "qwen2_5_vl")
# By the model's dtype. Over an fp8 cache the queries are fp8 too, and the result is then bfloat16.
_CACHE_DTYPES = {torch.bfloat16: (torch.bfloat16, torch.float8_e4m3fn), torch.float16: (torch.float16,)}
_CACHE_FLAGS = {"bf16": torch.bfloat16, "bfloat16": torch.bfloat16, "fp8_e4m3": torch.float8_e4m3fn}


def refuse(reasons: Iterable[str]) -> None:
    if found := dict.fromkeys(reasons):
        raise JitAttnError(f"jitattn does not serve {', or '.join(found)}. Choose another attention backend.")


def of_architecture(name: str) -> Iterator[str]:
    """What shows before SGLang adapts its flags to the model."""
    if name == "DiffusionGemmaForBlockDiffusion":
        yield "DiffusionGemma, which makes its masks for other backends only"


def of_dsa_choice(flags: Any, config: Any) -> Iterator[str]:
    """What shows before the choice of jitattn becomes one of SGLang's kernels for sparse layers."""
    if (name := config.hf_config.architectures[0]) not in _SPARSE_MODELS:
        yield f"the sparse layers of {name} in SGLang"
    if flags.dsa_prefill_backend or flags.dsa_decode_backend:
        yield "sparse layers beside --dsa-prefill-backend or --dsa-decode-backend, which choose other kernels"
    yield from _of_sparse_choice(flags)


def of_v4_choice(flags: Any, config: Any) -> Iterator[str]:
    """Likewise. In most of these, SGLang would leave the two calls that jitattn takes over."""
    from sglang.srt.layers.attention.dsv4.sparse_prefill_utils import use_dsv4_q8kv8_sparse_prefill

    if config.hf_config.model_type != "deepseek_v4":
        yield f"{config.hf_config.model_type} in SGLang"
    if {flags.dsv4_attn_backend, flags.dsv4_prefill_backend} != {"auto"} or use_dsv4_q8kv8_sparse_prefill():
        yield "DeepSeek V4 beside another choice of its kernels, such as --dsv4-attn-backend or --dsv4-prefill-backend"
    if flags.kv_cache_dtype not in ("auto", "fp8_e4m3") or envs.SGLANG_DSV4_KV_LAYOUT.get().lower() != "v4":
        yield "DeepSeek V4 with another --kv-cache-dtype or SGLANG_DSV4_KV_LAYOUT than its default"
    if get_platform().is_sm120:
        yield "DeepSeek V4 on sm_120, for which SGLang calls kernels of its own"
    if flags.dcp_size > 1:
        yield "DeepSeek V4 under decode context parallelism"
    yield from _of_sparse_choice(flags)


def _of_sparse_choice(flags: Any) -> Iterator[str]:
    if set(attention_backends_of(flags)) != {"jitattn"}:
        yield "sparse layers under the name fa3, or for only one of prefill and decode"
    if flags.enable_deterministic_inference:
        yield "sparse layers under deterministic inference, as a token's batch mates decide which kernel it gets"
    if flags.enable_hisparse or flags.enable_prefill_cp:
        yield "sparse layers under HiSparse or prefill context parallelism"


def of_flags(flags: Any, config: Any) -> Iterator[str]:
    """What shows before the model is built."""
    yield from _of_config(config, flags.kv_cache_dtype)
    if flags.enable_deterministic_inference:
        if (flags.speculative_eagle_topk or 1) > 1:
            yield "a tree of drafts under deterministic inference, as SGLang merges it from two partial results"
        if flags.dcp_size > 1:
            yield "decode context parallelism under deterministic inference, as it merges the ranks' partial results"
    if gemma.two_way_layers(config):
        if flags.enable_deterministic_inference:
            yield "two-way masks under deterministic inference, as a cached prefix may change a token's kernel"
        if flags.enable_prefill_cp or flags.dcp_size > 1:
            yield "two-way masks over images under context parallelism"
    elif config.hf_config.architectures[0] in _OWN_IMAGE_MASKS and config.is_multimodal:
        yield "this model's own mask over image tokens"
    if config.attention_arch == AttentionArch.MLA:
        has_kernels = config.dtype == torch.bfloat16 and flags.kv_cache_dtype in ("bf16", "bfloat16", "fp8_e4m3")
        if is_deepseek_dsa(config.hf_config) and not has_kernels:
            yield f"sparse layers in {config.dtype} with --kv-cache-dtype {flags.kv_cache_dtype}"
        if flags.dcp_size > 1:
            yield "MLA under context parallelism in SGLang"


def of_draft(flags: Any, config: Any) -> Iterator[str]:
    """What shows before the target is built, whose weights load ahead of the draft's."""
    cache_flag = flags.speculative_draft_kv_cache_dtype or flags.kv_cache_dtype
    reasons = list(_of_config(config, cache_flag))
    if config.dtype == torch.float16 and config.quantization:
        reasons += of_checkpoint(_quantisation(flags, config), config.dtype, cache_flag)
    if config.hf_config.architectures[0] in _ANCHORED_DRAFTS and config.hf_config.local_layer_ids:
        reasons.append("anchored windows")
    yield from (f"{reason} in the draft" for reason in reasons)
    if is_deepseek_dsa(config.hf_config) or is_deepseek_v4(config.hf_config):
        yield "a draft's sparse layers by --speculative-draft-attention-backend (they follow the target's)"


def of_tower(config: Any) -> Iterator[str]:
    if (family := config.hf_config.model_type) not in _TOWERS:
        yield f"the tower of {family} in SGLang (it serves those of {', '.join(_TOWERS)})"
    if envs.SGLANG_VIT_ENABLE_CUDA_GRAPH.get():
        yield "a tower under SGLANG_VIT_ENABLE_CUDA_GRAPH, which knows its backends by name"


def of_checkpoint(quantisation: Any, dtype: torch.dtype, cache_flag: str) -> Iterator[str]:
    """Under `auto`, a quantised checkpoint chooses the cache's dtype."""
    algorithm = getattr(quantisation, "kv_cache_quant_algo", None)
    if cache_flag == "auto" and str(algorithm).upper() == "FP8":
        yield from _of_dtypes(dtype, torch.float8_e4m3fn, "auto, which this checkpoint makes fp8,")


def of_windows(model: Any, is_deterministic: bool) -> Iterator[str]:
    """What shows once the model is built, and before its weights load."""
    from sglang.srt.layers.radix_attention import RadixAttention  # the process that reads the flags needs no layers

    layers = (module for module in model.modules() if isinstance(module, RadixAttention))
    if any(getattr(layer, name, None) for layer in layers for name in ("window_anchor_at_start", "out_dtype")):
        yield "anchored windows or an output dtype of their own"
    if is_deterministic and hasattr(model, "is_prefill_aware_swa") and model.is_prefill_aware_swa():
        yield "windows that keep the prompt under deterministic inference, as a decode sees other keys than a prefill"


def of_model(runner: Any, layers: list[Any], is_deterministic: bool) -> Iterator[str]:
    """The last look, at the layers and the cache as they were really made."""
    config = runner.model_config
    if config.attention_arch == AttentionArch.MLA:
        yield from _of_mla(config)
        layers = [layer for layer in layers if not looks_absorbed(layer.head_dim, layer.v_head_dim)]
    has_mask = any(hasattr(each, name) for each in runner.model.modules() for name in _IMAGE_MASKS)
    if config.is_multimodal and has_mask and config.hf_config.model_type not in gemma.WITH_IMAGES:
        yield "this model's own mask over image tokens"
    cache = None if runner.kv_cache_dtype_str == "mxfp8" else runner.kv_cache_dtype
    if reasons := list(_of_dtypes(runner.dtype, cache, runner.kv_cache_dtype_str)):
        yield from reasons
    else:
        yield from _of_heads({(each.head_dim, each.v_head_dim) for each in layers}, runner.dtype, runner.kv_cache_dtype)
    yield from of_windows(runner.model, is_deterministic)


def _quantisation(flags: Any, config: Any) -> Any:
    """As the loader will read it. Each method spells the cache's dtype in its own way, some in a file of their own."""
    with contextlib.suppress(Exception):  # a method may need a worker's state. `of_model` then sees the cache itself.
        from sglang.srt.configs.load_config import LoadConfig
        from sglang.srt.model_loader.weight_utils import get_quant_config

        return get_quant_config(config, LoadConfig(download_dir=flags.download_dir), {})
    return None


def _of_config(config: Any, cache_flag: str) -> Iterator[str]:
    cache = config.dtype if cache_flag == "auto" else _CACHE_FLAGS.get(cache_flag)
    yield from _of_dtypes(config.dtype, cache, cache_flag)
    if config.attention_arch == AttentionArch.MLA:  # the sizes below are placeholders then
        yield from _of_mla(config)
    else:
        sizes = (config.head_dim, config.v_head_dim), (config.swa_head_dim, config.swa_v_head_dim)
        yield from _of_heads(sizes, torch.bfloat16, torch.bfloat16)


def _of_dtypes(dtype: torch.dtype, cache: torch.dtype | None, flag: str) -> Iterator[str]:
    if dtype not in _CACHE_DTYPES:
        yield f"a model in {dtype}"
    elif cache not in _CACHE_DTYPES[dtype]:
        yield f"--kv-cache-dtype {flag} with a model in {dtype}"


def _of_heads(sizes: Iterable[tuple[int, int]], dtype: torch.dtype, kv_dtype: torch.dtype) -> Iterator[str]:
    for each in sizes:
        if reason := kernel_refusal(dtype, kv_dtype, *each):
            yield f"this model's heads ({reason})"


def _of_mla(config: Any) -> Iterator[str]:
    if (size := config.kv_lora_rank + config.qk_rope_head_dim) not in SGLANG.latent_dims:
        yield f"MLA with keys of {size}"
