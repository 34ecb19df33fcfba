"""The real huggingface_hub client against a loopback server."""

import json
import threading

import pytest

from jitattn.store import lockfile
from tests.store.host import ROOT, finish

REPO = "org/kernels"
THREE_KERNELS = "report([obtain(), obtain(mask='full'), obtain(paged=True)])"


@pytest.fixture
def published(host, hub):
    host.cli("lock --config warmup.toml", JITATTN_CACHE_DIR="builder")
    host.cli(f"hub push {REPO} --lockfile jitattn.lock", JITATTN_CACHE_DIR="builder")
    hub.requests.clear()
    return hub


def test_a_push_is_one_commit_that_the_lockfile_pins(host, published):
    path = host.folder / "jitattn.lock"
    assert lockfile.read(path).hub == f"{REPO}@{published.heads[REPO]}"
    host.cli(f"hub push {REPO} --lockfile jitattn.lock", JITATTN_CACHE_DIR="builder")
    assert len(published.commits) == 2  # with the repository's first
    host.cli("lock --update jitattn.lock", JITATTN_CACHE_DIR="builder")
    assert lockfile.read(path).hub == f"{REPO}@{published.heads[REPO]}"
    assert "hub push" in host.cli("lock --update jitattn.lock", TINY_RELEASE=2).err
    assert lockfile.read(path).hub == REPO


def test_one_request_for_the_index_answers_hits_and_misses(host, published):
    report = host.run("report([obtain(64), obtain(), obtain(96)])", JITATTN_HUB=REPO)
    assert (report["hub"], report["compiled"], report["warnings"]) == (1, 2, 0)
    assert [name.rpartition(".")[2] for name in published.requests] == ["json", "kernel"]
    assert host.run(JITATTN_HUB="off", JITATTN_LOCKFILE="jitattn.lock", JITATTN_CACHE_DIR="other")["compiled"] == 1
    assert len(published.requests) == 2


def test_what_was_fetched_needs_no_hub_again(host, published):
    kernels = host.json("warmup --lockfile jitattn.lock --jobs 1", JITATTN_COMPILE="forbid")["kernels"]
    assert [kernel["source"] for kernel in kernels] == ["hub"] * 4
    published.stop()
    for offline in (None, 1):
        report = host.run(THREE_KERNELS, JITATTN_LOCKFILE="jitattn.lock", HF_HUB_OFFLINE=offline)
        assert (report["cache"], report["warnings"]) == (3, 0)


def test_a_host_that_cannot_write_still_fetches(host, published):
    assert host.run(JITATTN_HUB=REPO, JITATTN_CACHE_DIR="warmup.toml/cache", HOME="/dev/null")["hub"] == 1


@pytest.mark.parametrize("fault", ["trickle", "down", 429, 503, "lying", "portal", "offline"])
def test_a_faulty_hub_costs_one_warning_and_no_second_try(host, published, fault):
    published.fault = fault
    if fault == "down":
        published.stop()
    report = host.run(THREE_KERNELS, JITATTN_HUB=REPO, HF_HUB_OFFLINE=1 if fault == "offline" else None)
    assert (report["compiled"], report["hub"], report["warnings"]) == (3, 0, 1)
    assert len(published.requests) == {"down": 0, "offline": 0, "lying": 2}.get(fault, 1)


def test_a_bundled_model_never_asks_a_silent_hub(host, hub):
    hub.fault = "silent"
    config = f"--config {ROOT}/lockfiles/gpt-oss.toml"
    host.cli(f"bundle create {config} -o kernels.zip", JITATTN_CACHE_DIR="builder")
    host.variables["JITATTN_HUB"] = REPO
    host.cli("bundle install kernels.zip")
    assert {kernel["source"] for kernel in host.json(f"warmup {config}")["kernels"]} == {"cache"}
    assert hub.requests == []
    report = host.run("report(obtain(96))")
    assert (report["compiled"], report["warnings"]) == (1, 1)
    assert "too slow" in report["err"]


def test_two_pushes_at_once_lose_nothing(host, hub):
    both, arrivals = threading.Barrier(2, timeout=60), iter([True, True])
    hub.before_commit = lambda: next(arrivals, False) and both.wait()  # so that both have read the same index
    for arch in ("sm_80", "sm_90a"):
        host.cli(f"lock --config warmup.toml --arch {arch} -o {arch}.lock")
    for process in [host.command(f"hub push {REPO} --lockfile {arch}.lock") for arch in ("sm_80", "sm_90a")]:
        finish(process)
    files = hub.commits[hub.heads[REPO]]
    assert len(json.loads(files["index.json"])["kernels"]) == len(files) - 1 == 8


def test_a_refused_push_changes_nothing(host, hub):
    hub.fault = "read-only"
    host.cli("lock --config warmup.toml")
    assert "hf auth login" in host.cli(f"hub push {REPO} --lockfile jitattn.lock", 1).err
    assert lockfile.read(host.folder / "jitattn.lock").hub is None


def test_a_push_never_overwrites_an_index_that_it_cannot_read(host, hub):
    head = hub.commit(REPO, {"index.json": b'{"format": 2}'})
    host.cli("lock --config warmup.toml")
    assert "Upgrade jitattn" in host.cli(f"hub push {REPO} --lockfile jitattn.lock", 1).err
    assert hub.heads[REPO] == head
