"""`--server`. tests/integrations/servers/ holds it against the servers themselves."""

import json

import pytest

import jitattn
from jitattn.core.errors import InputError, JitAttnError
from tests.aot.test_model_config import SAMPLES

LAYER = {"heads": 8, "kv_heads": 2, "head_dim": 128}


@pytest.fixture
def kernels(tmp_path):
    def kernels(config, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        report = jitattn.warmup(tmp_path / "config.json", arch="sm_90a", dry_run=True, **options)
        return {each["name"] for each in report["kernels"]}

    return kernels


@pytest.mark.parametrize(
    "changes", [{}, {"head_dim": 192}, {"head_dim": 256, "kv_dtype": "fp8"}, {"softcap": 30}], ids=str
)
def test_vllm_may_choose_any_block_size(kernels, changes):
    assert kernels(LAYER | changes, server="vllm") == kernels(LAYER | changes, page_size=list(range(16, 2000, 16)))


@pytest.mark.parametrize(("changes", "kind"), [({}, "mla"), ({"sparse": True}, "sparse")])
def test_vllm_s_latent_layers_are_built(kernels, changes, kind):
    layer = {"heads": 16, "kv_heads": 1, "head_dim": 576, "head_dim_v": 512, "kv_dtype": "fp8"} | changes
    assert kernels(layer, server="vllm") == kernels(layer, page_size=list(range(16, 500, 16)))
    assert any(kind in name for name in kernels(layer, server="vllm"))


def test_sglang_keeps_pages_of_one_token_beside_the_users(kernels):
    assert kernels(LAYER, server=" SGLang") == kernels(LAYER, page_size=1)
    assert kernels(LAYER, server="sglang", page_size=64) == kernels(LAYER, page_size=[1, 64])


def test_windows_and_chunks_may_become_plain_causal_masks(kernels):
    plain, windowed = (kernels(LAYER | more, page_size=1) for more in ({}, {"window": [9, 0]}))
    assert kernels(LAYER | {"window": [9, 0]}, server="sglang") == plain | windowed != windowed
    assert kernels(LAYER | {"chunk": 64}, server="sglang") == plain


@pytest.mark.parametrize(
    ("stated", "given", "built"),
    [("float32", None, "bf16 f16"), (None, None, "bf16 f16"), ("float16", None, "f16"), ("float32", "bf16", "bf16")],
)
def test_a_server_chooses_the_dtype_of_a_float32_model(kernels, stated, given, built):
    names = kernels(SAMPLES["llama-3.1-8b.json"] | {"dtype": stated}, server="vllm", dtype=given)
    assert {name.split("-")[1] for name in names if name.startswith("prefill")} == set(built.split())


@pytest.mark.parametrize(
    ("server", "changes", "reason"),
    [
        ("sglang", {"kv_heads": 1, "head_dim": 256, "sparse": True}, "SGLang does not serve sparse"),
        ("vllm", {"kv_heads": 1, "head_dim": 320, "head_dim_v": 256}, "MLA with keys of 320"),
        ("vllm", {"kv_heads": 1, "head_dim": 256, "sparse": True}, "sparse attention"),
        ("sglang", {"head_dim": 520}, "heads end at 512"),
    ],
)
def test_a_layer_that_the_plugin_refuses_is_named(kernels, server, changes, reason):
    config = {"layer": [LAYER, LAYER | changes]}
    with pytest.raises(JitAttnError, match=reason):
        kernels(config, server=server)
    assert kernels(config, server=server, allow_partial=True) == kernels(LAYER, server=server)


@pytest.mark.parametrize(
    ("config", "options", "complaint"),
    [
        (LAYER, {"server": "tgi"}, "must be vllm or sglang"),
        (LAYER, {"server": ""}, "must be vllm or sglang"),
        (LAYER, {"server": "vllm", "page_size": 1}, "vLLM has no such pages"),
        (LAYER, {"server": "sglang", "page_size": 0}, "SGLang has no such pages"),
        ({"_class_name": "FluxTransformer2DModel"}, {"server": "vllm"}, "Leave out --server"),
    ],
)
def test_a_mistake_is_named(kernels, config, options, complaint):
    with pytest.raises(InputError, match=complaint):
        kernels(config, **options)


def test_a_lockfile_keeps_what_the_server_needs(host):
    host.cli("lock --config warmup.toml --server sglang")
    assert "page_size = [1]" in (host.folder / "jitattn.lock").read_text()
    assert "--server goes with --config" in host.cli("warmup --lockfile jitattn.lock --server sglang", 2).err
