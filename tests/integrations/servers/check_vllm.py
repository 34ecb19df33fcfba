"""vLLM's own plugin loader, flag, checks and attention layers, on a CPU.

Its CUDA platform needs a GPU, so the layers are handed the backend.
"""

import inspect
import pickle
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers
from vllm.config import AttentionConfig, CacheConfig, DeviceConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.config.multimodal import MultiModalConfig
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, EncoderOnlyAttention, MMEncoderAttention
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import _encode_layer_name, set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout
from vllm.v1.worker.utils import AttentionGroup

import jitattn
from jitattn.core.errors import JitAttnError, NotBuiltError
from jitattn.core.problem import Device
from jitattn.integrations import plugins, preload, towers
from jitattn.integrations.vllm import backend, built_model, common, mla, selection, sparse
from tests.integrations.servers.serving import assert_attends_within
from tests.integrations.test_server_calls import LAYOUTS, vllm_s_cache
from tests.support.call import prepare
from tests.support.case import FP8, SHORT, Case
from tests.support.check import verify_rows
from tests.support.memory import bits

load_general_plugins()
FLAG, CHOSEN = AttentionBackendEnum["JITATTN"].get_class(), backend.JitAttnBackend
PAGED = Case(((19, 19), (1, 70), (7, 40), (0, 0)), page_size=16, packed_k=False, total_q=32, scale=0.1)
USUAL = {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": 16}
MLA = {"use_mla": True, "head_size": 576}
SPARSE = MLA | {"use_sparse": True, "block_size": 64}
INVARIANT = {"use_batch_invariant": True}


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(type(current_platform), "device_type", "cpu")
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    model = ModelConfig(str(tmp_path), dtype="bfloat16", skip_tokenizer_init=True, enforce_eager=True)
    return VllmConfig(model_config=model, device_config=DeviceConfig("cpu"))


def layer_for(case, config, name="layers.0", kind=Attention, **extras):
    cache = CacheConfig(block_size=16, cache_dtype="fp8" if case.fp8 else "auto")
    extras |= {"num_kv_heads": case.kv_heads, "logits_soft_cap": case.softcap or None, "prefix": name}
    extras["per_layer_sliding_window"] = case.window[0] + 1 or None
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        return kind(case.heads, case.head_dim, case.scale, cache_config=cache, attn_backend=CHOSEN, **extras)


def builder_for(layer, config):
    sizes = {"num_kv_heads": layer.num_kv_heads, "head_size": layer.head_size, "dtype": layer.kv_cache_torch_dtype}
    group = AttentionGroup(layer.get_attn_backend(), [layer.layer_name], AttentionSpec(block_size=16, **sizes), 0)
    group.create_metadata_builders(config, torch.device("cpu"))
    return group.get_metadata_builder()


def run(layer, config, call, k, v, slots, rotates=False):
    given, offsets = call.arguments, call.arguments["cu_seqlens_q"]
    step = CommonAttentionMetadata(
        query_start_loc=offsets,
        query_start_loc_cpu=offsets,
        seq_lens=given.get("seqused_k", offsets.diff()),
        num_reqs=len(call.requests),
        num_actual_tokens=int(offsets[-1]),
        max_query_len=given["max_seqlen_q"],
        max_seq_len=given["max_seqlen_k"],
        block_table_tensor=given.get("page_table"),
        slot_mapping=slots,
    )
    metadata = {layer.layer_name: builder_for(layer, config).build(0, step)}
    name = _encode_layer_name(layer.layer_name)
    with torch.inference_mode(), set_forward_context(metadata, config, slot_mapping={layer.layer_name: slots}):
        if rotates:  # by half a turn, which is exact
            out, ones = torch.empty_like(given["q"]), torch.ones_like(given["q"][:, 0])
            torch.ops.jitattn.rotate_and_attend(-given["q"], -k, v, out, name, -ones, 0 * ones, False)
        else:
            out = layer(given["q"].flatten(1), k.flatten(1), v.flatten(1))
    verify_rows(call, *call.rows_of(out.view_as(given["q"])))


def test_the_flag_chooses_the_backend():
    plugins.register_with_vllm()  # a second time
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(current_platform), "device_type", "cpu")
        arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(["--attention-backend", "JITATTN"])
    assert AttentionConfig(backend=arguments.attention_backend).backend.get_class() is selection.Selector


def test_the_choice_reaches_a_process_that_has_loaded_no_plugin_yet():
    script = "import pickle, sys; assert pickle.load(sys.stdin.buffer).name == 'JITATTN'"
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(AttentionBackendEnum["JITATTN"]), check=True)


def test_the_layouts_that_the_other_tests_use_are_vllm_s():
    orders = {layout.name: "".join("LBHNC"[axis] for axis in layout.stride_order) for layout in KVCacheLayout}
    assert orders == {name: name for name in LAYOUTS}


@pytest.mark.parametrize(
    ("asked", "refusal"),
    [
        ({}, None),
        ({"has_sink": True, "has_sliding_window": True, "kv_cache_dtype": "fp8"}, None),
        (INVARIANT | {"has_sink": True, "has_sliding_window": True}, None),
        (INVARIANT | {"use_dcp": True}, "merges partial results"),
        (INVARIANT | {"use_mm_prefix": True}, "--language-model-only"),
        ({"head_size": 256, "use_kv_connector": True, "use_adaptive_verification": True}, None),
        ({"head_size": 512}, None),
        ({"head_size": 520}, "head_size"),
        ({"head_size": 100}, "head_size"),
        ({"head_size": 72}, None),
        ({"head_size": 72, "kv_cache_dtype": "fp8"}, None),
        ({"attn_type": "encoder_only"}, None),
        (MLA | {"kv_cache_dtype": "fp8", "use_dcp": True}, None),
        (MLA | {"head_size": 512}, "head_size"),
        (MLA | {"has_sliding_window": True}, "sliding window"),
        (MLA | {"use_non_causal": True}, "non-causal"),
        (MLA | {"use_pcp": True}, "PCP"),
        (MLA | INVARIANT, None),
        (MLA | INVARIANT | {"use_dcp": True}, "merges partial results"),
        (SPARSE | INVARIANT, "by its batch mates"),
        (SPARSE | {"kv_cache_dtype": "fp8_ds_mla"}, None),
        (SPARSE | {"kv_cache_dtype": "fp8"}, "pass --kv-cache-dtype fp8_ds_mla"),
        (SPARSE | {"kv_cache_dtype": "fp8_ds_mla", "dtype": torch.float16}, "bfloat16"),
        (SPARSE | {"use_dcp": True}, "DCP"),
        (SPARSE | {"use_hisparse": True}, "HiSparse"),
        ({"use_mm_prefix": True}, None),
        ({"use_mm_prefix": True, "use_dcp": True}, "over images"),
        ({"use_sparse": True}, "sparse"),
        ({"use_rswa": True}, "R-SWA"),
        ({"use_dcp": True}, None),
        ({"use_pcp": True}, "PCP"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "float16"}, "float16 cache"),
        ({"dtype": torch.float32}, "dtype"),
    ],
    ids=str,
)
def test_what_is_refused_at_start_up(asked, refusal):
    asked = AttentionSelectorConfig(**USUAL | asked)._asdict()
    reasons = FLAG.validate_configuration(device_capability=DeviceCapability(9, 0), **asked)
    assert [refusal in reason for reason in reasons] == [True] * bool(refusal)


@pytest.mark.parametrize(("capability", "served"), [((7, 5), False), ((8, 0), True), ((12, 0), True), ((13, 0), False)])
def test_only_gpus_with_kernels_are_accepted(capability, served):
    assert CHOSEN.supports_compute_capability(DeviceCapability(*capability)) == served


def test_each_layer_gets_the_backend_of_its_kind():
    for asked, kind in ((MLA, mla.MLABackend), ({}, CHOSEN), (SPARSE, sparse.SparseBackend)):
        asked = AttentionSelectorConfig(**USUAL | asked)._asdict()
        assert not FLAG.validate_configuration(device_capability=DeviceCapability(9, 0), **asked)
        assert FLAG.full_cls_name() == kind.full_cls_name()


PLAIN_CLAIMS = {"attn_type", "non_causal", "sliding_window", "sink", "per_head_quant_scales", "mm_prefix", "dcp"}
PLAIN_CLAIMS |= {"update_block_table", "draft_decode_metadata_update"}


@pytest.mark.parametrize(
    ("kind", "ours"), [(CHOSEN, PLAIN_CLAIMS), (mla.MLABackend, {"dcp"}), (sparse.SparseBackend, set())]
)
def test_nothing_else_is_claimed(kind, ours):
    """Also by inheritance. A release that adds a claim fails here until it has been held against the kernels."""
    claimed = set()
    for owner in (kind, kind.get_impl_cls(), kind.get_builder_cls()):
        for name in (name for name in dir(owner) if name.startswith("supports_")):
            answer = getattr(owner, name)
            if callable(answer):
                answer = not inspect.signature(answer).parameters.keys() - {"_"} and answer()
            claimed |= {name.removeprefix("supports_")} if answer else set()
    # The cache has vLLM's own layout, lengths are read on the device, and only MLA's layers ask the last.
    assert claimed == ours | {"batch_invariance", "kv_connector", "device_cpu_query_lens_mismatch", "dense_mha_prefill"}


@pytest.mark.parametrize(
    ("changes", "extras", "refusal"),
    [
        ({"window": (9, 0)}, {}, "a sliding window"),
        ({}, {"sinks": torch.zeros(8)}, "sinks"),
        ({}, {"alibi_slopes": [0.5] * 8}, "ALiBi"),
    ],
)
def test_what_is_refused_under_context_parallelism(changes, extras, refusal, config, monkeypatch):
    monkeypatch.setattr(parallel_state, "get_dcp_world_size_and_rank", lambda _: (2, 0))
    with pytest.raises(JitAttnError, match=f"{refusal} under decode context parallelism"):
        layer_for(replace(PAGED, **changes), config, **extras)


@pytest.mark.parametrize("layout", ["LBNHC", "BHLNC"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"window": (9, 0), "softcap": 2.0},
        {"sinks": "bfloat16"},
        {"alibi": "per_head"},
        {"kv_dtype": FP8, "descales": "scalar"},
        {"kv_dtype": FP8, "descales": "scalar", "head_dim": 72},
    ],
    ids=str,
)
def test_a_decoder_s_layer_writes_its_cache_and_attends(changes, layout, config, preloading):
    preloading(common)
    case = replace(PAGED, **changes)
    call = prepare(case, "cpu")
    given = call.arguments
    extras = {"sinks": given["sinks"]} if case.sinks else {}
    extras |= {"alibi_slopes": given["alibi_slopes"].tolist()} if case.alibi else {}
    layer = layer_for(case, config, **extras)
    if case.fp8:
        layer._k_scale, layer._v_scale = given["k_descale"], given["v_descale"]

    # The step's own tokens are taken out of the cache, for the layer to write.
    places = [(row, key) for row, (new, keys) in enumerate(case.lengths) for key in range(keys - new, keys)]
    slots = torch.tensor([given["page_table"][row, key // 16] * 16 + key % 16 for row, key in places]).long()
    fresh = []
    for name in "kv":
        pages, scale = given[name].flatten(0, 1), given.get(f"{name}_descale", 1)
        fresh.append((bits(pages)[slots].view(pages.dtype).float() * scale).bfloat16())
        bits(pages)[slots] = -1  # NaN
    layer.kv_cache = vllm_s_cache(given["k"], given["v"], layout).view(layer.kv_cache_torch_dtype)
    run(layer, config, call, *fresh, slots)


@pytest.mark.parametrize("scale", [[0.5], [0.5, 4.0]], ids=["one scale", "one a head"])
@pytest.mark.parametrize("obstacle", [None, "few queries", "few keys", "Ampere", "the flag", "invariance"])
@pytest.mark.parametrize("rotates", [False, True])
def test_only_a_long_prefill_s_queries_are_fp8(rotates, obstacle, scale, config, preloading, monkeypatch):
    """fp8 holds these queries exactly, once they are scaled. So the result must not change."""
    preloading(common)
    lengths = (511 if obstacle == "few queries" else 512, 2047 if obstacle == "few keys" else 2048), (1, 70)
    call = prepare(
        case := replace(PAGED, lengths=lengths, total_q=0, kv_heads=2, kv_dtype=FP8, descales="scalar"), "cpu"
    )
    given, scale = call.arguments, torch.tensor(scale)
    for q in (given["q"], *(each.q for each in call.requests)):
        by_head = scale.repeat_interleave(case.heads // len(scale))[:, None]
        q.copy_((q / by_head).to(torch.float8_e4m3fn).float() * by_head)
    monkeypatch.setattr(
        backend, "device_of", lambda _: Device("cuda", arch="sm_80" if obstacle == "Ampere" else "sm_90a")
    )
    monkeypatch.setattr(backend, "num_splits", lambda: int(obstacle == "invariance"))
    monkeypatch.setattr(backend, "flash_attn_varlen_func", spy := mock.Mock(wraps=backend.flash_attn_varlen_func))
    if rotates:  # that kernel quantises them too
        monkeypatch.setattr(backend, "quantised", None)
    config.attention_config.disable_flashinfer_q_quantization = obstacle == "the flag"
    layer = layer_for(case, config)
    layer._q_scale, layer._k_scale, layer._v_scale = scale, given["k_descale"], given["v_descale"]
    layer.kv_cache = vllm_s_cache(given["k"], given["v"], LAYOUTS[0]).view(layer.kv_cache_torch_dtype)
    unwritten = torch.zeros(len(given["q"]), case.kv_heads, case.head_dim, dtype=torch.bfloat16)
    run(layer, config, call, unwritten, unwritten, torch.full((len(unwritten),), -1), rotates)
    assert spy.call_args.args[0].dtype == (torch.bfloat16 if obstacle else torch.float8_e4m3fn)


@pytest.mark.parametrize("window", [(-1, -1), (3, 3)])
def test_an_encoder_s_layer(window, config, preloading):
    preloading(common)
    case = Case(tuple((n, n) for n, _ in SHORT), causal=False, window=window, scale=0.1)
    call, layer = prepare(case, "cpu"), layer_for(case, config, kind=EncoderOnlyAttention)
    run(layer, config, call, call.arguments["k"], call.arguments["v"], torch.zeros(1).long())


def test_a_layer_with_two_way_spans_is_refused(config):
    layer = layer_for(PAGED, config)
    layer.doc_range_segments = True
    with pytest.raises(JitAttnError, match="two-way masks"):
        built_model.take_over(config)
    with pytest.raises(JitAttnError, match="two-way masks"):
        builder_for(layer, config)


def test_the_run_that_measures_memory_gives_zeros(config):
    layer, q, k = layer_for(PAGED, config), torch.ones(3, 8 * 128), torch.ones(3, 2 * 128)
    with set_forward_context(None, config):
        assert not layer(q, k, k).any()


def test_the_first_group_of_layers_lists_what_the_others_lack_too(config, monkeypatch, tmp_path):
    first = layer_for(PAGED, config)
    layer_for(replace(PAGED, head_dim=64, window=(9, 0)), config, "layers.1")
    monkeypatch.setattr(preload, "device_of", lambda _: Device("cuda", 0, "sm_90a", 132))
    jitattn.configure(cache_dir=tmp_path / "empty", compile="forbid")
    with pytest.raises(NotBuiltError, match=r"lacks .*d128.*d64|lacks .*d64.*d128"):
        builder_for(first, config)


def tower_layer(config, name="JITATTN", head_dim=72):
    config.model_config.multimodal_config = MultiModalConfig(mm_encoder_attn_backend=name)
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        return MMEncoderAttention(4, head_dim, scale=0.3)


@pytest.mark.parametrize("form", ["batch", "offsets", "compiled"])
def test_a_tower_s_calls(form, config, preloading):
    """The offsets end before the tokens do, as in a graph."""
    preloading(towers)
    layer, (q, k, v) = tower_layer(config), torch.randn(40, 3, 4, 72).bfloat16().unbind(1)
    if form == "batch":
        out, pieces = layer(*(each.view(2, 20, -1) for each in (q, k, v))), [(0, 20), (20, 40)]
    else:
        layer = torch.compile(layer, backend="aot_eager", fullgraph=True) if form == "compiled" else layer
        offsets, pieces = torch.tensor([0, 3, 29, 36, 36], dtype=torch.int32), [(0, 3), (3, 29), (29, 36)]
        out = layer(q[None], k[None], v[None], cu_seqlens=offsets, max_seqlen=torch.tensor(26))
    assert_attends_within(pieces, out.view_as(q), q, k, v, 0.3)


def test_a_tower_is_served_only_on_request(config):
    with pytest.raises(JitAttnError, match=r"tower.*multiples of 8"):
        tower_layer(config, head_dim=100)
    assert tower_layer(config, "TORCH_SDPA", head_dim=100)._forward_method.__module__.startswith("vllm.")
