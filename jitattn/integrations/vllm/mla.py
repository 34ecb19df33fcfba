"""MLA layers. vLLM projects, and gathers a cached prefix. The attention of both its paths is jitattn's."""
# mypy: disable-error-code="import-not-found, misc"

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport

from jitattn.aot.layer import Entry, Layer
from jitattn.aot.servers import VLLM, VLLM_LATENT_PAGE_SIZE
from jitattn.api.rotate import Rotation, rotate_and_scatter
from jitattn.api.scatter import scatter
from jitattn.integrations.preload import entry_for
from jitattn.integrations.vllm import flash_attn_varlen_func
from jitattn.integrations.vllm.common import Backend, layers_of, num_splits, preload_group
from jitattn.integrations.vllm.latent import take_projections
from jitattn.integrations.vllm.mla_prefill import (
    Prefill,
    attend_to_whole_prompts,
    prefill_entry,
    take_prefills,
    whole_prompts,
)

# Up to so many queries attend straight to the latent cache. That takes 3.4 times the arithmetic for a pair, but
# spares projecting and copying each cached key, whose arithmetic alone equals that of 170 queries.
MOST_ABSORBED_QUERIES = 256


class MLABackend(Backend):
    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [*VLLM.latent_dims]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return VLLM_LATENT_PAGE_SIZE

    @staticmethod
    def get_impl_cls() -> type:
        return MLAImpl

    @staticmethod
    def get_builder_cls() -> type:
        return MLAMetadataBuilder


@dataclass
class Decodes(MLACommonDecodeMetadata):
    query_start_loc: Tensor
    max_query_len: int
    max_seq_len: int


@dataclass
class Metadata(MLACommonMetadata):
    whole_prompts: Any = None


class MLAMetadataBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = MOST_ABSORBED_QUERIES  # vLLM lowers it to 1 under context parallelism

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        take_prefills(layer_names, vllm_config)
        for name in layer_names:
            take_projections(layers_of(vllm_config)[name], vllm_config)
        if envs.VLLM_BATCH_INVARIANT:  # the projected form has other bits, and merges a prefix in by chunks
            self.reorder_batch_threshold = sys.maxsize
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, Metadata)
        preload_group(kv_cache_spec, layer_names, vllm_config, device)
        # An fp8 cache has rounded the new tokens, and a rank's cache has only some of them.
        caches_new_tokens = kv_cache_spec.dtype == vllm_config.model_config.dtype and self.dcp_world_size == 1
        self._takes_whole_prompts = caches_new_tokens and isinstance(self._prefill_backend, Prefill)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Metadata:
        step: Metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if self._takes_whole_prompts and step.prefill and step.prefill.chunked_context:
            seq_lens = common_attn_metadata.seq_lens_cpu_upper_bound[step.num_decodes : step.num_reqs]
            step.whole_prompts = whole_prompts(self, step.prefill, seq_lens)  # that bound is exact for a prefill
        return step

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        max_seq_len: int,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
    ) -> Decodes:
        if max_query_len == self.reorder_batch_threshold:  # a prefill's length, which would keep keys from being split
            max_query_len = int(query_start_loc_cpu.diff().max())
        lengths = query_start_loc_device, max(max_query_len, 1), max_seq_len
        return Decodes(block_table_tensor, seq_lens_device, dcp_tot_seq_lens_device, *lengths)


class MLAImpl(MLACommonImpl):
    supports_pcp = False
    supports_dcp = can_return_lse_for_decode = takes_rotation = True

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.supports_quant_query_input = False  # queries stay at 16 bits over an fp8 cache
        self._fp8 = self.kv_cache_dtype.startswith("fp8")
        self._num_splits = num_splits()

    def jitattn_entries(self, dtype: torch.dtype, block_size: int) -> list[Entry]:
        absorbed = Layer(self.num_heads * self.dcp_world_size, 1, self.head_size, self.kv_lora_rank).but(qv=True)
        kv_dtype = torch.float8_e4m3fn if self._fp8 else dtype
        return [prefill_entry(self, dtype), entry_for(absorbed, dtype, kv_dtype, [block_size])]

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():
            (latents, ropes), descale = self._views(kv_cache), k_scale if self._fp8 and not skip_scale else None
            latent, rope, slots = kv_c_normed[:, None], k_pe.flatten(1)[:, None], slot_mapping.flatten()
            scatter(latent, latents, rope, ropes, slots, descale, descale)

    def rotate_and_write(
        self,
        layer: Any,
        rotation: Rotation,
        q: Tensor,
        latent: Tensor,
        k: Tensor,
        cache: Tensor,
        slots: Tensor,
        step: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns what the layer attends with. The queries turn in place, as in the model's own code."""
        k_out = k.new_empty(k.shape)
        if step is not None:  # or it is the run that measures memory
            (latents, ropes), descale = self._views(cache), layer._k_scale if self._fp8 else None
            rope, written = q[..., self.qk_nope_head_dim :], (k, ropes, latent[:, None], latents, slots.flatten())
            rotate_and_scatter(rotation, rope, rope, *written, k_out, None, descale, descale)
        return q, latent, k_out

    def _views(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        cache = (kv_cache.view(torch.float8_e4m3fn) if self._fp8 else kv_cache).unsqueeze(2)
        return cache[..., : self.kv_lora_rank], cache[..., self.kv_lora_rank :]

    def _concat_k_nope_k_pe(self, k_nope: Tensor, k_pe: Tensor) -> Tensor:
        """One launch, where vLLM makes two slow copies."""
        tokens, heads, nope = k_nope.shape
        k = k_nope.new_empty(tokens, heads, nope + k_pe.shape[-1])
        scatter(k_nope, k[..., :nope], k_pe.expand(tokens, heads, -1), k[..., nope:])
        return k

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Any,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        """With nothing to merge, the kernel writes the layer's output, to which vLLM would copy its result."""
        step = attn_metadata.prefill
        is_plain = isinstance(step.prefill_backend, Prefill) and output_scale is None and step.q_data_type == q.dtype
        if is_plain and attn_metadata.whole_prompts:
            out = output.view(-1, self.num_heads, self.v_head_dim)
            attend_to_whole_prompts(self, attn_metadata, q, kv_c_and_k_pe_cache, k_scale, out)
        elif is_plain and step.chunked_context is None:
            projected = self.kv_b_proj(kv_c_normed)[0].unflatten(1, (self.num_heads, -1))
            k_nope, v = projected.split_with_sizes((self.qk_nope_head_dim, self.v_head_dim), 2)
            k = self._concat_k_nope_k_pe(k_nope, k_pe)
            step.prefill_backend.run_prefill_new_tokens(q, k, v, False, output.view(v.shape))
        else:
            super().forward_mha(q, kv_c_normed, k_pe, kv_c_and_k_pe_cache, attn_metadata, k_scale, output, output_scale)

    def forward_mqa(self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any) -> Any:
        rank, step, cache = self.kv_lora_rank, attn_metadata.decode, kv_c_and_k_pe_cache.unsqueeze(2)
        q_latent, q_rope = q if isinstance(q, tuple) else (q[..., :rank], q[..., rank:])
        descale = layer._k_scale if self._fp8 else None
        result = flash_attn_varlen_func(
            q_rope,
            cache[..., rank:],
            cache[..., :rank],
            step.max_query_len,
            step.query_start_loc,
            step.max_seq_len,
            seqused_k=step.seq_lens,
            q_v=q_latent,
            softmax_scale=self.scale,
            causal=True,
            block_table=step.block_table,
            return_softmax_lse=self.need_to_return_lse_for_decode,
            k_descale=descale,
            v_descale=descale,
            num_splits=self._num_splits,
        )
        return (result[0], result[1].T) if self.need_to_return_lse_for_decode else (result, None)
