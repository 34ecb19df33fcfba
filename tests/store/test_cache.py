"""Hits, damage, limits and hosts that cannot write."""

import os
import subprocess

import pytest

from tests.store.host import reported, wait_until

# Root becomes a user with no passwd entry, after loading what may lie in folders that are closed to others.
AS_STRANGER = """
    import encodings.cp437, encodings.utf_8_sig, jitattn.store.bundle, shutil
    compiler.source.TEMPLATES = Path(shutil.copytree(compiler.source.TEMPLATES, f"templates{os.getpid()}"))
    compiler.render(recipe())
    if os.getuid() == 0:
        os.setgid(54321)
        os.setuid(54321)
"""

WATCHED_HIT = """
    events = []
    def watch(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.mkdir", "os.utime", "os.rename", "fcntl.flock", "socket.connect", "ctypes.dlopen"):
            events.append(f"{event} {arguments[0]}")
    sys.dont_write_bytecode = True
    sys.addaudithook(watch)
    obtain()
    heavy = "torch triton filelock huggingface_hub typer rich jitattn.compiler.nvrtc jitattn.compiler.triton".split()
    heavy += "charset_normalizer msgspec ruamel tomlkit".split()
    report(events + [name for name in heavy if name in sys.modules])
"""

DAMAGE = {
    "empty": lambda data: b"",
    "half": lambda data: data[: len(data) // 2],
    "flipped": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "metadata": lambda data: b"jitattn kernel 1\n{\n" + data.split(b"\n", 2)[2],
}


def test_a_hit_writes_locks_and_loads_nothing_so_no_version_of_torch_matters(host):
    host.run(TINY_COMPILER="real")
    report = host.run(WATCHED_HIT, TINY_COMPILER="real", JITATTN_HUB="org/kernels")
    assert (report["result"], report["cache"], report["warnings"]) == ([], 1, 0)


def test_info_gives_a_line_for_each_kernel(host):
    report = host.run(JITATTN_LOG="INFO", RANK=3)
    assert "rank 3: tiny-d128-causal for sm_90a, backend cuda, source compiled" in report["err"]
    assert report["compile_seconds"] > 0


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_caught_before_loading(host, damage):
    sound = host.run()["result"]
    (path,) = host.kernel_files()
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert f"{path} is damaged" in host.failure(JITATTN_COMPILE="forbid")
    report = host.run()
    assert (report["result"], report["compiled"], report["warnings"]) == (sound, 1, 1)
    assert host.run()["warnings"] == 0


def test_a_binary_never_serves_another_key(host):
    host.run("report([obtain(64), obtain(128)])")
    first, second = host.kernel_files()
    first.rename(second.with_name(first.name))
    second.rename(first.with_name(second.name))
    report = host.run("report([obtain(64), obtain(128)])")
    assert report["compiled"] == report["err"].count("built for another key") == 2
    assert len(host.kernel_files()) == 2


def test_the_newest_build_that_the_driver_loads_serves(host):
    for compiler in ("nvrtc 12.9.1", "nvrtc 13.0.1", "nvrtc 12.10.1"):
        host.run(TINY_COMPILER=compiler, JITATTN_CACHE_DIR=compiler)
        subprocess.run(["cp", "-rT", host.folder / compiler, host.cache], check=True)
    assert host.run(DRIVER=13, TINY_COMPILER="none")["result"].startswith("nvrtc 13.0.1")
    assert host.run(DRIVER=12, TINY_COMPILER="none")["result"].startswith("nvrtc 12.10.1")


def test_a_build_too_new_for_the_driver_says_so(host):
    assert "needs driver 580" in host.failure(DRIVER=12)
    assert "needs driver 580" in host.failure(DRIVER=12, JITATTN_COMPILE="forbid")
    assert host.run(DRIVER=12, TINY_COMPILER="nvrtc 12.8.1")["compiled"] == 1


def test_warn_and_forbid_name_the_kernel_the_places_and_what_differs(host):
    host.run()
    message = host.failure("obtain(64)", JITATTN_COMPILE="forbid")
    assert "tiny-d64-causal for sm_90a" in message
    assert str(host.cache) in message
    assert "differs in HEAD_DIM (128, not 64)" in message
    report = host.run("report(obtain(64))", JITATTN_COMPILE="warn")
    assert (report["compiled"], report["warnings"]) == (1, 1)
    assert "tiny-d64-causal" in report["err"]


def test_a_failed_compile_leaves_its_log(host):
    message = host.failure("obtain('no_such_name')", TINY_COMPILER="real")
    (log,) = (host.cache / "logs").iterdir()
    assert str(log) in message
    assert "no_such_name" in message
    assert "__global__ void tiny" in log.read_text()


def test_the_size_limit_spares_pinned_kernels_and_running_processes(host):
    host.cli("bundle create --config warmup.toml -o kernels.zip", JITATTN_CACHE_DIR="elsewhere")
    host.cli("bundle install kernels.zip")
    pinned = host.kernel_files()
    limit = pinned[0].stat().st_size * 21 // 2
    user = host.script("first = obtain(8); wait_until(Path('built').exists); report(first == obtain(8))")
    wait_until(lambda: len(list(host.cache.glob("kernels/*/*/*.kernel"))) == 1)
    host.run("report([obtain(dim) for dim in range(200, 230)])", JITATTN_CACHE_MAX_SIZE=limit)
    (host.folder / "built").touch()
    assert reported(user)["result"] is True
    names = {kernel["name"] for kernel in host.json("cache list")["kernels"] if not kernel["pinned"]}
    assert len(names) == 6
    assert "tiny-d229-causal" in names
    assert "tiny-d8-causal" not in names
    host.cli("cache prune --max-size 0")
    assert host.kernel_files() == pinned


def test_a_full_disk_costs_one_warning_and_leaves_no_partial_entry(host):
    code = """
        def full(_):
            raise OSError(errno.ENOSPC, "No space left on device")
        os.fsync = full
        report([obtain(64), obtain(128), obtain(64)])
    """
    report = host.run(code)
    assert (report["compiled"], report["warnings"]) == (2, 1)
    assert host.kernel_files() == []


def test_files_follow_the_umask(host):
    host.run("os.umask(0o002); report(obtain())")
    assert {path.stat().st_mode & 0o777 for path in host.cache.rglob("*")} == {0o664, 0o775}


def test_another_user_with_nothing_writable(host):
    host.cli("bundle create --config warmup.toml -o kernels.zip")
    (writable := host.folder / "writable").mkdir()
    writable.chmod(0o777)
    subprocess.run(["chmod", "-R", "a-w", host.cache], check=True)
    stranger = {"HOME": host.cache if os.getuid() else None, "TINY_JOURNAL": os.devnull}

    def run(code, needs="os", **variables):
        return host.run(f"    import {needs}{AS_STRANGER}    {code.strip()}", **stranger, **variables)

    for place in ({}, {"JITATTN_CACHE_DIR": None, "JITATTN_PREBUILT": "kernels.zip"}):
        report = run(WATCHED_HIT, **place)
        assert (report["result"], report["cache"]) == ([], 1)
    for cache in (host.cache, None):
        report = run("report(obtain(64))", "filelock", JITATTN_CACHE_DIR=cache)
        assert (report["compiled"], report["warnings"]) == (1, 1)
        assert "Set JITATTN_CACHE_DIR" in report["err"]
    report = run("report([obtain(), obtain(64)])", "filelock", JITATTN_CACHE_DIR=writable, JITATTN_PREBUILT=host.cache)
    assert (report["cache"], report["compiled"], report["warnings"]) == (1, 1, 0)
    assert len(list(writable.glob("kernels/*/*/*"))) == 1


@pytest.mark.parametrize("path", ["absent.zip", "warmup.toml", "."])
def test_a_prebuilt_place_that_cannot_be_read_is_an_error(host, path):
    assert "JITATTN_PREBUILT" in host.failure(JITATTN_PREBUILT=path)
