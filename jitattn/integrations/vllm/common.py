"""What the backends for plain, MLA and sparse layers share."""
# mypy: disable-error-code="import-not-found, misc"

from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

from jitattn.aot.servers import VLLM
from jitattn.core.errors import JitAttnError, NotBuiltError
from jitattn.core.targets import arch_of
from jitattn.integrations.preload import kernel_refusal, preload

# What cannot give a token the same bits in every step, by the keyword with which vLLM asks for it.
_NOT_INVARIANT = {
    "use_dcp": "decode context parallelism merges partial results that depend on where a prompt is cut",
    "use_sparse": "vLLM sends a sparse layer's token to the dense or the sparse kernel by its batch mates",
    "use_mm_prefix": "an image's last token may go to the causal kernel (--language-model-only turns images off)",
}


class Backend(AttentionBackend):
    """vLLM's base classes decline most features that are not named."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return "JITATTN"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(VLLM.page_step)]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return kernel_refusal(torch.bfloat16, torch.bfloat16, 128, 128, arch_of(*capability)) is None

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any
    ) -> str | None:
        if kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype:
            return f"a {kv_cache_dtype} cache needs a model of that dtype, not {dtype}"
        return None

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def validate_configuration(cls, **asked: Any) -> list[str]:
        reasons: list[str] = super().validate_configuration(**asked)
        if asked["use_batch_invariant"]:
            reasons += [
                f"VLLM_BATCH_INVARIANT is set, but {why}" for name, why in _NOT_INVARIANT.items() if asked[name]
            ]
        return reasons


def num_splits() -> int:
    return 1 if envs.VLLM_BATCH_INVARIANT else 0


def layers_of(vllm_config: Any) -> dict[str, Any]:
    layers: dict[str, Any] = vllm_config.compilation_config.static_forward_context
    return layers


def refuse_own_spans(vllm_config: Any) -> None:
    if any(getattr(layer, "doc_range_segments", False) for layer in layers_of(vllm_config).values()):
        raise JitAttnError("jitattn does not serve this model's own two-way masks. Choose another backend.")


def preload_group(kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
    """For a builder of metadata. vLLM makes one for each group of layers, once it has settled the block size."""
    entries = {
        name: layer.impl.jitattn_entries(vllm_config.model_config.dtype, kv_cache_spec.block_size)
        for name, layer in layers_of(vllm_config).items()
        if hasattr(getattr(layer, "impl", None), "jitattn_entries")
    }
    try:
        preload([entry for name in layer_names for entry in entries.get(name, ())], device)
    except NotBuiltError:  # so that the error lists what the later groups lack too
        preload([entry for each in entries.values() for entry in each], device)
        raise
