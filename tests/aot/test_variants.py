"""Hooks, block masks, custom masks and RoPE are recorded, warmed up, locked and bundled like all else."""

import json
import re
import types

import pytest
import torch

import jitattn
from jitattn.aot import build_list, warmup_file
from jitattn.aot.layer import Entry, Layer
from jitattn.core.errors import InputError
from jitattn.hooks.trace.tracer import bind
from jitattn.runtime import kernel
from tests.aot.test_completeness import pretend_gpu  # noqa: F401

SIZES = {"heads": 4, "kv_heads": 2, "head_dim": 64}
TOKENS = 200


def tokens(*rows, heads=2):
    return torch.zeros(*rows, heads, 64, dtype=torch.float16)


def relative_bias(reach):
    table = torch.zeros(4, 2 * reach + 1)
    return lambda score, b, h, q_idx, kv_idx: score + table[h, (q_idx - kv_idx).clamp(-reach, reach) + reach]


def same_document():
    document = torch.zeros(TOKENS, dtype=torch.int64)
    return lambda b, h, q_idx, kv_idx: document[q_idx] == document[kv_idx]


def flash(queries, **options):
    jitattn.flash_attn_func(tokens(1, queries, heads=4), tokens(1, TOKENS), tokens(1, TOKENS), **options)


def planned(queries, custom=False, **options):
    wrapper = jitattn.BatchPrefillWithRaggedKVCacheWrapper(torch.empty(0))
    mask = torch.ones(queries * TOKENS, dtype=torch.bool) if custom else None
    offsets = (torch.tensor([0, length], dtype=torch.int32) for length in (queries, TOKENS))
    wrapper.plan(*offsets, 4, 2, 64, custom_mask=mask, q_data_type=torch.float16, **options)
    wrapper.run(tokens(queries, heads=4), tokens(TOKENS), tokens(TOKENS))


def blocks(heads):
    return jitattn.strided_block_mask(TOKENS, 1, 2, heads=heads, device="cpu")


CALLS = {
    "score_mod": lambda queries: flash(queries, causal=True, score_mod=relative_bias(queries)),
    "both hooks": lambda queries: flash(queries, score_mod=relative_bias(3), mask_mod=same_document()),
    "no softmax": lambda queries: flash(queries, causal=True, softmax=False),
    "block mask": lambda queries: flash(queries, causal=True, block_mask=blocks(None)),
    "blocks for each head": lambda queries: flash(queries, causal=True, block_mask=blocks(4)),
    "custom mask": lambda queries: planned(queries, custom=True, causal=True),
    "custom mask and window": lambda queries: planned(queries, custom=True, window_left=7),
    "custom mask and hook": lambda queries: planned(queries, custom=True, score_mod=relative_bias(3)),
    "rope": lambda queries: planned(queries, causal=True, pos_encoding_mode="ROPE_LLAMA"),
    "signed ALiBi": lambda queries: planned(max(queries, 2), pos_encoding_mode="ALIBI"),
}


@pytest.fixture
def asked_on(pretend_gpu):  # noqa: F811
    """The kernels that a call asks for on a target, in prefill and in decoding."""

    def asked_on(arch, call):
        asked = set()

        def load(recipe, device):
            asked.add(recipe)
            return types.SimpleNamespace(pack=lambda *_: b"")

        pretend_gpu(arch, load)
        for queries in (1, TOKENS):
            call(queries)
        assert asked
        return asked

    return asked_on


@pytest.mark.parametrize("name", CALLS)
def test_a_recording_on_a_cpu_covers_the_call_on_a_gpu(asked_on, tmp_path, name):
    path = tmp_path / ("run.json" if "both" in name else "run.toml")
    jitattn.configure(record=path)
    CALLS[name](5)
    CALLS[name](9)
    jitattn.configure(record=None)
    [entry] = build_list.read([str(path)], {"arch": ["sm_90a", "sm_80"]})
    assert entry.layer.custom_mask == (name in ("custom mask", "custom mask and window"))
    assert asked_on("sm_90a", CALLS[name]) | asked_on("sm_80", CALLS[name]) <= set(build_list.recipes([entry]))


def entries(**keys):
    return warmup_file.entries({**SIZES, "arch": "sm_90a", "dtype": "float16", **keys}, {}, "w.toml")


@pytest.mark.parametrize("window", [-1, 7])
@pytest.mark.parametrize("hooks", [{}, {"score_mod": relative_bias(3), "mask_mod": same_document()}], ids=len)
def test_custom_mask_covers_a_layers_calls_with_one_and_without(asked_on, window, hooks):
    graph = bind(hooks["score_mod"], (hooks["mask_mod"],)).hooks.to_json() if hooks else ""
    covered = set(build_list.recipes(entries(custom_mask=True, window=[window, 0], hooks=graph)))
    options = {"causal": True, "window_left": window, **hooks}
    assert asked_on("sm_90a", lambda queries: planned(queries, custom=True, **options)) <= covered
    assert asked_on("sm_90a", lambda queries: planned(queries, **options)) <= covered


@pytest.mark.parametrize("name", ["both hooks", "blocks for each head", "custom mask", "rope", "no softmax"])
def test_a_forbidden_compile_names_the_entry_that_covers_it(pretend_gpu, tmp_path, name):  # noqa: F811
    pretend_gpu("sm_90a", kernel.load)
    jitattn.configure(compile="forbid", cache_dir=tmp_path)
    with pytest.raises(jitattn.JitAttnError, match="forbid") as raised:
        CALLS[name](TOKENS)
    (tmp_path / "w.toml").write_text("[[layer]]" + str(raised.value).partition("[[layer]]")[2])
    covered = jitattn.warmup(tmp_path / "w.toml", dry_run=True)["kernels"]
    assert any(f"{each['name']} for sm_90a (key {each['key'][:12]})" in str(raised.value) for each in covered)


GRAPH = bind(relative_bias(3), ()).hooks.to_json()


def test_a_graph_has_one_spelling_and_a_list_means_each():
    respelled = json.dumps(json.loads(GRAPH), indent=1, sort_keys=True)
    assert [entry.layer.hooks for entry in entries(hooks=["", GRAPH, respelled])] == ["", GRAPH]
    assert sorted(entries(hooks=[GRAPH, ""])) == entries(hooks=["", GRAPH])


def test_one_head_has_a_shared_block_mask():
    graph = bind(None, (same_document(),)).hooks.to_json()
    [entry] = entries(hooks=graph, block_mask="per-head", tp=4)
    assert {variant.blocks for variant in entry.variants()} == {"shared"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"hooks": "my_module:score_mod"}, "hooks is 'my_module:score_mod', but must be a string of JSON"),
        ({"hooks": "lambda score, b, h, q, k: score"}, "must be a string of JSON"),
        ({"hooks": json.loads(GRAPH)}, "must be a string of JSON"),
        ({"hooks": GRAPH[:-20]}, "not a valid graph"),
        ({"hooks": GRAPH.replace('"sub"', '"system"')}, "unknown operation 'system'"),
        ({"hooks": GRAPH.replace('"format":1', '"format":2')}, "has format 2, but this release reads up to 1"),
        ({"block_mask": True}, "block_mask is True, but must be none, shared or per_head"),
        ({"block_mask": "shared", "hooks": GRAPH}, "hooks has no mask_mod"),
        ({"sparse": True, "kv_heads": 1, "softcap": 30}, "sparse is true, so"),
        ({"rope": True, "head_dim": 576, "head_dim_v": 512}, "rope is true, but absorbed MLA"),
    ],
)
def test_bad_values(keys, message):
    with pytest.raises(InputError, match=f"^w.toml.*{re.escape(message)}"):
        entries(**keys)


def test_a_files_defaults_do_not_reach_a_recorded_layer(tmp_path):
    defaults = {**SIZES, "hooks": GRAPH, "softmax": False, "custom_mask": True, "rope": True}
    (path := tmp_path / "w.json").write_text(json.dumps(defaults))
    jitattn.configure(record=path)
    flash(3, causal=True)
    assert build_list.read([str(path)], {"arch": "sm_80"})[1] == Entry(
        Layer(4, 2, 64, 64), ("sm_80",), *["float16"] * 2, ()
    )


def test_a_bundle_with_hooks_is_made_without_torch_and_serves_without_a_compiler(real_host):
    layer = {**SIZES, "causal": False, "hooks": GRAPH, "page_size": [], "arch": "sm_90a"}
    (real_host.folder / "w.json").write_text(json.dumps(layer))
    code = """
        from jitattn.families import registry, sm90
        from jitattn.cli.app import app
        from jitattn.aot import build_list
        registry.recipes_for = lambda *target, **_: sm90.decode.FAMILY.recipes(*target)[-1:]  # the quickest to compile
        if not os.path.exists("b.zip"):
            app("lock --config w.json -o w.lock".split(), standalone_mode=False)
            app("bundle create --lockfile w.lock -o b.zip".split(), standalone_mode=False)
        [recipe] = build_list.recipes(build_list.read(["w.json"], {}))
        report([store.obtain(recipe).name, "torch" in sys.modules])
    """
    built = real_host.run(code)
    assert (built["compiled"], built["result"][1]) == (1, False)
    assert f"hooks = '{GRAPH}'" in (real_host.folder / "w.lock").read_text()
    offline = {"JITATTN_PREBUILT": "b.zip", "JITATTN_LOCKFILE": "w.lock", "JITATTN_COMPILE": "forbid"}
    served = real_host.run(code, JITATTN_CACHE_DIR="empty", **offline)
    assert (served["compiled"], served["result"]) == (0, built["result"])
    assert bind(relative_bias(3), ()).hooks.digest in served["result"][0]
