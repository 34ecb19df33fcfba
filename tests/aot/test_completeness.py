"""After warm-up, no call asks for another kernel. Without a GPU, a stand-in for the launcher notes what is asked."""

import itertools
import json
import types

import pytest
import torch

import jitattn
from jitattn.aot import build_list, locking
from jitattn.aot.layer import Entry, Layer
from jitattn.compiler import key_of
from jitattn.core.dtypes import FP8
from jitattn.core.problem import Device
from jitattn.dispatch import describe
from jitattn.runtime import kernel
from jitattn.store.lockfile import Lockfile, identity_of
from tests.aot.test_model_config import EXPECTED
from tests.attention.test_sparse import FORMATS
from tests.store.host import ROOT
from tests.support.sparse import draw


def kinds_of(name):
    kinds = EXPECTED[name]["kinds"] + EXPECTED[name].get("optional_kinds", [])
    return [Layer(**kind | {"window": tuple(kind["window"]), "qv": kind["head_dim"] == 576}) for kind in kinds]


def serve(entry, device, batches, query_lengths, key_lengths):
    """Calls the layer as servers do. Strides of 0 let the tensors be of any size."""
    layer = entry.layer
    dim = layer.head_dim - layer.head_dim_v * layer.qv

    def tensor(rows, heads, size, dtype=entry.dtype):
        return torch.zeros(heads, size, dtype=getattr(torch, dtype), device=device).expand(*rows, heads, size)

    def keys_and_values(*rows, dtype=entry.kv_dtype):
        return [tensor(rows, layer.kv_heads, size, dtype) for size in (dim, layer.head_dim_v)]

    def queries(*rows, dtype=entry.dtype):
        qv = {"qv": tensor(rows, layer.heads, layer.head_dim_v, dtype)} if layer.qv else {}
        return {"q": tensor(rows, layer.heads, dim, dtype), "softcap": layer.softcap, **qv}

    for batch, length, keys in itertools.product(batches, query_lengths, key_lengths):
        if batch * length > 8192:  # results are real memory
            continue
        starts = torch.arange(batch + 1, dtype=torch.int32, device=device)
        for mask in ({"causal": layer.causal, "window_size": layer.window}, {}):
            k, v = keys_and_values(batch, keys, dtype=entry.dtype)
            jitattn.flash_attn_func(k=k, v=v, **queries(batch, length), **mask)
            k, v = keys_and_values(batch * keys, dtype=entry.dtype)
            ragged = {"cu_seqlens_q": starts * length, "max_seqlen_q": length, **queries(batch * length), **mask}
            jitattn.flash_attn_varlen_func(k=k, v=v, cu_seqlens_k=starts * keys, max_seqlen_k=keys, **ragged)
            k, v = keys_and_values(batch, keys)
            padded = {"k_cache": k, "v_cache": v, "cache_seqlens": keys, "cache_leftpad": starts[1:] * 0}
            jitattn.flash_attn_with_kvcache(**padded, **queries(batch, length, dtype=entry.kv_dtype), **mask)
            for page_size in entry.page_size:
                table = starts.new_zeros(-(-(keys + 1) // page_size)).expand(batch, -1)
                k_cache, v_cache = (cache.contiguous() for cache in keys_and_values(1, page_size))
                paged = {"k_cache": k_cache, "v_cache": v_cache, "page_table": table, "cache_seqlens": keys}
                jitattn.flash_attn_with_kvcache(**paged, **ragged, return_softmax_lse=True)
                k, v = keys_and_values(batch, 1)
                jitattn.flash_attn_with_kvcache(**paged, k=k, v=v, **queries(batch, length), **mask, num_splits=1)


@pytest.fixture
def pretend_gpu(monkeypatch):
    def pretend(arch, load):
        monkeypatch.setattr(describe, "device_of", lambda _: Device("cuda", 0, arch, 132))
        monkeypatch.setattr(kernel, "load", load)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        jitattn.configure()

    return pretend


@pytest.mark.parametrize(
    ("model", "arch", "kv_dtype"),
    [
        ("gemma-3-27b.json", "sm_90a", "bfloat16"),
        ("gemma-2-9b.json", "sm_80", "bfloat16"),
        ("gpt-oss-20b.json", "sm_90a", FP8),
        ("deepseek-v3.json", "sm_90a", "bfloat16"),
        ("deepseek-v3.json", "sm_90a", FP8),
    ],
)
def test_no_call_asks_for_a_kernel_outside_the_warm_up(pretend_gpu, model, arch, kv_dtype):
    asked = set()

    def load(recipe, device):
        asked.add(recipe)
        return types.SimpleNamespace(pack=lambda *_: b"")

    for layer in kinds_of(model):
        asked.clear()
        pretend_gpu(arch, load)
        entry = Entry(layer, (arch,), "bfloat16", kv_dtype, (1, 16))
        serve(entry, "cpu", (1, 3, 257), (1, 4, 17, 8192), (1, 300, 131072))
        assert len(asked) >= 3  # attention, a merge and the append, at the least
        assert asked <= set(build_list.recipes([entry]))


def test_the_warm_up_covers_fp8_heads_of_72(pretend_gpu):
    asked, entry = set(), Entry(Layer(6, 3, 72, 72), ("sm_90a",), "bfloat16", FP8, (16,))
    pretend_gpu("sm_90a", lambda recipe, _: asked.add(recipe) or types.SimpleNamespace(pack=lambda *_: b""))
    serve(entry, "cpu", (3,), (1, 300), (300,))
    assert {"triton-decode-e4m3-d72", "append-bf16-kve4m3-d72"} <= {recipe.name for recipe in asked}
    assert asked <= set(build_list.recipes([entry]))


@pytest.mark.parametrize("arch", ["sm_90a", "sm_86"])
def test_a_recording_of_sparse_calls_covers_them(pretend_gpu, tmp_path, arch):
    asked = set()
    pretend_gpu(arch, lambda recipe, _: asked.add(recipe) or types.SimpleNamespace(pack=lambda *_: b""))
    jitattn.configure(record=tmp_path / "w.toml")
    for case in FORMATS:
        jitattn.sparse_attention(**draw(case, "cpu")[0])
    assert len(asked) >= len(FORMATS) and all("sparse" in recipe.name for recipe in asked)
    assert asked <= set(build_list.recipes(build_list.read([str(tmp_path / "w.toml")], {})))


def test_a_call_outside_the_warm_up_names_the_entry_that_covers_it(pretend_gpu, tmp_path):
    pretend_gpu("sm_90a", kernel.load)
    jitattn.configure(compile="forbid", cache_dir=tmp_path)
    q, k = torch.zeros(1, 300, 8, 64, dtype=torch.float16), torch.zeros(1, 300, 2, 64, dtype=torch.float16)
    with pytest.raises(jitattn.JitAttnError, match="forbid") as raised:
        jitattn.flash_attn_func(q, k, k, causal=True, softcap=20.0)
    (tmp_path / "w.toml").write_text("[[layer]]" + str(raised.value).partition("[[layer]]")[2])
    covered = jitattn.warmup(tmp_path / "w.toml", dry_run=True)["kernels"]
    assert any(f"{each['name']} for sm_90a (key {each['key'][:12]})" in str(raised.value) for each in covered)


@pytest.mark.gpu
def test_after_warm_up_nothing_is_compiled_or_loaded(tmp_path):
    layers = kinds_of("gemma-3-27b.json")
    (tmp_path / "w.json").write_text(json.dumps({"layer": [layer.table() for layer in layers]}))
    jitattn.configure(cache_dir=tmp_path / "cache")
    kernels = jitattn.warmup(tmp_path / "w.json")["kernels"]
    loaded, before = set(kernel._loaded), jitattn.stats()
    assert {artifact.key for artifact, _ in kernel._loaded.values()} >= {each["key"] for each in kernels}
    jitattn.configure(compile="forbid")
    for entry in build_list.read([str(tmp_path / "w.json")], {}):
        serve(entry, "cuda", (1, 3, 257), (1, 4, 17, 8192), (1, 300, 131072))
    torch.cuda.synchronize()
    assert set(kernel._loaded) == loaded
    assert (jitattn.stats()["compiled"], jitattn.stats()["fallbacks"]) == (before["compiled"], before["fallbacks"])


@pytest.mark.gpu
def test_a_host_with_no_tools_runs_from_a_bundle_and_from_nothing(real_host):
    real_host.cli(f"bundle create --config {ROOT}/tests/aot/configs/llama-3.1-8b.json -o b.zip", JITATTN_CACHE_DIR="x")
    bundled = {"JITATTN_PREBUILT": "b.zip", "JITATTN_COMPILE": "forbid"}
    for variables in (bundled, {}, {"JITATTN_BACKEND": "triton"}):
        last = real_host.cli("doctor", PATH="", **variables).out.splitlines()[-1]
        assert last.split()[:2] == ["ok", "call"]
        assert " on cuda" in last
        assert "torch" not in last


def test_real_kernels_build_with_no_tools_and_load_with_no_compiler(real_host):
    code = """
        from jitattn.families.registry import recipes_for
        from jitattn.core.variant import Variant
        variant = Variant("bfloat16", "bfloat16", 128, 128, group_size=4, mask="causal")
        recipes = recipes_for(variant, "sm_90a", all_backends=True)
        in_triton = [each for each in recipes if each.name.startswith("triton")]
        languages = [store.obtain(each).language for each in (recipes[0], in_triton[-1])]
        report([languages, [name for name in sys.modules if name.endswith(("nvrtc", "compiler.triton", "torch"))]])
    """
    assert real_host.run(code, PATH="")["compiled"] == 2
    assert real_host.run(code, JITATTN_COMPILE="forbid")["result"] == [["cuda", "triton"], []]


def test_a_forced_triton_gets_its_kernels_and_its_lockfile_serves_without_it(tmp_path):
    (config := tmp_path / "w.toml").write_text('arch = "sm_80"\nheads = 4\nkv_heads = 4\nhead_dim = 64\n')
    entries = build_list.read([str(config)], {})
    plain = build_list.recipes(entries)
    jitattn.configure(backend="triton")
    forced = build_list.recipes(entries)
    assert {recipe.language for recipe in set(forced) - set(plain)} == {"triton"}

    def lock_of(recipes):
        pins = {identity_of(each): types.SimpleNamespace(key=key_of(each), arch=each.arch) for each in recipes}
        return Lockfile("w.lock", "0", [entry.table() for entry in entries], pins)

    with pytest.raises(jitattn.JitAttnError, match=r"triton-\S+ for sm_80 is not pinned"):
        locking.current_recipes(lock_of(plain))
    jitattn.configure(backend=None)
    assert [locking.current_recipes(lock_of(each)) for each in (plain, forced)] == [plain, forced]
