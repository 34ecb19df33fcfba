"""A plugin with which SGLang runs Gemma 4, sparse layers and fp8 caches on a CPU. Torch stands in for its operators."""

import collections
import importlib
import os
from pathlib import Path
from unittest import mock

import torch

from jitattn.core.config_files import toml_tables
from jitattn.integrations import preload


def choose_keys(indexer, x, q_lora, positions, forward_batch, layer_id, return_indices=True):
    """In place of the indexer's `forward`. It keeps its keys in a dict, by their slots in the layer's cache."""
    from sglang.srt.model_executor.forward_context import get_attn_backend

    step, width = get_attn_backend().get_indexer_metadata(layer_id, forward_batch), indexer.rope_head_dim
    q, k = indexer.wq_b(q_lora)[0].unflatten(1, (indexer.n_heads, -1)), indexer.k_norm(indexer.wk(x)[0])[:, None]
    q[..., :width], k[..., :width] = indexer.rotary_emb(positions, q[..., :width], k[..., :width])
    cache = vars(indexer).setdefault("keys", collections.defaultdict(lambda: torch.zeros(indexer.head_dim)))
    cache.update(zip(forward_batch.out_cache_loc.tolist(), k[:, 0].float(), strict=True))
    if not return_indices:
        return None
    assert step.topk_transform_method.name == "PAGED", "the indexer would give places in the batch, not slots"
    table, weights = step.get_page_table_1(), indexer.weights_proj(x)[0].float()
    if len(table) < len(x):
        table = table.repeat_interleave(torch.tensor(step.get_dsa_extend_len_cpu()), 0)
    chosen = torch.full((len(x), indexer.index_topk), -1, dtype=torch.int32)
    for token, length in enumerate(step.get_seqlens_expanded().tolist()):
        keys = torch.stack([cache[slot] for slot in table[token, :length].tolist()])
        best = (weights[token] @ (q[token].float() @ keys.T).relu()).topk(min(indexer.index_topk, length)).indices
        chosen[token, : len(best)] = table[token, best]
    return chosen


def count_keys(queries, keys, *_):
    """In place of `seqlens_expand_triton`: how many keys each draft token sees."""
    return torch.cat([torch.arange(k - q, k, dtype=torch.int32) + 1 for q, k in zip(queries, keys, strict=True)])


class WithAGpusCaches:
    """On a CPU, SGLang has an fp8 cache of another kind, for one backend of its own."""

    def __init__(self, platform):
        self.platform = platform

    def __getattr__(self, name):
        return (lambda: False) if name == "is_cpu" else getattr(self.platform, name)


def note_preloads(entries, device):
    """In place of `preload`, which has nothing to load on a CPU. It writes a warm-up file beside the recording."""
    with Path(os.environ["JITATTN_RECORD"]).with_suffix(".preloaded.toml").open("a") as file:
        file.write(toml_tables("layer", [each.table() for each in entries]))


def adapt():
    preload.preload = note_preloads
    importlib.import_module("sglang.srt.layers.quantization")  # it must find that the operators are missing
    with mock.patch.object(torch.ops, "sgl_kernel", importlib.import_module("sgl_kernel")):
        for name in ("models.gemma4_causal", "multimodal.processors.qwen_vl"):  # they look operators up at once
            importlib.import_module(f"sglang.srt.{name}")
    torch.cuda.get_device_capability, torch.cuda.synchronize = lambda *_: (9, 0), lambda *_: None

    from sglang.srt import utils
    from sglang.srt.layers.attention import dsa_backend
    from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.mem_cache import kv_cache_configurator
    from sglang.srt.models import gemma4_causal
    from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mha

    gemma4_causal._is_cpu = False
    Indexer.forward, dsa_backend.seqlens_expand_triton = choose_keys, count_keys
    dsa_backend.DeepseekSparseAttnBackend._build_topk_v2_plan = lambda *_: None  # for the indexer
    factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:-1])  # it has only YaRN, and takes a device
    utils.get_device_sm, dsa_backend._supports_dsa_mha_one_shot = lambda: 90, lambda _: True  # short prefills are dense
    kv_cache_configurator.current_platform = WithAGpusCaches(kv_cache_configurator.current_platform)
    dense = forward_mha.DeepseekMHAForwardMixin  # only its branch for CUDA can write the packed cache
    dense._set_mla_kv_buffer = mock.patch.object(forward_mha, "_is_cuda", True)(dense._set_mla_kv_buffer)
