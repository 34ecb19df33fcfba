"""The real huggingface_hub client against a loopback server."""

import copy
import dataclasses
import json
import shutil
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from jitattn.store import hub as client
from jitattn.store import kernel_file, lockfile
from jitattn.store.bundle import Bundle
from tests.store.host import ROOT, finish
from tests.store.test_formats import FIXTURES

REPO = "org/kernels"
THREE_KERNELS = "report([obtain(), obtain(mask='full'), obtain(paged=True)])"


@pytest.fixture(scope="module")
def first_push():
    return {}


@pytest.fixture
def published(host, hub, first_push, tmp_path_factory):
    """One real push. Later tests get a copy of what it left on the host and on the hub."""
    if not first_push:
        host.cli("lock --config warmup.toml", JITATTN_CACHE_DIR="builder")
        host.cli(f"hub push {REPO} --lockfile jitattn.lock", JITATTN_CACHE_DIR="builder")
        first_push["folder"] = shutil.copytree(host.folder, tmp_path_factory.mktemp("pushed") / "host")
        first_push["hub"] = copy.deepcopy((hub.heads, hub.commits, hub.private))
    else:
        shutil.copytree(first_push["folder"], host.folder, dirs_exist_ok=True)
        hub.heads, hub.commits, hub.private = copy.deepcopy(first_push["hub"])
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


@pytest.mark.exhaustive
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


def test_a_new_repository_is_private_unless_asked_otherwise(host, published):
    host.cli("hub push org/open --lockfile jitattn.lock --public")
    assert "stays private" in host.cli(f"hub push {REPO} --lockfile jitattn.lock --public").err
    assert (set(published.heads), published.private) == ({REPO, "org/open"}, {REPO})


def test_hooks_reach_a_public_repository_only_on_request(host, hub):
    head = hub.commit(REPO, {})
    code = f"""
        import dataclasses
        from jitattn.store import hub
        hooked = dataclasses.replace(recipe(), generated="secret")
        report(hub.push("{REPO}", [store.current().find(hooked).kernel], public="PUBLIC" in os.environ))
    """
    assert "--public" in host.failure(code)
    assert hub.heads[REPO] == head
    assert host.run(code, PUBLIC=1)["result"] == f"{REPO}@{hub.heads[REPO]}" != f"{REPO}@{head}"


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.sampled(every=2)
def test_a_push_makes_its_branch_and_keeps_the_lockfiles_comments(host, hub, exists):
    if exists:
        hub.commit(REPO, {})
    host.cli("lock --config warmup.toml")
    (path := host.folder / "jitattn.lock").write_text(f"# mine\n{path.read_text()}")
    for _ in range(2):
        host.cli(f"hub push {REPO}@v1 --lockfile jitattn.lock")
    assert lockfile.read(path).hub == f"{REPO}@{hub.branches[REPO, 'v1']}"
    assert path.read_text().startswith("# mine\n")
    assert [len(files) for files in hub.commits.values()] == [0, 5]
    assert hub.commits[hub.heads[REPO]] == {}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("read-only", "hf auth login"), ("hidden", "is private"), (429, "limiting"), ("down", "cannot be reached")],
)
@pytest.mark.sampled(every=2)
def test_a_refused_push_names_its_cause_and_changes_nothing(host, hub, fault, cause):
    hub.commit(REPO, {})
    hub.fault = fault
    if fault == "down":
        hub.stop()
    host.cli("lock --config warmup.toml")
    complaint = host.cli(f"hub push {REPO} --lockfile jitattn.lock", 1).err
    assert cause in complaint
    assert ("network" in complaint) == (fault == "down")
    assert lockfile.read(host.folder / "jitattn.lock").hub is None


@pytest.mark.parametrize(("hiccups", "fetched", "requests"), [(1, 1, 3), (9, 0, 2)])
def test_a_bad_gateway_gets_one_more_try(host, published, hiccups, fetched, requests):
    published.hiccups = hiccups
    assert (host.run(JITATTN_HUB=REPO)["hub"], len(published.requests)) == (fetched, requests)


@pytest.mark.parametrize(("threads", "seconds", "is_kept"), [(16, 0.5, True), (16, 1.5, True), (1, 1.5, False)])
def test_threads_that_wait_together_are_charged_once(monkeypatch, threads, seconds, is_kept):
    """Each round of downloads takes `seconds` on a clock that only this test moves."""
    sample, now = next(iter(Bundle(FIXTURES / "1.zip"))), [0.0]
    builds = (dataclasses.replace(sample.artifact, key=f"{number:064x}") for number in range(48))
    kernels = [kernel_file.pack(sample.recipe, build) for build in builds]
    files = {kernel_file.path_of(kernel.artifact.key, kernel.sha256): kernel.data for kernel in kernels}
    together = threading.Barrier(threads, lambda: now.append(now[-1] + seconds), timeout=60)
    source, joined = client.Hub(REPO), threading.Semaphore(0)
    left = source._patience.left

    def note_waiting(**change):
        result = left(**change)
        if change.get("joined") == 1:
            joined.release()
        return result

    def download(repo, revision, name, timeout):
        joined.acquire()
        together.wait()
        return files[name]

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(client, "time", types.SimpleNamespace(monotonic=lambda: now[-1]))
    monkeypatch.setattr(client, "download", download)
    monkeypatch.setattr(source._patience, "left", note_waiting)
    with ThreadPoolExecutor(threads) as pool:
        fetched = [
            kernel
            for start in range(0, 48, threads)
            for kernel in pool.map(lambda k: source.fetch(k.artifact.key, k.sha256), kernels[start : start + threads])
        ]
    assert (fetched == kernels, source.failure is None) == (is_kept, is_kept)


def test_a_push_never_overwrites_an_index_that_it_cannot_read(host, hub):
    head = hub.commit(REPO, {"index.json": b'{"format": 2}'})
    host.cli("lock --config warmup.toml")
    assert "Upgrade jitattn" in host.cli(f"hub push {REPO} --lockfile jitattn.lock", 1).err
    assert hub.heads[REPO] == head
