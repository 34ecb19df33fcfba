import hashlib
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from tests.store.host import ROOT, finish

LLAMA = ROOT / "tests/aot/configs/llama-3.1-8b.json"
WARMUP = "warmup --config warmup.toml"


def test_warmup_reports_each_kernel(host):
    dry = host.json(f"{WARMUP} --dry-run")
    assert not host.cache.exists()
    assert [set(kernel) for kernel in dry["kernels"]] == [{"name", "key", "arch", "backend"}] * 4
    for source in ("compiled", "cache"):
        report = host.json(WARMUP)
        assert report["layers"] == dry["layers"]
        for listed, kernel in zip(dry["kernels"], report["kernels"], strict=True):
            checksum = hashlib.sha256(Path(kernel["path"]).read_bytes()).hexdigest()
            assert kernel.items() >= (listed | {"source": source, "sha256": checksum}).items()
            assert kernel["seconds"] >= 0


def test_progress_is_lines_in_a_log_and_a_bar_on_a_terminal(host):
    assert "[4/4]" in host.cli(WARMUP).err
    screen, terminal = pty.openpty()
    environment = {name: str(value) for name, value in host.variables.items()} | {"TERM": "xterm"}
    command = [sys.executable, "-m", "jitattn", *WARMUP.split()]
    subprocess.run(command, cwd=host.folder, env=environment, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    assert b"4/4" in os.read(screen, 2**16)
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize("arguments", ["--help", f"warmup --config {LLAMA} --arch 9.0 --dry-run"])
def test_common_commands_import_nothing_heavy(real_host, arguments):
    imported = real_host.cli(arguments, PYTHONPROFILEIMPORTTIME=1).err
    modules = {line.rpartition("| ")[2].strip() for line in imported.splitlines()}
    assert "typer" in modules
    assert not modules & {"torch", "triton", "transformers", "huggingface_hub", "rich", "filelock"}


@pytest.mark.parametrize(
    ("arguments", "variables", "status", "complaint"),
    [
        ("warmup", {}, 2, "--config or --lockfile"),
        ("warmup --config absent.toml", {}, 2, "absent.toml cannot be read"),
        ("warmup --lockfile warmup.toml", {}, 2, "not a lockfile"),
        ("warmup --lockfile x --tp 2", {}, 2, "--tp goes with --config"),
        (f"{WARMUP} --arch sm_91", {}, 2, "GPU architecture"),
        (f"{WARMUP} --jobs 0", {}, 2, "--jobs"),
        (WARMUP, {"JITATTN_COMPILE": "never"}, 2, "allow, warn, forbid"),
        (WARMUP, {"JITATTN_COMPILE": "forbid"}, 1, "JITATTN_COMPILE is forbid"),
        (WARMUP, {"JITATTN_CACHE_DIR": "warmup.toml/x"}, 1, "Set JITATTN_CACHE_DIR"),
        (WARMUP, {"JITATTN_CACHE_MAX_SIZE": "15KB"}, 1, "Raise JITATTN_CACHE_MAX_SIZE"),
        ("lock", {}, 2, "one of --config"),
        ("lock --config warmup.toml -o warmup.toml", {}, 2, "would be lost"),
        (f"bundle create --config {LLAMA} --arch 9.0 -o warmup.toml", {}, 2, "would be lost"),
        ("bench --config warmup.toml --cpu --chart logo.svg", {}, 2, "would be lost"),
        ("lock --config warmup.toml -o -", {}, 2, "must be a file"),
        ("bundle create --config warmup.toml -o absent/b.zip", {}, 2, "folder that exists"),
        ("bundle verify warmup.toml", {}, 2, "not a sound bundle"),
        ("hub push kernels --lockfile x", {}, 2, "owner/repo"),
        ("cache prune --max-size big", {}, 2, "must be a size"),
        ("cache verify", {"JITATTN_CACHE_DIR": "warmup.toml"}, 1, "kernels: Not a directory."),
        ("show absent", {}, 1, "cache list"),
    ],
)
@pytest.mark.sampled(every=2)
def test_a_mistake_gets_a_message_and_a_status(host, arguments, variables, status, complaint):
    (host.folder / "logo.svg").write_text("<svg/>")
    done = host.cli(arguments, status, **variables)
    assert complaint in done.err
    assert done.out == ""


def test_care_of_the_cache_touches_only_what_jitattn_wrote(host):
    host.cli(WARMUP)
    assert host.cli("cache dir").out == f"{host.cache}\n"
    damaged, sound, *_ = host.kernel_files()
    damaged.write_bytes(b"")
    (host.cache / "logs").mkdir()
    (outside := host.folder / "outside" / ("f" * 64)).mkdir(parents=True)
    next(path for shard in range(256) if not (path := host.cache / f"kernels/{shard:02x}").exists()).symlink_to(
        outside.parent
    )
    others = [
        host.cache / "notes.txt",
        host.cache / "logs/mine.log",
        sound.with_name("mine.kernel"),
        outside / sound.name,
    ]
    abandoned, in_progress = (sound.with_name(f".jitattn-{digit * 16}.tmp") for digit in "01")
    for path in (*others, abandoned, in_progress):
        path.touch()
    os.utime(abandoned, (0, 0))

    assert str(damaged) in host.cli("cache verify", 1).out
    assert "Removed 2 files" in host.cli("cache prune").out
    assert "3 kernels, 3" in host.cli("cache list").out
    assert "Removed 3 files" in host.cli("cache clear").out
    assert all(path.exists() for path in (*others, in_progress))
    assert len(list(host.cache.glob("locks/*.lock"))) == 4


def test_show(host):
    key = host.json(f"{WARMUP} --arch sm_80,sm_90a --page-size 0", TINY_COMPILER="real")["kernels"][0]["key"]
    facts = {line[:13].strip(): line[13:] for line in host.cli(f"show {key[:10]}").out.splitlines()}
    assert (facts["name"], facts["arch"], facts["threads"]) == ("tiny-d128-causal", "sm_80", "32")
    assert 0 < int(facts["registers"]) < 32
    assert "several builds" in host.cli("show tiny-d128-causal", 2).err
    assert "*out = 128 + 1" in host.cli("show tiny-d128-causal --arch H100 --source").out
    assert "EXIT" in host.cli(f"show {key} --sass").out


@pytest.mark.parametrize("change", ["template='gone.cu.jinja'", "constants=()"])
def test_show_says_that_another_release_has_the_source(host, change):
    host.run(f"""
        import dataclasses
        from jitattn.store import files, kernel_file
        built = compiler.compile_rendered(compiler.render(recipe())).artifact
        old = kernel_file.pack(dataclasses.replace(recipe(), {change}), built)
        files.publish(Path("cache", kernel_file.path_of(built.key, old.sha256)), old.data)
        report()
    """)
    assert "built by another release" in host.cli("show tiny-d128-causal --source", 1).err


def verdicts(done):
    return {line[5:15].strip(): line[:5].strip() for line in done.out.splitlines()}


def test_doctor_on_a_sound_host(real_host):
    found = verdicts(real_host.cli("doctor", JITATTN_CACHEDIR="misspelt"))
    assert (found["call"], found["tma"], found["nvrtc"], found["settings"]) == ("ok", "ok", "ok", "note")


def test_doctor_reports_every_fault(host, hub):
    host.cli("lock --config warmup.toml")
    faults = {"JITATTN_LOCKFILE": "jitattn.lock", "TINY_RELEASE": 2, "JITATTN_HUB": "org/absent"}
    done = finish(host.command("doctor", JITATTN_CACHE_DIR="warmup.toml/x", CUDA_VISIBLE_DEVICES="", **faults), 1)
    assert {name for name, verdict in verdicts(done).items() if verdict == "FAIL"} == {
        "cache",
        "lockfile",
        "hub",
        "call",
    }
    assert all(remedy in done.out for remedy in ("JITATTN_CACHE_DIR to", "lock --update", "JITATTN_HUB=off"))
