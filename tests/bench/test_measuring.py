"""The check that every contender must pass, the floor, and the contenders themselves."""

import dataclasses
import time

import pytest
import torch

from jitattn.api import flash
from jitattn.bench import timing
from jitattn.bench.cases import Case
from jitattn.bench.contenders import CONTENDERS, absence
from jitattn.bench.inputs import hidden
from jitattn.bench.measuring import measure, speed, times
from jitattn.families.peers import flash_builds
from tests.families.peers import stand_ins

PREFILL = Case("prefill", (70, 70), (70, 70), heads=4, kv_heads=2, dim=64, dim_v=64)
DECODE = dataclasses.replace(PREFILL, name="decode", q_lens=(1, 1), page=16)
RAGGED = dataclasses.replace(PREFILL, name="ragged", q_lens=(30, 1, 9), kv_lens=(41, 70, 9), page=4)
FEATURES = {
    "window": {"window": 20},
    "lookahead": {"causal": False, "lookahead": 5},
    "chunk": {"chunk": 16},
    "softcap": {"softcap": 50.0, "q_gain": 16.0},
    "sinks": {"sinks": True},
    "alibi": {"alibi": True},
}
OTHERS = {
    "plain": {},
    "full": {"causal": False},
    "float16": {"dtype": torch.float16, "q_gain": 16.0},
    "fp8": {"fp8": True},
    "mla": {"mla": True, "kv_heads": 1, "dim_v": 512},
}
CASES = [
    dataclasses.replace(base, name=f"{base.name}-{name}", **changes)
    for base in (PREFILL, DECODE, RAGGED)
    for name, changes in (FEATURES | OTHERS).items()
]


def checked(case, device="cpu", **contenders):
    return measure(case, contenders, device, rounds=0)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_jitattn_and_sdpa_pass_the_check(case):
    row = checked(case, jitattn=CONTENDERS["jitattn"], sdpa=CONTENDERS["sdpa"])
    assert [result.failed for result in row.values()] == [None] * len(row)
    assert ("sdpa" in row) == (case.uniform and case.features <= {"window", "lookahead", "chunk"})


@pytest.mark.parametrize("one_split", [False, True])
def test_a_decode_may_split_its_keys_unless_the_case_forbids_it(one_split, monkeypatch):
    asked = []
    monkeypatch.setattr(flash, "flash_attn_with_kvcache", lambda *_, num_splits, **__: asked.append(num_splits))
    checked(dataclasses.replace(DECODE, one_split=one_split), jitattn=CONTENDERS["jitattn"])
    assert asked == [one_split]


@pytest.mark.parametrize(
    ("name", "library"), [("fa3", "flash_attn"), ("flashinfer_sm80", "flashinfer"), ("xformers", "xformers")]
)
def test_a_peer_passes_the_check_over_plain_kernels(name, library, monkeypatch):
    stand_ins.install(library, monkeypatch)
    if library == "flash_attn":
        monkeypatch.setattr(flash_builds, "installed", flash_builds.find)
    rows = {case.name: checked(case, peer=CONTENDERS[name]) for case in CASES}
    assert {case: row["peer"].failed for case, row in rows.items() if row and row["peer"].failed} == {}
    assert rows["decode-plain"] and rows["ragged-full"] and not rows["ragged-alibi"]


@pytest.mark.parametrize("feature", FEATURES)
def test_a_contender_that_drops_a_feature_gets_no_time(feature):
    case = dataclasses.replace(PREFILL, **FEATURES[feature])
    easier = dataclasses.replace(case, **{feature: getattr(PREFILL, feature)})

    def careless(_, layout):
        return CONTENDERS["jitattn"](easier, type(layout)(easier, "cpu"))

    row = measure(case, {"jitattn": CONTENDERS["jitattn"], "careless": careless}, "cpu", rounds=1)
    assert "wrong result" in row["careless"].failed
    assert (list(times(row)), speed(times(row))) == (["jitattn"], None)


def test_nan_and_errors_fail_only_their_own_contender():
    def raising(case, layout):
        raise RuntimeError("no\nkernel")

    row = checked(DECODE, nan=lambda *_: lambda x: x.q * torch.nan, raising=raising, absent=lambda *_: None)
    assert {name: result.failed for name, result in row.items()} == {
        "nan": "wrong result, with a relative error of nan",
        "raising": "RuntimeError: no kernel",
    }


@pytest.mark.parametrize("feature", ["window", "lookahead", "chunk"])
def test_the_floor_counts_only_what_is_visible(feature):
    case = dataclasses.replace(RAGGED, **FEATURES[feature])
    seen = [~hidden(case, torch.arange(kv - q, kv), kv) for q, kv in zip(case.q_lens, case.kv_lens, strict=True)]
    assert case.flops == sum(mask.sum() for mask in seen) * 4 * 2 * (64 + 64)
    assert case.traffic == (sum(mask.any(0).sum() for mask in seen) * 2 + 40 * 4) * (64 + 64) * 2
    assert case.floor("NVIDIA H200") == pytest.approx(case.traffic / 4.8e6)
    assert case.floor("an unknown card") is None


def test_a_time_is_the_median_over_rounds_of_one_step(monkeypatch):
    now, costs = [0.0], iter([9, 9, 1, 3, 2, 4])

    def step():
        now[0] += next(costs) * 1e-6

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    assert timing.medians({"a": timing.recorded([step, step], "cpu")}, rounds=3, rest=0) == {"a": pytest.approx(3)}
    assert speed({"jitattn": 4.0, "slow": 9.0, "fast": 3.0}) == 0.75


@pytest.mark.gpu
@pytest.mark.parametrize("case", [case for case in CASES if "ragged" not in case.name], ids=lambda case: case.name)
def test_on_a_gpu_each_contender_is_right_and_can_be_captured(case):
    from jitattn.dispatch.describe import device_of

    arch = device_of(torch.device("cuda", 0)).arch
    names = [name for name in CONTENDERS if not name.startswith("flashinfer") and not absence(name, arch)]
    row = measure(case, {name: CONTENDERS[name] for name in names}, rounds=1, rest=0)
    assert {name: result.failed for name, result in row.items() if result.failed} == {}
    assert times(row).keys() == row.keys()
