"""`--attention-backend JITATTN`. It derives from vLLM's base classes, which decline most features not named here."""
# mypy: disable-error-code="import-not-found, misc"
# ruff: noqa: E402

import copy
from typing import Any, ClassVar

import torch
from torch import Tensor

from jitattn.aot.layer import Entry, Layer
from jitattn.aot.servers import VLLM
from jitattn.core.devices import arch_of
from jitattn.core.errors import JitAttnError, NotBuiltError
from jitattn.integrations.plugins import NOT_INVARIANT, check_release
from jitattn.integrations.preload import entry_for, kernel_refusal, preload
from jitattn.integrations.vllm import flash_attn_varlen_func

check_release("vllm")  # before the imports that another release may lack

from vllm import _custom_ops
from vllm.config import get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)
from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadata

_WITHOUT_A_CACHE = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


def _yes(*_: Any) -> bool:
    return True


def _has_fp8_cache(attn_type: str, kv_cache_dtype: str) -> bool:
    return attn_type not in _WITHOUT_A_CACHE and kv_cache_dtype.startswith("fp8")


class JitAttnBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]
    forward_includes_kv_cache_update = False

    supports_attn_type = supports_non_causal = supports_sliding_window = supports_sink = staticmethod(_yes)
    supports_per_head_quant_scales = staticmethod(_yes)

    @staticmethod
    def get_name() -> str:
        return "JITATTN"

    @staticmethod
    def get_impl_cls() -> type["JitAttnImpl"]:
        return JitAttnImpl

    @staticmethod
    def get_builder_cls() -> type["JitAttnMetadataBuilder"]:
        return JitAttnMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(VLLM.page_step)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return kernel_refusal(torch.bfloat16, torch.bfloat16, head_size, head_size) is None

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
    def validate_configuration(cls, **asked: Any) -> list[str]:
        """`supports_combination` is not told the kind of layer, and an encoder's keys are never fp8."""
        reasons: list[str] = super().validate_configuration(**asked | {"use_batch_invariant": False})
        if not reasons and _has_fp8_cache(asked["attn_type"], asked["kv_cache_dtype"] or "auto"):
            size = asked["head_size"]
            reasons += filter(None, [kernel_refusal(asked["dtype"], torch.float8_e4m3fn, size, size)])
        if asked.get("use_batch_invariant"):
            reasons.append(f"batch invariance (VLLM_BATCH_INVARIANT) is not served, as {NOT_INVARIANT}")
        return reasons


class JitAttnMetadataBuilder(AttentionMetadataBuilder):
    """Kernels schedule themselves from the lengths on the device, so there is nothing to prepare or to update."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_update_block_table = supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        """vLLM makes a builder for each group of layers, once it has settled the block size."""
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = get_layers_from_vllm_config(vllm_config, Attention)
        if any(getattr(layers.get(name), "doc_range_segments", False) for name in layer_names):  # set by the model
            raise JitAttnError("jitattn does not serve two-way masks over spans of a prompt. Choose another backend.")
        entries = {
            name: layer.impl.entry(layer.dtype, kv_cache_spec.block_size)
            for name, layer in layers.items()
            if isinstance(layer.impl, JitAttnImpl)
        }
        try:
            preload([entries[name] for name in layer_names if name in entries], device)
        except NotBuiltError:
            preload(entries.values(), device)  # so that the error lists what the later groups lack too
            raise

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        common = common_attn_metadata
        return FlashAttentionMetadata(
            num_actual_tokens=common.num_actual_tokens,
            max_query_len=common.max_query_len,
            query_start_loc=common.query_start_loc,
            max_seq_len=common.max_seq_len,
            seq_lens=common.seq_lens,
            block_table=common.block_table_tensor,
            slot_mapping=common.slot_mapping,
            causal=common.causal,
        )

    def update_block_table(self, metadata: Any, blk_table: Tensor, slot_mapping: Tensor) -> Any:
        updated = copy.copy(metadata)
        updated.block_table, updated.slot_mapping = blk_table, slot_mapping
        return updated

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        pass


class JitAttnImpl(AttentionImpl):
    """Queries stay at 16 bits over an fp8 cache."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.logits_soft_cap, self.sinks = float(scale), logits_soft_cap or 0.0, sinks
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.sliding_window = (-1, -1) if sliding_window is None else (sliding_window - 1, 0)
        self.attn_type, self.kv_cache_dtype = attn_type, kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self._has_cache = attn_type not in _WITHOUT_A_CACHE
        self._fp8 = _has_fp8_cache(attn_type, kv_cache_dtype)

    def entry(self, dtype: torch.dtype, block_size: int) -> Entry:
        causal = self.attn_type == AttentionType.DECODER
        dim = self.head_size
        sizes: dict[str, Any] = {"heads": self.num_heads, "kv_heads": self.num_kv_heads, "head_dim": dim}
        layer = Layer(**sizes, head_dim_v=dim, causal=causal, window=self._window(causal), softcap=self.logits_soft_cap)
        return entry_for(layer, dtype, torch.float8_e4m3fn if self._fp8 else dtype, [block_size] * self._has_cache)

    def _window(self, causal: bool) -> tuple[int, int]:
        left = self.sliding_window[0]
        return self.sliding_window if causal else (left, left)

    def _views(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """The cache is (blocks, heads, slots, 2 * dim), in any order in memory."""
        pages = kv_cache.transpose(1, 2)
        return pages[..., : self.head_size], pages[..., self.head_size :]

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self._has_cache:
            _custom_ops.reshape_and_cache_flash(
                key, value, *self._views(kv_cache), slot_mapping, self.kv_cache_dtype, layer._k_scale, layer._v_scale
            )

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("jitattn does not quantise its output. Turn fuse_attn_quant off.")
        if (step := attn_metadata) is None:  # the run that measures memory
            return output.zero_()
        if isinstance(step.causal, Tensor):
            raise NotImplementedError("jitattn does not mix causal and two-way requests in one batch.")
        tokens, causal = step.num_actual_tokens, step.causal and self._has_cache
        if self._has_cache:
            key, value = self._views(kv_cache.view(torch.float8_e4m3fn) if self._fp8 else kv_cache)
            keys = {"seqused_k": step.seq_lens, "block_table": step.block_table, "max_seqlen_k": step.max_seq_len}
        else:
            key, value = key[:tokens], value[:tokens]
            keys = {"cu_seqlens_k": step.query_start_loc, "max_seqlen_k": step.max_query_len}
        if self._fp8:
            keys |= {"k_descale": layer._k_scale, "v_descale": layer._v_scale}
        flash_attn_varlen_func(
            query[:tokens],
            key,
            value,
            step.max_query_len,
            step.query_start_loc,
            softmax_scale=self.scale,
            causal=causal,
            window_size=self._window(causal),
            softcap=self.logits_soft_cap,
            alibi_slopes=self.alibi_slopes,
            s_aux=self.sinks,
            out=output[:tokens],
            **keys,
        )
        return output
