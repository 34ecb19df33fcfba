"""The sparse MLA layers of DeepSeek V3.2 and GLM-5. vLLM runs the indexer, and turns its choices into slots."""
# mypy: disable-error-code="import-not-found, misc"

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows, flat_kv_row_view

from jitattn.aot.layer import Entry, Layer
from jitattn.aot.servers import VLLM
from jitattn.api.sparse import sparse_attention
from jitattn.integrations.preload import entry_for
from jitattn.integrations.vllm.common import Backend, preload_group
from jitattn.integrations.vllm.mla import MOST_ABSORBED_QUERIES
from jitattn.integrations.vllm.mla_prefill import prefill_entry, take_prefills

_PACKED = "fp8_ds_mla"


class SparseBackend(Backend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*Backend.supported_kv_cache_dtypes, _PACKED]

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [*VLLM.latent_dims]

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(64)]  # the indexer's cache has the same blocks

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return align_blocks_to_rows(spec)

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any
    ) -> str | None:
        if kv_cache_dtype in ("fp8", "fp8_e4m3"):  # vLLM reads these as the packed cache only for a backend of its own
            return f"the fp8 cache of sparse layers is packed: pass --kv-cache-dtype {_PACKED}"
        if kv_cache_dtype == _PACKED and dtype != torch.bfloat16:
            return f"an {_PACKED} cache needs a model in bfloat16, not {dtype}"
        return super().supports_combination(head_size, dtype, kv_cache_dtype)

    @staticmethod
    def get_impl_cls() -> type:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> type:
        return SparseMetadataBuilder


class SparseMetadataBuilder(SparseMLACommonMetadataBuilder):
    """Prefills whose keys are all chosen take the dense path."""

    metadata_cls = SparseMLACommonMetadata
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        take_prefills(layer_names, vllm_config)
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(MOST_ABSORBED_QUERIES, supports_spec_as_decode=True)
        preload_group(kv_cache_spec, layer_names, vllm_config, device)


class SparseImpl(SparseMLACommonImpl):
    supports_pcp = False
    group_conversion_decode_only = True  # layers that share a choice of keys also share its slots, when decoding

    def jitattn_entries(self, dtype: torch.dtype, block_size: int) -> list[Entry]:
        layer = Layer(self.num_heads, 1, self.head_size, self.kv_lora_rank).but(qv=True, sparse=True)
        kv_dtype = torch.float8_e4m3fn if self.kv_cache_dtype == _PACKED else dtype
        return [prefill_entry(self, dtype), entry_for(layer, dtype, kv_dtype, ())]

    def _forward_mqa_kernel(
        self, q: Any, kv_cache: Tensor, topk_indices: Tensor, valid_counts: Tensor, *, block_size: int, **_: Any
    ) -> tuple[Tensor, None]:
        if isinstance(q, tuple):
            parts, q = q, q[0].new_empty(*q[0].shape[:2], self.head_size)
            _custom_ops.concat_mla_q(*parts, q)
        slots = flat_kv_row_view(kv_cache, block_size)[0].unsqueeze(1)
        return sparse_attention(q, slots, topk_indices, topk_length=valid_counts, softmax_scale=self.scale), None
