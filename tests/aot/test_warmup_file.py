import json
import re

import pytest

import jitattn
from jitattn.aot import build_list
from jitattn.aot.layer import Entry, Layer
from jitattn.core import devices
from jitattn.core.dtypes import FP8
from jitattn.core.errors import InputError, JitAttnError
from jitattn.families import registry

BASE = {"arch": "sm_90a", "heads": 32, "kv_heads": 8, "head_dim": 128}
ENTRY = Entry(Layer(32, 8, 128, 128), ("sm_90a",), "bfloat16", "bfloat16", (1, 16))
TOML = '# größer\narch = "H100"\ndtype = "torch.bfloat16"\n[[layer]]\nheads = 32\nkv_heads = 8\nhead_dim = 128\n'
NODES = [["score", "float32"], *(["add", "float32", 0, last] for last in range(1000))]
LONG_HOOK = json.dumps({"format": 1, "tensors": [], "numbers": [], "nodes": NODES, "score": 1000, "mask": None})


@pytest.fixture
def read(tmp_path):
    def read(content, name="w.json", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return build_list.read([str(tmp_path / name)], options)

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("w.toml", TOML.encode()),
        ("w.TOML", TOML.replace("\n", "\r\n").encode("utf-8-sig")),
        ("w.toml", b"\xef\xbb\xbf" + TOML.replace("ß", "ss").encode("cp1252")),
        ("w.toml", TOML.encode("utf-16")),
        ("w.toml", TOML.replace("\n", "\r").encode("utf-32")),
        ("w.toml", TOML.replace(" = ", "\N{NO-BREAK SPACE}= ").encode()),
        ("w.toml", TOML.replace("größer", "層の設定、表").encode("shift_jis")),
        ("w.toml", f"# {'v1.' * 40}\n{TOML}".encode()),
        ("w.yml", "# größer…\narch: H100\nheads: 032\nkv_heads: 8\nhead_dim: 0128".encode("cp1252")),
        ("w.txt", TOML.replace("[[layer]]", "[layer]").encode("cp1252")),
        ("w.yml", b"arch: 9.0\ndtype: BFloat16\nlayer:\n- {heads: 32, kv_heads: '8', head_dim: 128.0, causal: yes}"),
        ("w.json", {"arch": ["sm90"], "dtype": "bf16", "page_size": "16, 1", "layer": [BASE | {"softcap": None}]}),
        ("w", BASE),
    ],
)
def test_files_as_people_save_them(read, name, content):
    assert read(content, name) == [ENTRY]


def test_a_list_means_each_value_and_options_beat_the_file(read):
    layers = [{"head_dim": [64, 256], "window": [[3, 0], [-1, -1]]}, {"window": [7, 0], "dtype": "fp16"}]
    entries = read(BASE | {"layer": layers}, arch=["sm_80,A100", "8.9"], page_size=0)
    assert [(entry.layer.head_dim, entry.layer.window[0], entry.dtype) for entry in entries] == [
        *((dim, left, "bfloat16") for dim in (64, 256) for left in (3, -1)),
        (128, 7, "float16"),
    ]
    assert {(entry.arch, entry.page_size) for entry in entries} == {(("sm_80", "sm_89"), ())}


def test_heads_are_divided_as_servers_do(read):
    entries = read(BASE, tp="1,2,8,16")
    assert [(entry.layer.heads, entry.layer.kv_heads) for entry in entries] == [(32, 8), (16, 4), (4, 1), (2, 1)]


def test_the_variants_of_a_layer(read):
    (entry,) = read(BASE | {"window": [9, 0], "softcap": 5, "kv_dtype": "fp8", "page_size": 16})
    forms = ["bf16-d128-g4-{}-softcap"]
    forms += [f"{types}-d128-g4-{{}}-softcap{page}" for types in ("bf16-kve4m3", "e4m3") for page in ("", "-page16")]
    assert {variant.name for variant in entry.variants()} == {
        f.format(mask) for f in forms for mask in ("local", "full")
    }
    (entry,) = read(BASE | {"kv_heads": 1, "head_dim": 576, "head_dim_v": 512})
    assert {(variant.head_dim, variant.head_dim_v, variant.qv) for variant in entry.variants()} == {(64, 512, True)}


def test_an_entry_reads_back_as_it_is_written(read):
    layer = Layer(8, 1, 192, 128, causal=False, window=(5, 9), chunk=64, softcap=30.0, sinks=True, alibi=True, qv=True)
    for entry in (ENTRY, Entry(layer, ("sm_80", "sm_90a"), "float16", FP8, ())):
        assert read({"layer": entry.table()}) == read({"layer": entry.table(defaults=True)}) == [entry]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"headDim": 64}, "unknown key 'headDim'. Did you mean 'head_dim'"),
        ({"layers": []}, "Did you mean 'layer'"),
        ({"layer": [{}, {"casual": True}]}, "layer 2 has the unknown key 'casual'. Did you mean 'causal'"),
        ({"layer": 3}, "must be tables"),
        ({"heads": None}, "lacks heads"),
        ({"heads": 30}, "not a multiple of kv_heads"),
        ({"heads": True}, "heads is True"),
        ({"head_dim": '64; #include "x"'}, "whole number"),
        ({"head_dim": []}, "empty list"),
        ({"arch": "../sm_90"}, "must be a GPU architecture"),
        ({"dtype": "int8"}, "must be bfloat16"),
        ({"kv_dtype": "fp16"}, "the queries' dtype"),
        ({"window": 4096}, "is [4095, 0]"),
        ({"window": [5, 5]}, "causal = false"),
        ({"softcap": float("nan")}, "positive number"),
        ({"tp": 3}, "cannot be divided among 3"),
        ({"format": 2}, "Upgrade jitattn"),
        ({key: list(range(1, 999)) for key in ("heads", "head_dim", "chunk")}, "limit of 2000 layers"),
        ({"page_size": list(range(4000)), "chunk": list(range(2000))}, "limit of 100000 pairs"),
        ({"hooks": LONG_HOOK, "chunk": list(range(2000))}, "bytes of hooks"),
        ({"page_size": "1," * 30_000}, "limit of 20000 values"),
    ],
)
def test_a_mistake_names_the_file_and_the_fix(read, change, complaint):
    with pytest.raises(InputError, match=rf"w\.json.*{re.escape(complaint)}"):
        read(BASE | change)


BOMB = "heads: [&a0 [1, 1, 1, 1, 1, 1]" + "".join(f", &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(30)) + "]"
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(30))


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("w.toml", b"", "is empty"),
        ("w.toml", b"```toml\nheads = 1", "That line is '```toml'"),
        ("w.json", b'{"heads": 1,}', "no comma before"),
        ("w.toml", b"heads = ", "not valid TOML"),
        ("w.toml", b" " * (4 * 2**20 + 1), "limit of 4 MiB"),
        ("w.json", b"[" * 100_000, "not valid JSON"),
        ("w.json", b'{"heads": 1, "heads": 2}', "appears twice"),
        ("w.yaml", b"heads: 1\nheads: 2", "appears twice"),
        ("w.yaml", b"heads: !!python/name:os.getcwd", "not valid YAML"),
        ("w.yaml", b"<<: {tp: 1}\nheads: 1\nheads: 2", "appears twice"),
        ("w.yaml", b"heads: !!bool many", "does not fit its `!!` tag"),
        ("w.yaml", b"heads: !!int ''", "does not fit its `!!` tag"),
        ("w.yaml", b"heads: &a [*a]", "not valid YAML"),
        ("w.yaml", BOMB.encode(), "limit of 120000 keys"),
        ("w.yaml", MERGES.encode(), "limit of 120000 keys"),
        ("w.yaml", b"heads: [" + b"1," * 10**6 + b"]", "limit of 20000 keys"),
        ("w.yaml", b"#" * 600_000 + b"\nheads: [" + b"1," * 2000 + b"]", "limit of 20000 keys.*Use TOML or JSON"),
        ("w.yaml", b"model_type: llama", "must be JSON"),
        ("w.toml", b"a." * 20_000 + b"a = 1", "16 dotted parts"),
        ("w.toml", b"['#' . " + b'"a" . ' * 20_000 + b"a]", "16 dotted parts"),
        ("w.toml", b"".join(b"k%d.a.a.a.a = 1\n" % n for n in range(30_000)), "limit of 120000 keys"),
        ("w.toml", b"format = 0x" + b"f" * 9000, "4300 digits"),
        ("w.json", b'{"model_type": "gemma3", "text_config": {"num_hidden_layers": 1000000}}', "limit of 1000 layers"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_file_that_is_no_warm_up_file(read, name, content, complaint):
    with pytest.raises(InputError, match=f"{name}.*{complaint}"):
        read(content, name)


def test_the_default_target_is_the_gpus_present(read, monkeypatch):
    monkeypatch.setattr(devices, "present_archs", lambda: ("sm_90a",))
    assert read(BASE | {"arch": None}) == [ENTRY]
    monkeypatch.setattr(devices, "present_archs", tuple)
    with pytest.raises(InputError, match="--arch sm_90a"):
        read(BASE | {"arch": None})


@pytest.mark.parametrize(
    "change", [{"page_size": list(range(15_000))}, {"page_size": [*range(200)], "hooks": LONG_HOOK}]
)
def test_too_many_variants_are_refused_before_any_recipe_is_made(read, change):
    with pytest.raises(InputError, match="limit of 20000 variants"):
        build_list.recipes(read(BASE | change))


def test_too_many_kernels_are_refused(read, monkeypatch):
    monkeypatch.setattr(build_list, "MAX_KERNELS", 100)
    with pytest.raises(InputError, match="limit of 100 kernels"):
        build_list.recipes(read(BASE | {"head_dim": list(range(16, 257, 16))}))


def test_layers_of_one_kind_need_what_each_needs_alone(read):
    layers = [{"chunk": 8, "page_size": 16}, {"chunk": 9, "page_size": [16, 64], "arch": ["sm_80", "sm_90a"]}]
    entries = read(BASE | {"layer": layers})
    alone = {
        recipe
        for entry in entries
        for variant in entry.variants()
        for arch in entry.arch
        for recipe in registry.recipes_for(variant, arch)
    }
    assert set(build_list.recipes(entries)) == alone


def test_a_leading_zero_is_not_octal(read):
    (entry,) = read(b"arch: H100\nheads: 010\nkv_heads: 2\nhead_dim: 0120", "w.yaml")
    assert entry.layer == Layer(10, 2, 120, 120)


@pytest.mark.parametrize("change", [{"head_dim": 100}, {"arch": "7.5"}])
def test_a_layer_that_no_backend_serves_is_named(read, change):
    with pytest.raises(JitAttnError, match=r"32/8 heads of \d+, causal.*cuda: .*triton: "):
        build_list.recipes(read(BASE | change))


def test_a_config_that_is_no_path_is_not_taken_for_hub_names():
    with pytest.raises(TypeError, match="must be a path"):
        jitattn.warmup({"heads": 8}, arch="sm_90a")
