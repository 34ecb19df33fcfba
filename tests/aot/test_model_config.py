import json
import re
from pathlib import Path

import pytest

from jitattn.aot import asking, build_list, model_config
from jitattn.aot.layer import Layer
from jitattn.core import log
from jitattn.core.errors import InputError
from jitattn.hooks.ir.dense_terms import dense_terms

CONFIGS = Path(__file__).with_name("configs")
EXPECTED = json.loads((CONFIGS / "expected.json").read_text())
SAMPLES = {name: json.loads((CONFIGS / name).read_text()) for name in EXPECTED}
SIZES = {"hidden_size": 1024, "num_attention_heads": 16, "num_hidden_layers": 4}

# Families outside the samples, in their classes' default sizes.
OTHERS = {
    "llama4_text": [Layer(40, 8, 128, 128, chunk=8192), Layer(40, 8, 128, 128)],
    "qwen3_next": [Layer(16, 2, 256, 256)],  # three layers in four are not attention
    "bloom": [Layer(8, 8, 8, 8, alibi=True)],
    "modernbert": [Layer(12, 12, 64, 64, causal=False), Layer(12, 12, 64, 64, causal=False, window=(64, 64))],
    # These two cannot be run without weights, and only their masks hold the window.
    "gpt_neo": [Layer(16, 16, 128, 128), Layer(16, 16, 128, 128, window=(255, 0))],
    "moshi": [Layer(32, 32, 128, 128, window=(2999, 0))],
    "falcon_h1": [Layer(32, 8, 128, 128)],
    "qwen2_5_omni": [Layer(20, 20, 64, 64, causal=False), Layer(16, 16, 80, 80, causal=False), Layer(28, 4, 128, 128)],
    "renamed": [Layer(128, 128, 192, 128), Layer(128, 1, 576, 512, qv=True)],
}
# Words of the reason why a family's layers have no kernel, and how many kinds of layer it has beside those.
UNSERVED = {
    "novel_indexer": ("indexer.*no single cache", 0),
    "doge": ("mask that the model makes", 1),
    "t5gemma2": ("mask that the model makes", 3),
    "swin": ("position bias", 0),
}
# The layers that a family needs beside its plain ones.
BIAS = dense_terms(bias="bfloat16").to_json()
LATENT = {"kv_heads": 1, "head_dim": 576, "head_dim_v": 512, "qv": True, "sparse": True}
FURTHER = {
    "t5": {Layer(8, 8, 64, 64, causal=causal, hooks=BIAS) for causal in (True, False)},
    "deepseek_v32": {Layer(128, **LATENT), Layer(128, 128, 192, 128, causal=False, hooks=BIAS)},
    "glm_moe_dsa": {Layer(64, **LATENT), Layer(64, 64, 256, 256, causal=False, hooks=BIAS)},
    "deepseek_v4": {Layer(64, 1, 512, 512, sparse=True), Layer(64, 1, 512, 512, causal=False, sinks=True, hooks=BIAS)},
    "deepseek_v3": {Layer(128, **LATENT)},
}
UNUSUAL = {
    "novel_indexer": {"model_type": "llama", "index_topk": 64},
    "deepseek_v32": {"num_hidden_layers": 1},
    "glm_moe_dsa": {"num_hidden_layers": 2, "indexer_types": ["full", "shared"]},
    "deepseek_v4": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    },
    "deepseek_v3": {"num_hidden_layers": 1, "index_topk": 2048},
    "t5gemma2": {
        "encoder": {"text_config": {"num_hidden_layers": 1}, "vision_config": {"num_hidden_layers": 1}},
        "decoder": {"num_hidden_layers": 1},
    },
    "swin": {"depths": [1, 1], "num_heads": [3, 6], "num_hidden_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "falcon_h1": {"time_step_limit": [0.0, {"__float__": "Infinity"}]},
    "renamed": {"architectures": ["DeepseekV3ForCausalLM"], "num_hidden_layers": 1},
    "qwen2_5_omni": {
        "architectures": ["Qwen2_5OmniModel"],  # as published, but transformers has no such class
        "enable_audio_output": False,
        "thinker_config": {
            "text_config": {"num_hidden_layers": 1},
            "audio_config": {"encoder_layers": 1},
            "vision_config": {"depth": 1, "hidden_size": 1280},
        },
    },
    "gemma3n": {"text_config": {"num_hidden_layers": 5, "num_kv_shared_layers": 0}},
}
OTHER_CONFIGS = {
    family: {"model_type": family, "num_hidden_layers": 4} | UNUSUAL.get(family, {})
    for family in [*OTHERS, *FURTHER, *UNSERVED, "mamba", "gemma3n"]
}
PLAIN = [
    {"model_type": family, **SIZES, **dict.fromkeys(keys, 8), **window}
    for family, keys in model_config.PLAIN_FAMILIES.items()
    for window in ({}, {"sliding_window": 100})
]
NOVEL = SIZES | {"model_type": "novel", "architectures": ["NovelForCausalLM"], "auto_map": {"AutoConfig": "code.Novel"}}


@pytest.fixture(scope="module")
def answers(request):
    """transformers is started once for all. A sample takes it seconds, so it gets only those of this run."""
    chosen = [item.callspec.params["name"] for item in request.session.items if item.originalname == "test_samples"]
    samples = [SAMPLES[name] for name in chosen if SAMPLES[name]["model_type"] not in model_config.PLAIN_FAMILIES]
    configs = [*samples, *OTHER_CONFIGS.values(), *PLAIN]
    return list(zip(configs, asking.ask("transformers", configs), strict=True))


@pytest.fixture
def answer_to(answers, monkeypatch):
    def answer_to(config):
        return next((answer for asked, answer in answers if asked == config), {})

    monkeypatch.setattr(asking, "ask", lambda _, configs: list(map(answer_to, configs)))
    return answer_to


@pytest.fixture
def no_transformers(monkeypatch):
    monkeypatch.setattr(model_config, "find_spec", lambda _: None)
    monkeypatch.setattr(log, "_said", set())


def needs(config, found=None):
    return model_config.needs_of(found or model_config.layers(config, "config.json"), config, {}, "config.json")


def layers(config, found=None):
    entries, unserved = needs(config, found)
    assert unserved == []
    return [entry.layer for entry in dict.fromkeys(entries)]


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.sampled(every=11)
def test_samples(answer_to, caplog, name):
    expected = EXPECTED[name]
    entries = build_list.read([str(CONFIGS / name)], {"arch": "sm_90a"})
    found, kinds = [entry.layer.table() for entry in entries], expected["kinds"] + expected.get("optional_kinds", [])
    assert len(found) == len(kinds)
    assert all(kind in found for kind in kinds)
    assert {(entry.dtype, entry.page_size) for entry in entries} == {("bfloat16", (1, 16))}
    assert ("Building for bfloat16" in caplog.text) == (expected["dtype"] != "bfloat16")
    assert build_list.recipes(entries)


@pytest.mark.parametrize("family", OTHERS)
def test_other_families(answer_to, family):
    assert layers(OTHER_CONFIGS[family]) == OTHERS[family]


@pytest.mark.parametrize("family", FURTHER)
def test_sparse_and_biased_layers_get_their_kernels(answer_to, family):
    entries, unserved = needs(OTHER_CONFIGS[family])
    assert unserved == []
    assert {entry.layer for entry in entries if entry.layer.sparse or entry.layer.hooks} == FURTHER[family]
    assert all(entry.kv_dtype == "float8_e4m3fn" for entry in entries if entry.layer.sparse)


@pytest.mark.parametrize(("kv_dtype", "cache"), [("auto", "float8_e4m3fn"), ("bfloat16", "bfloat16")])
def test_a_sparse_cache_is_packed_under_auto_as_in_a_server(answer_to, kv_dtype, cache):
    config = OTHER_CONFIGS["deepseek_v4"]
    entries, _ = model_config.needs_of(model_config.layers(config, ""), config, {"kv_dtype": (kv_dtype,)}, "")
    assert {entry.kv_dtype for entry in entries if entry.layer.sparse} == {cache}


@pytest.mark.parametrize("family", UNSERVED)
def test_a_layer_that_would_fall_back_is_named(answer_to, family):
    (entries, unserved), (words, others) = needs(OTHER_CONFIGS[family]), UNSERVED[family]
    assert unserved
    assert all(re.search(words, str(each)) for each in unserved)
    assert len(set(entries)) == others


def test_a_tower_that_needs_another_package_does_not_hide_the_decoder(answer_to, caplog):
    assert {Layer(8, 2, 256, 256, window=(511, 0)), Layer(8, 2, 256, 256)} <= set(layers(OTHER_CONFIGS["gemma3n"]))
    assert model_config.find_spec("timm") or "vision_config is left out" in caplog.text


def test_a_model_with_no_attention_says_so(answer_to):
    with pytest.raises(InputError, match="no attention layer"):
        layers(OTHER_CONFIGS["mamba"])


@pytest.mark.parametrize("config", PLAIN, ids=lambda config: config["model_type"])
def test_the_short_cut_for_plain_families_agrees_with_transformers(answer_to, no_transformers, config):
    assert layers(config) == layers(config, answer_to(config)["layers"])


@pytest.mark.parametrize("name", EXPECTED)
def test_without_transformers_a_config_is_read_rightly_or_refused(no_transformers, name):
    if name.startswith(("llama", "qwen", "mistral", "phi")):
        assert [layer.table() for layer in layers(SAMPLES[name])] == EXPECTED[name]["kinds"]
    else:
        with pytest.raises(InputError, match=r"cannot be told.*jitattn\[transformers\]"):
            layers(SAMPLES[name])


def test_an_unknown_family_is_never_guessed_in_silence_nor_its_code_run(host):
    (host.folder / "code.py").write_text("open('ran', 'w')")
    (host.folder / "config.json").write_text(json.dumps(NOVEL))
    done = host.cli("warmup --config . --arch sm_90a --dry-run")
    assert "16/16 heads of 64, causal" in done.out
    assert "read as a plain causal decoder" in done.err
    assert "code of its own, which is not run" in done.err
    assert not (host.folder / "ran").exists()


@pytest.mark.parametrize(
    "key", ["kv_lora_rank", "block_configs", "num_key_value_heads_per_layer", "num_query_groups", "index_topk"]
)
def test_an_unknown_family_with_unusual_attention_is_refused(answer_to, key):
    with pytest.raises(InputError, match=rf"{key}.*warm-up file"):
        layers(NOVEL | {key: 8})


def test_a_hub_name_fetches_configs_alone(host, hub):
    hub.commit("org/model", {"config.json": (CONFIGS / "llama-3.1-8b.json").read_bytes(), "model.safetensors": b""})
    assert (
        host.json("warmup --config org/model --arch sm_90a --dry-run")["layers"]
        == EXPECTED["llama-3.1-8b.json"]["kinds"]
    )
    assert hub.requests == ["model_index.json", "config.json", "hf_quant_config.json"]
    assert "no file or folder" in host.cli("warmup --config org/absent --arch sm_90a", 2).err
