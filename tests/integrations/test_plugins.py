"""The plugins. The checks against a real server run only if TEST_VLLM_PYTHON or TEST_SGLANG_PYTHON names the Python
of an environment that has that server, jitattn and pytest.
"""

import math
import os
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import jitattn
from jitattn.aot import build_list
from jitattn.aot.layer import Layer
from jitattn.core import log
from jitattn.core.errors import JitAttnError, NotBuiltError
from jitattn.core.problem import Device
from jitattn.integrations import plugins, preload, releases
from tools.servers import bits
from tools.servers.case import Answer, Case, Prompt
from tools.servers.process import ON_THIS_HOST

ROOT = Path(__file__).parents[2]
ON_A_CPU = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
ENTRIES = [
    preload.entry_for(Layer(8, 2, 64, 64), torch.bfloat16, torch.bfloat16, [16]),
    preload.entry_for(Layer(8, 2, 64, 64, window=(127, 0)), torch.bfloat16, torch.bfloat16, [16]),
]


def python_of(server):
    if not (python := os.environ.get(variable := f"TEST_{server.upper()}_PYTHON")):
        pytest.skip(f"needs {variable}")
    return python


@pytest.mark.gpu
@pytest.mark.parametrize("server", releases.RELEASES)
def test_log_probabilities_beside_the_default_backend_s(server, tmp_path):
    command = [python_of(server), "-m", "tools.servers", "check", "--server", server, "--logs", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("server", releases.RELEASES)
def test_the_real_server_on_a_gpu(server):
    """With its graphs and its compiler, as a user starts it."""
    python = python_of(server)
    from tests.integrations.servers import serving

    os.environ.update(ON_THIS_HOST)
    if server == "vllm":
        command = [Path(python).with_name("vllm"), "serve", serving.PRETRAINED, "--attention-backend", "JITATTN"]
    else:
        command = [python, "-m", "sglang.launch_server", "--model-path", serving.PRETRAINED]
        command += ["--attention-backend", "jitattn"]
    serving.assert_serves_eager_s_text([*command, "--dtype", "float16"], "/health")


@pytest.mark.gpu
def test_deepseek_v4_s_layers_on_a_gpu():
    command = [python_of("vllm"), "-m", "pytest", "-q", "tests/integrations/servers/check_vllm_v4.py"]
    subprocess.run(command, cwd=ROOT, env=os.environ | ON_THIS_HOST, check=True)


@pytest.mark.parametrize("check", sorted(path.stem for path in Path(__file__).parent.glob("servers/check_*.py")))
def test_with_the_real_server(check, tmp_path):
    server = check.split("_")[1]
    python = python_of(server)
    # The entry points of this checkout, which an editable install may predate.
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    if check in ("check_vllm_engine", "check_vllm_rotation"):
        groups["vllm.platform_plugins"] = {"jitattn": "tests.integrations.servers:vllm_s_platform"}
    if check == "check_sglang_engine":
        groups["sglang.srt.plugins"]["on_cpu"] = "tests.integrations.servers.sglang_on_cpu:adapt"
    (info := tmp_path / "jitattn-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: jitattn\nVersion: 0\n")
    sections = (f"[{g}]\n" + "".join(f"{name} = {value}\n" for name, value in groups[g].items()) for g in groups)
    (info / "entry_points.txt").write_text("".join(sections))
    environment = os.environ | ON_A_CPU | ON_THIS_HOST | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    if check == "check_sglang_engine":
        environment["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'tests/integrations/servers/stand_ins'}"
        environment["SGLANG_USE_CPU_ENGINE"] = "1"
    command = [python, "-m", "pytest", "-q", f"tests/integrations/servers/{check}.py"]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)


@pytest.mark.parametrize("server", releases.RELEASES)
def test_a_plugin_that_cannot_register_leaves_the_server_running(server, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, server, None)
    monkeypatch.setattr(log, "_said", set())
    getattr(plugins, f"register_with_{server}")()
    assert f"It supports {server} {releases.RELEASES[server][0]}.x" in caplog.text


class OffByOneBit:
    """An engine whose log probabilities move by their last bit in one way of asking."""

    def __init__(self, way):
        self.way, self.budget, self.is_cached = way, None, False

    def forget(self):
        self.is_cached = False

    def set_budget(self, tokens):
        self.budget = tokens

    def _steps(self, count, batch, is_prefill):
        holds = {"prefill": is_prefill, "batch": len(batch) > 1, "prefix": self.is_cached, "budget": self.budget}
        return [{3: math.nextafter(-1.0, 0) if holds.get(self.way) else -1.0}] * count

    def answer(self, batch, count):
        answers = [Answer(each.tokens, (), [3] * count, self._steps(count, batch, False), 1) for each in batch]
        self.is_cached = True
        return answers

    def prefill(self, batch):
        return [self._steps(len(each) - 1, batch, True) for each in batch]


@pytest.mark.parametrize(
    ("way", "missed"),
    [
        (None, []),
        ("prefill", ["decoded and prefilled"]),
        ("batch", ["in a batch", "after a cached prefix", "in steps of 7 tokens"]),
        ("prefix", ["after a cached prefix"]),
        ("budget", ["in steps of 7 tokens"]),
    ],
)
def test_the_comparison_of_bits_finds_each_way_to_differ(way, missed):
    process = SimpleNamespace(call=lambda function, *arguments: function(*arguments))
    counts = bits.counts(process, OffByOneBit(way), [Prompt([4, 5, 6]), Prompt([7])], 2, [7])
    figures = bits.figures(Case("llama", invariant=True), counts, on_gpu=True)
    assert [each.name.partition(": ")[2] for each in figures if each.missed] == missed
    control = bits.figures(Case("llama", extra="control", invariant=True), counts, on_gpu=True)
    assert any(each.failure for each in control) == (not missed)


def test_a_plugin_loads_no_kernel_code():
    script = "import sys, jitattn.integrations.plugins; assert not {'torch', 'tvm_ffi'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("installed", ["0.34.1", "0.37.0", "0.350.0"])
def test_another_release_is_refused(installed, monkeypatch):
    monkeypatch.setattr(releases, "version", lambda _: installed)
    with pytest.raises(JitAttnError, match=f"supports vllm 0.35.x and 0.36.x, but {installed} is installed"):
        releases.check_release("vllm")


@pytest.mark.parametrize(
    ("kv_dtype", "head_dim", "arch", "reason"),
    [
        (torch.bfloat16, 72, "sm_90a", None),
        (torch.float8_e4m3fn, 256, "sm_80", None),
        (torch.float8_e4m3fn, 72, "sm_90a", None),
        (torch.bfloat16, 100, "sm_90a", "multiples of 8"),
        (torch.bfloat16, 512, "sm_90a", None),
        (torch.bfloat16, 520, "sm_90a", "up to 512"),
        (torch.bfloat16, 64, "sm_75", "no kernels for sm_75"),
    ],
)
def test_a_layer_is_refused_exactly_if_it_has_no_kernels(kv_dtype, head_dim, arch, reason):
    refusal = preload.kernel_refusal(torch.bfloat16, kv_dtype, head_dim, head_dim, arch)
    entries = [
        replace(preload.entry_for(Layer(8, 2, head_dim, head_dim), torch.bfloat16, kv_dtype, [16]), arch=(arch,))
    ]
    if reason is None:
        assert refusal is None
        assert build_list.recipes(entries)
    else:
        assert reason in refusal
        with pytest.raises(JitAttnError, match=reason):
            build_list.recipes(entries)


@pytest.mark.parametrize(
    "device",
    [
        Device("cuda", 0, "sm_90a", 132),
        Device("cuda", 0, "sm_89", 142),
        Device("cuda", 0, "sm_80", 132, "sm_80-on-sm_90a"),
    ],
)
def test_all_missing_kernels_are_listed_with_a_file_that_builds_them(monkeypatch, tmp_path, device):
    monkeypatch.setattr(preload, "device_of", lambda _: device)
    jitattn.configure(cache_dir=tmp_path / "empty", compile="forbid")
    with pytest.raises(NotBuiltError) as raised:
        preload.preload(ENTRIES, torch.device("cuda", 0))
    listed = str(raised.value).partition("kernels: ")[2].partition(".\n")[0].split(", ")
    (tmp_path / "warmup.toml").write_text(str(raised.value).partition("covers them all:")[2])
    built = jitattn.warmup(tmp_path / "warmup.toml", dry_run=True)["kernels"]
    assert len(listed) > 1
    assert {(kernel["arch"], kernel["backend"]) for kernel in built} == {(device.build, "cuda")}
    assert sorted(listed) == sorted(kernel["name"] for kernel in built)


@pytest.mark.gpu
def test_after_preloading_a_call_obtains_nothing(tmp_path):
    jitattn.configure(cache_dir=tmp_path)
    preload.preload(ENTRIES[:1], torch.device("cuda"))
    before = jitattn.stats()
    q, pages = (torch.ones(shape, dtype=torch.bfloat16, device="cuda") for shape in ((1, 99, 8, 64), (9, 16, 2, 64)))
    table = torch.arange(9, dtype=torch.int32, device="cuda")[None]
    for queries in (q, q[:, :1]):
        out = jitattn.flash_attn_with_kvcache(queries, pages, pages, page_table=table, causal=True)
        torch.testing.assert_close(out, queries)
    assert jitattn.stats() == before
