"""DeepSeek V4's layer, with vLLM's own builders of metadata and its kernels for indices.

The whole model needs DeepGEMM and compiled operators, so the caches and the indexer's choices are drawn here.
Without a GPU, the kernels run in Triton's interpreter.
"""

from types import SimpleNamespace

import pytest
import torch
import transformers
from vllm.config import DeviceConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.forward_context import set_forward_context
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention
from vllm.platforms import current_platform
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla import sparse_swa
from vllm.v1.kv_cache_interface import MLAAttentionSpec
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

from jitattn.compat.flash_mla import get_mla_metadata
from jitattn.core.errors import JitAttnError
from jitattn.integrations.vllm import built_model, deepseek_v4
from tests.integrations.servers.serving import kernels_of, kernels_of_entries
from tests.support.sparse import SparseCase, cache_for

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
BLOCK, WINDOW_BLOCK, WINDOW, TOPK, HEADS, LONGEST = 256, 64, 128, 128, 8, 768
STEP = ((1, 700), (1, 3), (9, 9), (20, 530))  # queries and keys, with the decodes first as vLLM orders them


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(type(current_platform), "device_type", DEVICE.type)
    monkeypatch.setattr(sparse_swa, "get_mla_metadata", get_mla_metadata)  # vLLM has its own only beside a GPU
    fields = {"architectures": ["DeepseekV4ForCausalLM"], "dtype": "bfloat16", "sliding_window": WINDOW}
    transformers.AutoConfig.for_model("deepseek_v4", **fields).save_pretrained(tmp_path)
    model = ModelConfig(str(tmp_path), skip_tokenizer_init=True, enforce_eager=True, max_model_len=LONGEST)
    steps = SchedulerConfig(max_model_len=LONGEST, is_encoder_decoder=False, max_num_batched_tokens=32, max_num_seqs=4)
    init_workspace_manager(DEVICE)
    yield VllmConfig(model_config=model, scheduler_config=steps, device_config=DeviceConfig(DEVICE.type))
    reset_workspace_manager()


def layer_for(config, ratio=4):
    layer = DeepseekV4FlashMLAAttention.__new__(DeepseekV4FlashMLAAttention)
    torch.nn.Module.__init__(layer)
    heads = layer.get_padded_num_q_heads(HEADS)
    vars(layer).update(prefix="layer", compress_ratio=ratio, window_size=WINDOW, max_image_tokens=0, scale=0.05)
    vars(layer).update(padded_heads=heads, head_dim=512, max_num_batched_tokens=32)
    layer.attn_sink = torch.nn.functional.pad(3 + torch.randn(HEADS), (0, heads - HEADS), value=-torch.inf).to(DEVICE)
    config.compilation_config.static_forward_context["layer"] = layer
    return layer


def paged(config, backend, block, ratio, positions):
    """A cache with shuffled pages, each request's keys in it, and the step's metadata. Other slots hold NaN."""
    page_size, table = block // ratio, torch.randperm(len(STEP) * LONGEST // block).view(len(STEP), -1)
    slots = (table[..., None] * page_size + torch.arange(page_size)).flatten(1)
    slots = [row[: keys // ratio] for row, (_, keys) in zip(slots, STEP, strict=True)]
    case = SparseCase(dim=512, packed=True, slots=table.numel() * page_size)
    keys, cache = cache_for(case, torch.cat(slots), page_size, torch.Generator().manual_seed(ratio), DEVICE)
    queries, lengths = torch.tensor(STEP, dtype=torch.int32).T.contiguous()
    offsets = torch.nn.functional.pad(queries.cumsum(0), (1, 0)).int()
    new_slots = table[torch.repeat_interleave(queries), positions // block] * block + positions % block
    step = CommonAttentionMetadata(
        query_start_loc=offsets.to(DEVICE),
        query_start_loc_cpu=offsets,
        seq_lens=lengths.to(DEVICE),
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=len(STEP),
        num_actual_tokens=len(positions),
        max_query_len=int(queries.max()),
        max_seq_len=int(lengths.max()),
        block_table_tensor=table.int().to(DEVICE),
        slot_mapping=new_slots.to(DEVICE),
        positions=positions.to(DEVICE),
    )
    spec = MLAAttentionSpec(block_size=block, num_kv_heads=1, head_size=512, dtype=torch.uint8, tokens_per_state=ratio)
    metadata = backend.get_builder_cls()(spec, ["layer"], config, DEVICE).build(0, step)
    return cache.view(torch.uint8)[:, :, 0], [keys[each] for each in slots], metadata


@pytest.mark.parametrize("ratio", [1, 4, 128])
def test_a_step_of_decodes_and_prefills(ratio, config, preloading):
    torch.manual_seed(ratio)
    preloading(deepseek_v4)
    layer, metadata = layer_for(config, ratio), {}
    built_model.take_over(config)
    tokens = [(request, at) for request, (new, keys) in enumerate(STEP) for at in range(keys - new, keys)]
    positions = torch.tensor([at for _, at in tokens])
    cache, recent, metadata["window"] = paged(config, layer.swa_backend_cls, WINDOW_BLOCK, 1, positions)
    metadata["window"].tile_sched_swaonly = get_mla_metadata()[0]  # the config has no such layer
    layer.swa_cache_layer = SimpleNamespace(prefix="window", kv_cache=cache)
    seen = [recent[request][max(at + 1 - WINDOW, 0) : at + 1] for request, at in tokens]
    layer.topk_indices_buffer = torch.full((32, TOPK), -1, dtype=torch.int32, device=DEVICE)
    if ratio > 1:
        layer.kv_cache, compressed, metadata["layer"] = paged(config, layer.backend_cls, BLOCK, ratio, positions)
        for token, (request, at) in enumerate(tokens):
            chosen = torch.randperm((at + 1) // ratio)[:TOPK]
            layer.topk_indices_buffer[token, : len(chosen)] = chosen
            seen[token] = torch.cat((seen[token], compressed[request][chosen]))

    q = torch.randn(len(tokens), layer.padded_heads, 512).bfloat16()
    q[:, HEADS:] = torch.nan
    with set_forward_context(metadata, config):
        layer.forward_mqa(q.to(DEVICE), None, positions.to(DEVICE), out := torch.full_like(q, torch.nan, device=DEVICE))
    sinks = layer.attn_sink[:HEADS, None].cpu()
    for query, keys, got in zip(q[:, :HEADS].double(), seen, out[:, :HEADS].cpu(), strict=True):
        weights = torch.cat((query @ keys.T * layer.scale, sinks), 1).softmax(1)[:, :-1]
        assert ((got - weights @ keys).abs() <= 2 * 2**-8 * weights @ keys.abs()).all()  # P and the result are rounded


@pytest.mark.parametrize("tp", [1, 8])
def test_warm_up_builds_what_is_preloaded(tp, config, monkeypatch, tmp_path):
    loaded = []
    monkeypatch.setattr(deepseek_v4, "preload", lambda entries, _: loaded.extend(entries))
    layer_for(config)
    built_model.take_over(config)
    wanted = kernels_of_entries(loaded)
    assert wanted
    assert wanted <= kernels_of(tmp_path, server="vllm", tp=tp)


def test_the_invariant_mode_is_refused(config, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    layer_for(config)
    with pytest.raises(JitAttnError, match="VLLM_BATCH_INVARIANT"):
        built_model.take_over(config)
