"""`jitattn bench`, from its arguments to its table, its JSON and its chart."""

import json
import os
import sys
from xml.etree import ElementTree

import pytest
import torch
from matplotlib.figure import Figure

from jitattn import cli, store
from jitattn.aot import build_list
from jitattn.bench import building, chart, layers
from jitattn.bench.contenders import CONTENDERS
from jitattn.bench.layers import Size
from tests.bench.test_measuring import DECODE, PREFILL
from tests.store.host import ROOT

LAYERS = """
heads = 4
kv_heads = 2
head_dim = 64
page_size = 16
[[layer]]
[[layer]]
window = [7, 0]
sinks = true
[[layer]]
causal = false
"""
SMALL = "--config layers.toml --cpu --prefill 2x24 --decode 3x40"


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "layers.toml").write_text(LAYERS)

    def run(arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["jitattn", "bench", *arguments.split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        printed = capsys.readouterr()
        assert ended.value.code == status, printed
        return printed

    return run


def test_the_json_and_the_chart_agree(bench, tmp_path):
    os.environ["JITATTN_RECORD"] = "recorded.toml"
    report = json.loads(bench(f"{SMALL} --json --chart speed.svg").out)
    assert (report["format"], report["device"], report["contenders"]) == (1, "CPU", ["jitattn", "sdpa"])
    assert "NVIDIA" in report["absent"]["fa3"]
    assert [[case["name"] for case in layer["cases"]] for layer in report["layers"]] == [
        ["prefill 2x24", "decode 3x40 page16"],
        ["prefill 2x24", "decode 3x16 page16"],  # two windows
        ["prefill 2x24"],
    ]
    labels = [text.text for text in ElementTree.parse(tmp_path / "speed.svg").iterfind(".//{*}text")]
    for layer in report["layers"]:
        assert layer["name"] in labels
        for case in layer["cases"]:
            ours, sdpa = case["results"]["jitattn"], case["results"].get("sdpa")
            assert (case["backend"], case["floor_us"], ours["failed"]) == ("torch", None, None)
            assert ours["us"] > 0 and 0 < ours["error"] < 0.01
            assert (sdpa is None) == layer["layer"]["sinks"] == (case["speed"] is None)
            if sdpa:
                assert case["speed"] == pytest.approx(sdpa["us"] / ours["us"], abs=1e-3)
                assert f"{sdpa['us'] / ours['us']:.2f}" in labels
    assert not (tmp_path / "recorded.toml").exists()


def test_the_table_of_a_models_config(bench):
    config = ROOT / "tests/aot/configs/llama-3.1-8b.json"
    printed = bench(f"--config {config} --cpu --tp 8 --kv-dtype auto,fp8 --page-size 0 --prefill 16 --decode 2x1k")
    rows = [line.split() for line in printed.out.splitlines() if line.startswith(("case", "prefill", "decode"))]
    assert rows[0] == ["case", "backend", "jitattn", "sdpa", "floor", "speed"]
    assert [row[:-5] for row in rows[1:]] == [["prefill", "1x16"], ["decode", "2x1024"], ["decode", "2x1024", "fp8"]]
    assert float(rows[1][-1]) == pytest.approx(float(rows[1][-3]) / float(rows[1][-4]), rel=0.05, abs=0.01)
    assert "4/1 heads of 128" in printed.out and "say nothing of the kernels" in printed.out
    assert "[3/3]" in printed.err


@pytest.mark.parametrize(("wrong", "status"), [("jitattn", 1), ("sdpa", 0)])
def test_a_wrong_result_is_reported_and_never_timed(wrong, status, bench, monkeypatch):
    monkeypatch.setitem(CONTENDERS, wrong, lambda *_: lambda x: x.q)
    out = bench(f"{SMALL} --chart speed.png", status).out
    assert f"{wrong} failed: wrong result" in out
    assert all("FAILED" in line and line.endswith("-") for line in out.splitlines() if line.startswith("prefill"))


@pytest.mark.parametrize("name", ["speed.png", "speed.svg"])
def test_a_chart_replaces_only_another_of_ours(name, bench, tmp_path):
    Figure(figsize=(1, 1)).savefig(path := tmp_path / name)
    theirs = path.read_bytes()
    assert "would be lost" in bench(f"{SMALL} --chart {name}", 2).err
    assert path.read_bytes() == theirs
    chart.save(path, "A title", [("a case", {"sdpa": 1.5})])
    chart.check(path)


def test_a_case_that_does_not_fit_costs_no_other(bench):
    printed = bench(f"{SMALL} --prefill 16384x16384k --peers none", 1)
    assert "prefill 16384x16777216 was skipped: it needs" in printed.out
    assert "decode 3x40 page16" in printed.out


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--cpu", 2, "Give --config"),
        ("--config absent.toml", 2, "absent.toml"),
        ("--config layers.toml", 1, "sees no GPU"),
        (f"{SMALL} --decode 0x5", 2, "--decode has '0x5'"),
        (f"{SMALL} --prefill 2x", 2, "--prefill has '2x'"),
        ("--config layers.toml --cpu --prefill none --decode none", 2, "Nothing is left"),
        (f"{SMALL} --peers fa2", 2, "--peers has 'fa2'"),
        (f"{SMALL} --peers sdpa,flashinfer", 1, "flashinfer, which cannot run here"),
        (f"{SMALL} --arch H100", 2, "--arch is sm_90a"),
        (f"{SMALL} --chart layers.toml", 2, "must be an .svg or a .png"),
        (f"{SMALL} --chart absent/speed.svg", 2, "folder that exists"),
    ],
)
def test_what_cannot_run_says_so_before_any_timing(arguments, status, message, bench, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    printed = bench(arguments, status)
    assert (printed.out, message in printed.err, "[1/" in printed.err) == ("", True, False), printed.err


def test_every_case_has_a_variant_that_warm_up_builds():
    configs = list(map(str, (ROOT / "lockfiles").glob("*.toml")))
    entries = build_list.read(configs, {"arch": "sm_90a", "kv_dtype": "auto,fp8"})
    assert any(entry.layer.qv for entry in entries)
    for entry in (entry for entry in entries if not entry.layer.sparse):
        (cases,) = layers.cases_by_layer([entry], [Size(1, 64)], [Size(2, 64)]).values()
        assert {case.variant for case in cases} <= set(entry.variants())


@pytest.mark.parametrize("key", ["sparse = true", "rope = true", "softmax = false"])
def test_a_layer_is_never_timed_as_a_plainer_one(bench, tmp_path, warnings, key):
    (tmp_path / "layers.toml").write_text(f"heads = 4\nkv_heads = 1\nhead_dim = 64\n[[layer]]\n[[layer]]\n{key}\n")
    report = json.loads(bench(f"{SMALL} --json --peers none").out)
    assert [layer["name"] for layer in report["layers"]] == ["4/1 heads of 64, causal, bfloat16"]
    assert any(f"no case can time its {key.split()[0]}" in warning for warning in warnings())


def test_only_the_serving_backends_kernels_are_built_ahead(monkeypatch):
    built = []
    monkeypatch.setattr(
        store.Store, "find", lambda _, recipe: built.append(recipe) or store.Found(None, "cache", None, 0)
    )
    building.build_ahead([PREFILL, DECODE, PREFILL], "sm_90a")
    assert {(recipe.language, recipe.arch) for recipe in built} == {("cuda", "sm_90a")}
    assert len(built) == len(set(built)) > 1


@pytest.mark.gpu
def test_on_a_gpu(bench):
    report = json.loads(bench("--config layers.toml --peers sdpa --prefill 2x512 --decode 8x512 --json").out)
    for case in (case for layer in report["layers"] for case in layer["cases"]):
        assert case["backend"] != "torch"
        assert all(result["us"] > (case["floor_us"] or 0) for result in case["results"].values())
