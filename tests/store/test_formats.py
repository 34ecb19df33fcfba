"""Files of each format as release 0.1 wrote them. They are never regenerated: later releases must open them."""

import hashlib
import json
from pathlib import Path

import pytest

from jitattn.aot import build_list, locking
from jitattn.aot.layer import Entry, Layer
from jitattn.store import hub, kernel_file, lockfile
from jitattn.store.bundle import Bundle
from jitattn.store.cache import Cache

FIXTURES = Path(__file__).with_name("formats")
ENTRY = Entry(Layer(32, 8, 128, 128), ("sm_90a",), "bfloat16", "bfloat16", (1, 16))


def pins():
    return list(lockfile.read(FIXTURES / "1.lock").pins.values())


def test_lockfile():
    lock = lockfile.read(FIXTURES / "1.lock")
    assert (lock.jitattn, lock.hub[:12], len(lock.pins)) == ("0.1.0", "org/kernels@", 4)
    assert locking.entries_of(lock) == [ENTRY]


def test_warm_up_file():
    assert build_list.read([str(FIXTURES / "1.warmup.toml")], {}) == [ENTRY]


def test_warm_up_file_with_hooks():
    """A kernel's name holds its graph's digest, so lockfiles rest on that too."""
    entries = build_list.read([str(FIXTURES / "1.hooks.toml")], {"arch": "sm_90a"})
    assert [str(entry.layer) for entry in entries] == [
        "4/4 heads of 64, causal, no softmax, block_mask shared, hooks 2306e16f2e2d",
        "4/4 heads of 64, not causal, rope, custom_mask",
    ]
    assert {each.name for each in build_list.recipes(entries)} >= {
        "prefill-bf16-d64-g1-causal-hooks2306e16f2e2d-nosoftmax-blocks",
        "triton-prefill-bf16-d64-hooksfbd595926df8-rope",
    }


def test_a_recording_of_every_other_key():
    entries = build_list.read([str(FIXTURES / "1.recording.toml")], {"arch": "sm_90a"})
    assert [entry.layer for entry in entries] == [
        Layer(4, 4, 64, 64, window=(7, 0), chunk=32, softcap=30.0, sinks=True, alibi=True),
        Layer(4, 1, 576, 512, causal=False, qv=True),
    ]


def test_kernel_file():
    pin = pins()[0]
    built = kernel_file.unpack((FIXTURES / "1.kernel").read_bytes(), pin.key, pin.sha256).artifact
    assert (built.name, built.compiler, built.cuda_major, built.threads) == (
        "tiny-d128-causal",
        "nvrtc 13.0.88",
        13,
        32,
    )
    assert built.binary.startswith(b"\x7fELF")


def test_bundle():
    assert [kernel.sha256 for kernel in Bundle(FIXTURES / "1.zip")] == [pin.sha256 for pin in pins()]


def test_hub_index():
    index = hub.parse_index((FIXTURES / "1.index.json").read_bytes())
    assert index == {pin.key: [hub.Offer(pin.sha256, "nvrtc 13.0.88", 13)] for pin in pins()}


@pytest.mark.parametrize("kernels", [None, [], {"k": [{"sha256": "../x", "compiler": "", "cuda_major": 13}]}])
def test_a_malformed_index(kernels):
    with pytest.raises(ValueError, match=r"index\.json is malformed"):
        hub.parse_index(json.dumps({"format": 1, "kernels": kernels}).encode())


def test_files_are_written_back_with_the_same_bytes():
    assert lockfile.read(FIXTURES / "1.lock").text() == (FIXTURES / "1.lock").read_text()
    assert hub._index_bytes(hub.parse_index(data := (FIXTURES / "1.index.json").read_bytes())) == data


def stored(folder, data):
    path = folder / kernel_file.path_of(pins()[0].key, hashlib.sha256(data).hexdigest())
    path.parent.mkdir(parents=True)
    path.write_bytes(data)
    return path


def test_a_later_releases_kernel_is_left_alone(host, caplog):
    path = stored(host.cache, b"jitattn kernel 2\nanything")
    assert list(Cache(host.cache).builds(pins()[0].key)) == []
    assert not caplog.records
    assert "later release" in host.cli("cache verify").out
    host.cli("cache prune")
    assert path.exists()


def test_a_later_release_may_add_fields(tmp_path):
    first, header, binary = (FIXTURES / "1.kernel").read_bytes().split(b"\n", 2)
    header = json.loads(header) | {"novel": 1}
    header["recipe"]["novel"] = header["recipe"]["parameters"][0]["novel"] = 1
    stored(tmp_path, b"\n".join([first, json.dumps(header).encode(), binary]))
    assert [kernel.artifact.binary for kernel in Cache(tmp_path)] == [binary]


@pytest.mark.parametrize("header", [b"{", b"[]", b"{}", b'{"recipe": 3}', pytest.param(b"[" * 100_000, id="deep")])
def test_a_malformed_header_under_a_right_checksum_is_damage(header):
    data = b"jitattn kernel 1\n" + header + b"\n"
    with pytest.raises(kernel_file.DamagedError, match="header"):
        kernel_file.unpack(data, "0" * 64, hashlib.sha256(data).hexdigest())
