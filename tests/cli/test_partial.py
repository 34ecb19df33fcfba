"""Where a layer has no kernel, nothing passes for whole."""

import json

import pytest

import jitattn
from jitattn.aot import build_list
from tests.aot.test_mistral_params import PARAMS

BOTH = "--config warmup.toml --config params.json --arch sm_90a"


@pytest.fixture
def host(host):
    (host.folder / "params.json").write_text(json.dumps(PARAMS | {"head_dim": 1024}))
    return host


def test_warmup_builds_the_other_layers_and_fails(host):
    assert "4 kernels; nothing was built" in host.cli(f"warmup {BOTH} --dry-run", 1).out
    done = host.cli(f"warmup {BOTH} --json", 1)
    report = json.loads(done.out)
    assert len(report["kernels"]) == len(host.kernel_files()) == 4
    assert len(report["unserved"]) == 1
    assert all(f"{each['layer']}: {each['reason']}" in done.err for each in report["unserved"])
    assert "heads of 1024" in host.cli(f"warmup {BOTH} --allow-partial").err


@pytest.mark.parametrize(("command", "check"), [("lock", "lock --check"), ("bundle create", "bundle verify")])
def test_a_partial_file_is_written_only_on_request(host, command, check):
    assert "out is not written" in host.cli(f"{command} {BOTH} -o out", 1).err
    assert not (host.folder / "out").exists()
    assert not host.compiles()
    assert "heads of 1024" in host.cli(f"{command} {BOTH} -o out --allow-partial").err
    assert "4 kernels" in host.cli(f"{check} out").out


def test_an_empty_file_is_never_written(host):
    assert "No layer has a kernel" in host.cli("lock --config params.json --arch sm_90a --allow-partial", 1).err


def test_the_function_raises_after_the_work(host):
    assert "heads of 1024" in host.failure("jitattn.warmup(['warmup.toml', 'params.json'], arch='sm_90a')")
    assert len(host.kernel_files()) == 4


def test_a_head_that_is_too_large_costs_no_other_layer_its_kernels(tmp_path, warnings):
    path = tmp_path / "w.toml"
    path.write_text('arch = ["sm_80", "sm_90a"]\nheads = 8\nkv_heads = 8\nhead_dim = [1024, 64]\n')
    with pytest.raises(jitattn.JitAttnError, match=r"8/8 heads of 1024.*head sizes"):
        jitattn.warmup(path, dry_run=True)
    report = jitattn.warmup(path, dry_run=True, allow_partial=True)
    assert [layer["head_dim"] for layer in report["layers"]] == [64]
    assert len(report["unserved"]) == len(warnings()) == 2  # one for each target
    served = build_list.recipes(build_list.read([str(path)], {})[1:])
    assert [kernel["name"] for kernel in report["kernels"]] == [recipe.name for recipe in served]
