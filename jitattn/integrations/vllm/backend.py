"""Plain attention layers: decoders, encoders and cross-attention."""
# mypy: disable-error-code="import-not-found, misc"

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import get_dcp_group, get_dcp_world_size_and_rank
from vllm.v1.attention.backend import AttentionCGSupport, AttentionImpl, AttentionMetadataBuilder, AttentionType
from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadata
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens
from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs, dcp_a2a_lse_reduce
from vllm.v1.attention.ops.merge_attn_states import merge_attn_states

from jitattn.aot.layer import Entry, Layer
from jitattn.api.rotate import Rotation, rotate_and_scatter
from jitattn.api.scatter import quantised, scatter
from jitattn.core.errors import JitAttnError
from jitattn.core.targets import HOPPER
from jitattn.dispatch.describe import device_of
from jitattn.families.cuda.recipes import MAX_PREFILL_HEAD_DIM
from jitattn.integrations import spans
from jitattn.integrations.preload import entry_for, kernel_refusal
from jitattn.integrations.vllm import context_parallel, flash_attn_varlen_func
from jitattn.integrations.vllm.common import Backend, num_splits, preload_group, refuse_own_spans

_WITHOUT_A_CACHE = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
# From so many queries and keys on, fp8 queries gain a prefill more than quantising them costs.
_LONG_QUERIES, _LONG_KEYS = 512, 2048


def _yes(*_: Any) -> bool:
    return True


class JitAttnBackend(Backend):
    forward_includes_kv_cache_update = False

    supports_attn_type = supports_non_causal = supports_sliding_window = supports_sink = staticmethod(_yes)
    supports_per_head_quant_scales = supports_mm_prefix = staticmethod(_yes)

    @staticmethod
    def get_impl_cls() -> type:
        return JitAttnImpl

    @staticmethod
    def get_builder_cls() -> type:
        return JitAttnMetadataBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return kernel_refusal(torch.bfloat16, torch.bfloat16, head_size, head_size) is None

    @classmethod
    def validate_configuration(cls, **asked: Any) -> list[str]:
        reasons = super().validate_configuration(**asked)
        if asked["use_dcp"] and asked["use_mm_prefix"]:
            reasons.append("two-way masks over images are not served under decode context parallelism")
        return reasons


@dataclass
class Metadata(FlashAttentionMetadata):
    mm_prefix_range: spans.Pieces | None = None  # Gemma 4 clears it by this name, for the layers that stay causal


class JitAttnMetadataBuilder(AttentionMetadataBuilder):
    """Kernels schedule themselves from the lengths on the device, so a plain step has nothing to prepare."""

    supports_update_block_table = supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        refuse_own_spans(vllm_config)  # a loader of a plugin's may build its model unseen
        self._has_spans = vllm_config.model_config.is_mm_prefix_lm
        parallel = vllm_config.parallel_config
        is_sharded = parallel.decode_context_parallel_size > 1 and kv_cache_spec.dcp_sharded
        self._shard = *get_dcp_world_size_and_rank(is_sharded), parallel.cp_kv_cache_interleave_size
        self._context_lens: Tensor | None = None
        if is_sharded:  # graphs keep its address
            self._context_lens = torch.zeros(
                vllm_config.scheduler_config.max_num_seqs, dtype=torch.int32, device=device
            )
            self.supports_draft_decode_metadata_update = False
        preload_group(kv_cache_spec, layer_names, vllm_config, device)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """A graph would replay the causal call for a step with an image in it."""
        has_spans = vllm_config.model_config.is_mm_prefix_lm
        return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE if has_spans else AttentionCGSupport.ALWAYS

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Metadata:
        common = common_attn_metadata
        step = Metadata(
            num_actual_tokens=common.num_actual_tokens,
            max_query_len=common.max_query_len,
            query_start_loc=common.query_start_loc,
            max_seq_len=common.max_seq_len,
            seq_lens=common.seq_lens,
            block_table=common.block_table_tensor,
            slot_mapping=common.slot_mapping,
            causal=common.causal,
        )
        if self._has_spans and common.max_query_len > 1 and any((common.mm_req_doc_ranges or {}).values()):
            on_the_host = common.query_start_loc_cpu.tolist(), common.seq_lens_cpu_upper_bound.tolist()
            step.mm_prefix_range = spans.pieces_of(common.mm_req_doc_ranges, *on_the_host, common.seq_lens)
        if self._context_lens is not None:
            local = get_dcp_local_seq_lens(common.seq_lens - common.query_start_loc.diff(), *self._shard)
            step.dcp_context_kv_lens = self._context_lens[: len(local)].copy_(local.clamp(min=0))
        return step

    def update_block_table(self, metadata: Any, blk_table: Tensor, slot_mapping: Tensor) -> Any:
        updated = copy.copy(metadata)
        updated.block_table, updated.slot_mapping = blk_table, slot_mapping
        return updated

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        pass


def _ranks(backend: str) -> context_parallel.Ranks:
    group, combine = get_dcp_group(), dcp_a2a_lse_reduce if backend == "a2a" else cp_lse_ag_out_rs
    return context_parallel.Ranks(
        gather=lambda q: group.all_gather(q.contiguous(), dim=1),
        combine=lambda out, lse: combine(out, lse, group, return_lse=True),
        merge=merge_attn_states,
    )


class JitAttnImpl(AttentionImpl):
    """Over an fp8 cache, queries are fp8 only in a step with a long prefill."""

    supports_dcp = can_return_lse_for_decode = True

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
        self._has_cache = self.takes_rotation = attn_type not in _WITHOUT_A_CACHE
        self._fp8 = self._has_cache and kv_cache_dtype.startswith("fp8")
        self._num_splits, config = num_splits(), get_current_vllm_config()
        keeps_queries = self._num_splits == 1 or config.attention_config.disable_flashinfer_q_quantization
        self._may_quantise = self._fp8 and head_size <= MAX_PREFILL_HEAD_DIM and not keeps_queries
        if self.dcp_world_size > 1:
            unserved = {
                "a sliding window": sliding_window is not None,
                "sinks": sinks is not None,
                "ALiBi": alibi_slopes is not None,
                "a cache shared between layers": kv_sharing_target_layer_name is not None,
                "an encoder": attn_type != AttentionType.DECODER,
            }
            for name in filter(unserved.get, unserved):
                raise JitAttnError(f"jitattn does not serve {name} under decode context parallelism.")
            self._ranks = _ranks(config.parallel_config.dcp_comm_backend)

    def jitattn_entries(self, dtype: torch.dtype, block_size: int) -> list[Entry]:
        causal = self.attn_type == AttentionType.DECODER
        dim = self.head_size
        sizes: dict[str, Any] = {"heads": self.num_heads, "kv_heads": self.num_kv_heads, "head_dim": dim}
        layer = Layer(**sizes, head_dim_v=dim, causal=causal, window=self._window(causal), softcap=self.logits_soft_cap)
        cache = torch.float8_e4m3fn if self._fp8 else dtype, [block_size] * self._has_cache
        return [entry_for(layer.but(heads=layer.heads * ranks), dtype, *cache) for ranks in {1, self.dcp_world_size}]

    def _window(self, causal: bool) -> tuple[int, int]:
        left = self.sliding_window[0]
        return self.sliding_window if causal else (left, left)

    def _views(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """The cache is (blocks, heads, slots, 2 * dim), in any order in memory."""
        pages = (kv_cache.view(torch.float8_e4m3fn) if self._fp8 else kv_cache).transpose(1, 2)
        return pages[..., : self.head_size], pages[..., self.head_size :]

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self._has_cache:
            keys, values = self._views(kv_cache)
            scatter(key, keys, value, values, slot_mapping, *((layer._k_scale, layer._v_scale) if self._fp8 else ()))

    def rotate_and_write(
        self, layer: Any, rotation: Rotation, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, slots: Tensor, step: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns what `forward` takes. That reads the new keys only under context parallelism."""
        quantises = self._may_quantise and step is not None and self._gains_by_fp8(q, step)
        q_out = q.new_empty(q.shape, dtype=torch.float8_e4m3fn if quantises else q.dtype)
        k_out = k.new_empty(k.shape) if self.dcp_world_size > 1 else None
        if step is not None:  # or it is the run that measures memory
            keys, values = self._views(cache)
            descales = (layer._q_scale if quantises else None, layer._k_scale, layer._v_scale) if self._fp8 else ()
            rotate_and_scatter(rotation, q, q_out, k, keys, v, values, slots, k_out, *descales)
        return q_out, k if k_out is None else k_out, v

    def _gains_by_fp8(self, q: Tensor, step: Metadata) -> bool:
        """Only Hopper's kernels multiply in fp8. Their output is then bfloat16. A graph is replayed for any lengths."""
        is_long = step.max_query_len >= _LONG_QUERIES and step.max_seq_len >= _LONG_KEYS
        is_one_call = step.dcp_context_kv_lens is None and step.mm_prefix_range is None
        gains = is_long and is_one_call and q.dtype == torch.bfloat16 and device_of(q.device).arch == HOPPER
        return gains and not (q.is_cuda and torch.cuda.is_current_stream_capturing())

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
        q, out = query[:tokens], output[:tokens]
        options = {"max_seqlen_q": step.max_query_len, "softmax_scale": self.scale, "softcap": self.logits_soft_cap}
        options["num_splits"] = self._num_splits
        if self._has_cache:
            k, v = self._views(kv_cache)
            keys = {"seqused_k": step.seq_lens, "block_table": step.block_table, "max_seqlen_k": step.max_seq_len}
        else:
            k, v = key[:tokens], value[:tokens]
            keys = {"cu_seqlens_k": step.query_start_loc, "max_seqlen_k": step.max_query_len}
        descales = {"k_descale": layer._k_scale, "v_descale": layer._v_scale} if self._fp8 else {}
        if step.dcp_context_kv_lens is not None:
            context = keys | descales | {"k": k, "v": v, "seqused_k": step.dcp_context_kv_lens}
            options["cu_seqlens_q"] = step.query_start_loc
            context_parallel.attend(q, key[:tokens], value[:tokens], out, self._ranks, context, causal, **options)
            return output
        options |= descales | {"alibi_slopes": self.alibi_slopes, "s_aux": self.sinks, "out": out}
        if causal and step.mm_prefix_range is not None:
            spans.attend(q, k, v, step.mm_prefix_range, step.block_table, self.sliding_window[0], **options)
        else:
            if self._may_quantise and self._gains_by_fp8(q, step):
                q = quantised(q.reshape(tokens, self.num_kv_heads, -1), layer._q_scale).view(q.shape)
            if q.dtype == torch.float8_e4m3fn:
                options["q_descale"] = layer._q_scale  # one, or one for each KV head
            options |= keys | {"causal": causal, "window_size": self._window(causal)}
            flash_attn_varlen_func(q, k, v, cu_seqlens_q=step.query_start_loc, **options)
        return output
