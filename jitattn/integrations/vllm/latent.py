"""The two products around an MLA decode. cuBLAS starts to read their weights only once the kernel before has ended."""
# mypy: disable-error-code="import-not-found"

import functools
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention import MLAAttention

from jitattn.api.project import project


def take_projections(layer: Any, vllm_config: Any) -> None:
    """Unless vLLM's do more: they add adapters, and gather among ranks. Its own are also the batch-invariant ones."""
    is_plain = layer.impl.dcp_world_size == 1 and not (vllm_config.lora_config or envs.VLLM_BATCH_INVARIANT)
    if is_plain and isinstance(layer, MLAAttention):
        layer._prepare_mqa_query = functools.partial(_into_latent, layer)
        layer._v_up_proj = functools.partial(_out_of_latent, layer)


def _into_latent(layer: Any, q: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    nope, rope = q.split_with_sizes((layer.qk_nope_head_dim, layer.qk_rope_head_dim), 2)
    return project(nope, layer.W_UK_T, q.new_empty(*q.shape[:2], layer.kv_lora_rank)), rope


def _out_of_latent(layer: Any, x: Tensor, out: Tensor) -> None:
    project(x, layer.W_UV, out.view(-1, layer.num_heads, layer.v_head_dim))
