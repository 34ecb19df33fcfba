"""Under torch.compile, a layer's rotary embedding, its write and its attention become one operator.

vLLM has hooks for that, but only on ROCm. So the graph is rewritten just before vLLM cuts it into pieces.
"""
# mypy: disable-error-code="import-not-found"

import functools
import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm import ir
from vllm.compilation.backends import VllmBackend
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.attention.attention import get_attention_context, unified_attention_with_output
from vllm.model_executor.layers.attention.mla_attention import unified_mla_attention_with_output
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.rotary_embedding import DeepseekScalingRotaryEmbedding
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name, direct_register_custom_op

from jitattn.api.rotate import Rotation
from jitattn.core.log import logger
from jitattn.dispatch.describe import device_of
from jitattn.dispatch.selection import forced_backend
from jitattn.families.cuda import rotate
from jitattn.families.registry import Backend
from jitattn.integrations.vllm.common import layers_of
from jitattn.integrations.vllm.rotation import patterns, rewrite

OPERATOR = "jitattn::rotate_and_attend"
# vLLM keys its compiled pieces by its splitting operators, but knows nothing of the rules that have shaped them.
_SOURCE = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))
RULES = f"jitattn::rules_{hashlib.sha256(_SOURCE).hexdigest()[:16]}"
_library = torch.library.Library("jitattn", "FRAGMENT")  # type: ignore[no-untyped-call]


def _rotate_and_attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    layer_name: LayerNameType,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
) -> None:
    """vLLM's own function attends, since it also waits for a layer's cache from other instances."""
    step, layer, cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    if slots is None:
        slots = query.new_empty(0, dtype=torch.int64)
    tokens = layer.impl.rotate_and_write(layer, Rotation(cos, sin, interleaved), query, key, value, cache, slots, step)
    attend = unified_mla_attention_with_output if isinstance(layer, MLAAttention) else unified_attention_with_output
    attend(*tokens, output, layer_name)


direct_register_custom_op(OPERATOR.split("::")[1], _rotate_and_attend, ["query", "output"], target_lib=_library)


def take_rotations(model: Any, vllm_config: Any) -> None:
    """Only where vLLM runs the write and the attention outside its compiled pieces, as it does by default."""
    config, replaced = vllm_config.compilation_config, {*patterns.WRITES, *patterns.WRITES.values()}
    is_cut = replaced <= set(config.splitting_ops) and not config.use_inductor_graph_partition
    if not is_cut or not _has_kernel(vllm_config.device_config.device):
        return
    _rewrite_graphs()
    config.splitting_ops = [*dict.fromkeys((*config.splitting_ops, OPERATOR, RULES))]
    wrappers = [each for each in model.modules() if isinstance(each, MultiHeadLatentAttentionWrapper)]
    for rotary in (each.rotary_emb for each in wrappers if not each.is_sparse):
        if type(rotary) is DeepseekScalingRotaryEmbedding and not rotary.enabled():
            rotary._forward_method = functools.partial(_as_one_node, rotary)


def _has_kernel(device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    arch, (family,) = device_of(torch.device("cuda", torch.cuda.current_device())).arch, rotate.FAMILIES
    return arch in family.archs and forced_backend() in (None, Backend.CUDA)


def _as_one_node(module: Any, positions: Tensor, query: Tensor, key: Tensor, offsets: Tensor | None = None) -> Any:
    """DeepSeek's YaRN differs from vLLM's plain embedding only in its table, but spells the arithmetic out."""
    if offsets is not None or module.cos_sin_cache.dtype != query.dtype:
        return module.forward_native(positions, query, key, offsets)
    return ir.ops.rotary_embedding(positions, query, key, module.head_size, module.cos_sin_cache, module.is_neox_style)


@functools.cache
def _rewrite_graphs() -> None:
    compile_graph = VllmBackend.__call__

    def rewrite_and_compile(backend: Any, graph: torch.fx.GraphModule, inputs: Any) -> Any:
        if OPERATOR in backend.compilation_config.splitting_ops:
            layers, operator = layers_of(backend.vllm_config), torch.ops.jitattn.rotate_and_attend.default
            logger.info("jitattn applies the rotary embedding of %d layers.", rewrite.fuse(graph, layers, operator))
        return compile_graph(backend, graph, inputs)

    VllmBackend.__call__ = rewrite_and_compile
