"""MLA's prefills, over keys and values that vLLM has projected out of the latent."""
# mypy: disable-error-code="import-not-found, misc"

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import build_mla_chunked_context_metadata
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from jitattn.aot.layer import Entry, Layer
from jitattn.integrations.preload import entry_for
from jitattn.integrations.vllm import flash_attn_varlen_func
from jitattn.integrations.vllm.common import layers_of


class Prefill(MLAPrefillBackend):
    @staticmethod
    def get_name() -> str:
        return "JITATTN"

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self, q: Tensor, k: Tensor, v: Tensor, return_softmax_lse: bool, out: Tensor | None = None, **more: Any
    ) -> Any:
        step = self._prefill_metadata
        lengths = step.max_query_len, step.query_start_loc
        options = {"softmax_scale": self.scale, "return_softmax_lse": return_softmax_lse, "out": out}
        return flash_attn_varlen_func(q, k, v, *lengths, *lengths, causal=True, **options, **more)

    def run_prefill_context_chunk(self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None) -> Any:
        return _attend_to(chunk, q, k, v, softmax_scale=self.scale, return_softmax_lse=True, out=out)


def _attend_to(chunk: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    lengths = chunk.max_query_len, chunk.query_start_loc, chunk.max_seq_len, chunk.cu_seq_lens
    return flash_attn_varlen_func(q, k, v, *lengths, **options)


def take_prefills(layer_names: list[str], vllm_config: Any) -> None:
    """vLLM chooses their backend apart. It stays if the user has named it."""
    if vllm_config.attention_config.mla_prefill_backend is None:
        for layer in map(layers_of(vllm_config).__getitem__, layer_names):
            if (old := layer.prefill_backend) is not None:
                sizes = old.kv_lora_rank, old.qk_nope_head_dim, old.qk_rope_head_dim, old.v_head_dim
                layer.prefill_backend = Prefill(old.num_heads, old.scale, *sizes, vllm_config)


def prefill_entry(impl: Any, dtype: torch.dtype) -> Entry:
    return entry_for(Layer(impl.num_heads, impl.num_heads, impl.qk_head_dim, impl.v_head_dim), dtype, dtype, ())


def whole_prompts(builder: Any, prefills: Any, seq_lens: Tensor) -> Any:
    """A plan that gathers each prefill's cached prefix and its new tokens as one chunk. None if they make several."""
    if int(seq_lens.sum()) > builder.chunked_prefill_workspace_size:
        return None
    plan = build_mla_chunked_context_metadata(
        context_lens_cpu=seq_lens,
        prefill_query_start_loc_cpu=torch.nn.functional.pad(prefills.query_lens_cpu.cumsum(0), (1, 0)),
        chunked_prefill_workspace=builder.chunked_prefill_workspace,
        chunked_prefill_workspace_size=builder.chunked_prefill_workspace_size,
        block_size=builder.page_size,
        align_chunk_to_block=True,
        device=builder.device,
        dcp_world_size=1,
        dcp_local_block_size=builder.dcp_local_block_size,
        dcp_virtual_block_size=builder.dcp_virtual_block_size,
    )
    return plan if len(plan.chunks) == 1 and not plan.empty_token_slices else None


@dataclass
class _CausalChunk:
    """Stands for the backend while vLLM gathers and projects a chunk of whole prompts."""

    scale: float
    out: Tensor

    def run_prefill_context_chunk(self, chunk: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, None]:
        return _attend_to(chunk, q, k, v, softmax_scale=self.scale, causal=True, out=self.out[chunk.token_slice]), None


def attend_to_whole_prompts(impl: Any, step: Any, q: Tensor, cache: Tensor, k_scale: Tensor, out: Tensor) -> None:
    """One call, where vLLM makes one for the prefixes and one for the new tokens, and merges the two."""
    prefills = replace(step.prefill, chunked_context=step.whole_prompts, prefill_backend=_CausalChunk(impl.scale, out))
    impl._compute_prefill_context(q, cache, replace(step, prefill=prefills), k_scale)
