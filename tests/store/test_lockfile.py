import tomllib

import pytest

from jitattn.core.errors import InputError
from jitattn.store import lockfile
from tests.store.test_formats import FIXTURES

LOCK = "lock --config warmup.toml -o jitattn.lock"
CPU_CALL = "import torch; q = torch.zeros(1, 2, 1, 8); jitattn.flash_attn_func(q, q, q)"


def test_equal_inputs_give_equal_lockfiles(host):
    host.cli("lock --config warmup.toml --arch sm_90a,sm_80 --tp 1,8 -o a.lock")
    host.cli("lock --config warmup.toml --arch A100,9.0 --tp 8,1 -o b.lock", JITATTN_CACHE_DIR="other")
    text = (host.folder / "a.lock").read_text()
    assert text == (host.folder / "b.lock").read_text()
    document = tomllib.loads(text)
    assert [(layer["heads"], layer["kv_heads"]) for layer in document["layer"]] == [(4, 1), (32, 8)]
    assert len(document["kernel"]) == 8


def test_only_the_pinned_bytes_serve(host):
    old, new = {"TINY_COMPILER": "nvrtc 12.8.1"}, {"TINY_COMPILER": "nvrtc 13.0.1"}
    host.cli(LOCK, JITATTN_CACHE_DIR="builder", **old)
    assert host.run(**new)["result"].startswith("nvrtc 13.0.1")
    message = host.failure(JITATTN_LOCKFILE="jitattn.lock", **new)
    assert "from nvrtc 12.8.1" in message
    assert "nvrtc 13.0.1 here gives" in message
    assert host.run(JITATTN_LOCKFILE="jitattn.lock", **old)["compiled"] == 1
    report = host.run("report([obtain(), obtain(64)])", JITATTN_LOCKFILE="jitattn.lock", **new)
    assert [result[:8] for result in report["result"]] == ["nvrtc 12", "nvrtc 13"]  # the second is not covered
    assert host.run(**new)["result"].startswith("nvrtc 13.0.1")


def test_a_compiler_of_another_name_that_gives_the_same_binary_reproduces_a_pin(host):
    host.cli(LOCK, JITATTN_CACHE_DIR="builder")
    code = """
        from dataclasses import replace
        mock = compiler.compile_rendered
        compiler.compile_rendered = lambda source: compiler.Build(replace(mock(source).artifact, compiler="other"), "")
        report(obtain())
    """
    assert host.run(code, JITATTN_LOCKFILE="jitattn.lock")["result"] == host.run(JITATTN_CACHE_DIR="builder")["result"]


def test_warm_up_from_a_lockfile_pins_its_kernels(host):
    host.cli(LOCK)
    kernels = host.json("warmup --lockfile jitattn.lock")["kernels"]
    pins = lockfile.read(host.folder / "jitattn.lock").pins.values()
    assert [kernel["sha256"] for kernel in kernels] == [pin.sha256 for pin in pins]
    host.cli("cache prune --max-size 0")
    assert [str(path) for path in host.kernel_files()] == sorted(kernel["path"] for kernel in kernels)


def test_an_upgrade_and_a_rollback_on_one_cache(host):
    host.cli(LOCK)
    before = (host.folder / "jitattn.lock").read_text()
    served = host.run(JITATTN_LOCKFILE="jitattn.lock")["result"]

    assert "lock --update" in host.cli("lock --check jitattn.lock", 1, TINY_RELEASE=2).err
    assert "lock --update" in host.failure(JITATTN_LOCKFILE="jitattn.lock", TINY_RELEASE=2)
    assert len(host.compiles()) == 4
    host.cli("lock --update jitattn.lock", TINY_RELEASE=2, JITATTN_LOCKFILE="jitattn.lock")
    host.cli("lock --check jitattn.lock", TINY_RELEASE=2)
    assert host.run(JITATTN_LOCKFILE="jitattn.lock", JITATTN_COMPILE="forbid", TINY_RELEASE=2)["result"] != served

    (host.folder / "jitattn.lock").write_text(before)
    assert host.run(JITATTN_LOCKFILE="jitattn.lock", JITATTN_COMPILE="forbid")["result"] == served


def test_a_renamed_kernel_is_not_unpinned_in_silence(host):
    host.cli(LOCK)
    assert "lock --update" in host.failure(CPU_CALL, JITATTN_LOCKFILE="jitattn.lock", TINY_ROLE="renamed")
    host.cli("warmup --config warmup.toml", 1, JITATTN_LOCKFILE="jitattn.lock", TINY_ROLE="renamed")


def test_a_failure_leaves_the_old_lockfile(host):
    host.cli(LOCK)
    before = (host.folder / "jitattn.lock").read_text()
    host.cli("lock --update jitattn.lock", 1, TINY_RELEASE=2, JITATTN_COMPILE="forbid")
    assert (host.folder / "jitattn.lock").read_text() == before


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("format = 1", "format = 2", "Upgrade jitattn"),
        ("format = 1", "", "not a lockfile"),
        ('sha256 = "', 'sha256 = "../', "malformed sha256"),
        ("compiler =", "compilr =", "Did you mean 'compiler'"),
        ("[[kernel]]", "<<<<<<< ours", "not valid TOML"),
        ("tiny-d128-causal-paged", "tiny-d128-causal", "twice"),
        ('hub = "', 'hub = "../', "owner/repo"),
    ],
)
def test_a_bad_lockfile_is_refused(old, new, complaint):
    with pytest.raises(InputError, match=f"bad.lock.*{complaint}"):
        lockfile.parse((FIXTURES / "1.lock").read_text().replace(old, new), "bad.lock")
