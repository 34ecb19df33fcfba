"""The benchmarks' commands."""

import json
import re
from argparse import Namespace

import pytest

from tools.benchmark import draws, kernels, mla, peers, plan_run, sweep, training
from tools.benchmark.__main__ import main
from tools.benchmark.run import Figure, Run
from tools.benchmark.sweep import Point

H100 = "NVIDIA H100 80GB HBM3"


def smooth():
    """A launch, and then a fifth above the floor. The peer is as fast."""
    return {point: dict.fromkeys(("jitattn", "fa3"), 5 + 1.2 * point.case().floor(H100)) for point in sweep.points()}


def test_the_sweep_spans_its_ranges():
    for kind in ("decode", "prefill"):
        _, batches, keys, groups = zip(*(point for point in sweep.points() if point.kind == kind), strict=True)
        assert (min(keys), max(keys), min(batches), max(batches)) == (128, 131072, 1, 512)
        assert set(groups) == set(range(1, 17))


def test_each_kind_of_cliff_is_found_and_no_other():
    times = smooth()
    assert sweep.cliffs(times, H100) == []
    times[Point("decode", 1, 128, 1)]["fa3"] /= 2
    for point, factor in [(Point("decode", 64, 2048, 7), 1.5), (Point("prefill", 1, 8192, 1), 3)]:
        times[point] = {name: us * factor for name, us in times[point].items()}
    found = sweep.cliffs(times, H100)
    assert [re.sub(r"\d+\.\d+", "N", line) for line in found] == [
        "decode-b1-k128-g1: N of the speed of fa3",
        "decode-b64-k2048-g7: N times as long as decode-b64-k2048-g6, for N times the floor",
        "prefill-b1-k8192-g1: N times the floor",
        "prefill-b1-k8192-g1: N times as long as prefill-b1-k2048-g1, for N times the floor",
    ]
    assert sweep.cliffs(times, "an unknown card") == found[:2] + found[3:]


@pytest.mark.parametrize("seconds", [0, 600])
def test_a_sweep_reports_each_point_or_that_it_left_it_out(seconds, tmp_path, capsys):
    options = f"--cpu --who jitattn,sdpa --cases b1-k128-g[14]$ --float16 --q-gain 16 --seconds {seconds}"
    assert not main(["sweep", *options.split(), "--json", str(tmp_path / "sweep.json")])
    results = json.loads((tmp_path / "sweep.json").read_text())
    names = [f"{kind}-b1-k128-g{group}" for kind in ("decode", "prefill") for group in (1, 4)]
    assert results["not run"] == ([] if seconds else names)
    assert all(results[f"{name}*"]["sdpa"]["us"] > 0 for name in names if seconds)
    assert ("Out of time for 4 points" in capsys.readouterr().out) == (not seconds)


SMALL = "sweep --cpu --cases decode-b1-k128-g1$ --who"


def test_a_missing_peer_is_reported_and_a_wrong_result_fails(monkeypatch, capsys):
    assert main(f"{SMALL} jitattn,fa4".split()) == 0
    out = capsys.readouterr().out
    assert "fa4 was not run" in out and "fa4=" not in out and "speed" not in out
    monkeypatch.setitem(peers.CONTENDERS, "jitattn", lambda *_: lambda x: x.q)
    assert main(f"{SMALL} jitattn".split()) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("kernels --cpu --who fa5", "--who names fa5"),
        ("mla --cpu --cases prefill", "matches no case"),
        ("mla --cpu --cases (", "no regular expression"),
        ("draws 1 0 --cpu", "count is 0"),
        ("store --json absent/results.json", "folder that exists"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err


def test_results_replace_only_results(tmp_path):
    arguments = [*SMALL.split(), "jitattn", "--json", str(path := tmp_path / "results.json")]
    assert main(arguments) == main(arguments) == 0
    path.write_text(config := '{"gpu": "H100"}')
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert path.read_text() == config


@pytest.mark.parametrize(
    ("figure", "fails"),
    [
        (Figure("time", 150), False),
        (Figure("time", 150, limit=100), True),
        (Figure("time", 150, baseline=149, limit=1.03), False),
        (Figure("time", 0.5, baseline=0.4, limit=1.03), True),
        (Figure("time", failure="it waited"), True),
    ],
)
def test_a_missed_limit_fails_the_run(figure, fails, tmp_path):
    run = Run(Namespace(command="costs", cpu=True, json=tmp_path / "results.json"))
    run.report([figure])
    assert run.failed == fails
    assert json.loads(run.options.json.read_text(), parse_constant=pytest.fail)["time"]["value"] == figure.value


def test_draws_depend_on_the_seed_alone():
    assert list(draws.cases(1, 14))[:7] == list(draws.cases(1, 7)) != list(draws.cases(2, 7))


def test_draws_are_sound_and_cover_every_model():
    cases = list(draws.cases(0, 700))
    for case in (*cases, *mla.CASES):
        assert all(0 < queries <= keys for queries, keys in zip(case.q_lens, case.kv_lens, strict=True))
        assert case.heads % case.kv_heads == 0 and case.stored < 8e9
    assert all(any(model in case.name for case in cases) for model, *_ in (*draws.DECODERS, *draws.ENCODERS))


@pytest.mark.exhaustive
def test_the_tree_of_drafts_is_checked_and_timed():
    tree, plan = plan_run.draft_tree("cpu")
    assert min(tree.value, tree.baseline, plan.value) > 0


def test_sparse_attention_is_checked_and_timed(capsys):
    assert main(["sparse", "--cpu", "--cases", "prefill-h64|h64-b64|decode-d512"]) == 0
    assert capsys.readouterr().out.count("µs") == 3


def test_training_checks_each_contenders_gradients(monkeypatch, capsys):
    monkeypatch.setattr(training, "CASES", [kernels.prefill("ragged", (9, 5), heads=2, kv_heads=1, dim=16, dim_v=16)])
    command = ["training", "--cpu", "--who", "jitattn"]
    assert main(command) == 0
    assert "jitattn=" in capsys.readouterr().out
    monkeypatch.setitem(training.CONTENDERS, "jitattn", lambda *arguments: 2 * training.ours(*arguments))
    assert main(command) == 1
    assert "relative error" in capsys.readouterr().out
