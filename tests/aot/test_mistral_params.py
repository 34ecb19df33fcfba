import json

import pytest

from jitattn.aot import build_list, mistral_params
from jitattn.aot.layer import Layer
from jitattn.core.errors import InputError

PARAMS = {"dim": 1024, "n_layers": 4, "n_heads": 8, "n_kv_heads": 2, "head_dim": 64, "hidden_dim": 2048}
MLA = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "kv_lora_rank": 512, "v_head_dim": 128}
SPARSE = PARAMS | MLA | {"dsa": {"topk": 64}}
VISION = {"hidden_size": 320, "num_attention_heads": 4}
AUDIO = {"n_heads": 4, "head_dim": 32, "causal": True, "sliding_window": 50}
FULL, SLIDING = Layer(8, 2, 64, 64), Layer(8, 2, 64, 64, window=(99, 0))


@pytest.fixture
def read(tmp_path):
    def read(params, name="", encoding="utf-8"):
        (tmp_path / "params.json").write_text(json.dumps(params, indent=1), encoding, newline="\r\n")
        return build_list.needs_of([str(tmp_path / name)], {"arch": "sm_90a"})

    return read


@pytest.mark.parametrize(
    ("change", "layers"),
    [
        ({"sliding_window": None, "_sliding_window": 7}, [FULL]),
        ({"n_kv_heads": None, "head_dim": None}, [Layer(8, 8, 128, 128)]),
        ({"sliding_window": 100}, [SLIDING]),
        ({"sliding_window": [None, 100, 100, 100]}, [FULL, SLIDING]),
        (MLA, [Layer(8, 8, 192, 128), Layer(8, 1, 576, 512, qv=True)]),
        ({"vision_encoder": VISION}, [FULL, Layer(4, 4, 80, 80, causal=False)]),
        ({"multimodal": {"vision_encoder_args": VISION}}, [FULL, Layer(4, 4, 80, 80, causal=False)]),
        ({"multimodal": {"whisper_model_args": {"encoder_args": AUDIO}}}, [FULL, Layer(4, 4, 32, 32, window=(49, 0))]),
    ],
)
def test_layers(read, change, layers):
    entries, unserved = read(PARAMS | change)
    assert ([entry.layer for entry in entries], unserved) == (layers, [])


def test_the_file_and_its_folder_are_the_same_in_any_encoding(read):
    assert read(PARAMS, "params.json", "utf-16") == read(PARAMS)


def test_an_indexer_adds_the_sparse_form(read):
    entries, unserved = read(SPARSE)
    assert [entry.layer for entry in entries if entry.layer.sparse] == [Layer(8, 1, 576, 512, qv=True, sparse=True)]
    assert unserved == []


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"sliding_windows": 100}, "Did you mean 'sliding_window'"),
        ({"sliding_window": [None, "wide"]}, "sliding_window is 'wide'"),
        ({"kv_lora_rank": 512}, "lacks qk_nope_head_dim"),
        ({"vision_encoder": "pixtral"}, "must hold keys"),
        ({"multimodal": {"vision_args": VISION}}, "neither"),
        ({"sliding_window": list(range(1, 3000))}, "limit of 2000 layers"),
    ],
)
def test_a_mistake_is_named(read, change, complaint):
    with pytest.raises(InputError, match=complaint):
        read(PARAMS | change)


def test_distilbert_has_the_same_keys_but_is_left_to_transformers():
    assert not mistral_params.is_params(PARAMS | {"model_type": "distilbert"})


def test_a_repository_with_no_other_config(host, hub):
    hub.commit("org/model", {"params.json": json.dumps(PARAMS).encode()})
    assert host.json("warmup --config org/model --arch sm_90a --dry-run")["layers"] == [FULL.table()]


def test_a_downloaded_repository_is_read_offline(host):
    repo = host.folder / "home/.cache/huggingface/hub/models--org--model"
    for name, text in {"refs/main": "abc", "snapshots/abc/params.json": json.dumps(PARAMS)}.items():
        (repo / name).parent.mkdir(parents=True)
        (repo / name).write_text(text)
    done = host.cli("warmup --config org/model --arch sm_90a --dry-run")
    assert str(FULL) in done.out
    assert "that are at hand" in done.err
