import random
import tracemalloc
import zipfile

import pytest

from jitattn.core.errors import InputError
from jitattn.store.bundle import Bundle
from tests.store.test_cache import WATCHED_HIT
from tests.store.test_formats import FIXTURES


def rezipped(path, change):
    with zipfile.ZipFile(FIXTURES / "1.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members, max(members))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def test_equal_inputs_give_equal_bytes_with_the_real_compiler(host):
    host.variables["TINY_COMPILER"] = "real"
    host.cli("bundle create --config warmup.toml --arch sm_90a,sm_80 --page-size 0 -o a.zip")
    host.cli("lock --config warmup.toml --arch sm_80,sm_90a --page-size 0", JITATTN_CACHE_DIR="other", TZ="Asia/Tokyo")
    host.cli("bundle create --lockfile jitattn.lock -o b.zip", JITATTN_CACHE_DIR="third", PYTHONHASHSEED=5)
    assert (host.folder / "a.zip").read_bytes() == (host.folder / "b.zip").read_bytes()
    lines = host.cli("bundle verify a.zip").out.splitlines()
    assert [line.partition(":")[0] for line in lines[1:]] == ["sm_80", "sm_90a"]
    assert "needs driver 5" in lines[1]


@pytest.mark.parametrize("use", ["installed", "in place", "unzipped"])
def test_a_bundle_needs_no_compiler(host, use):
    host.cli("bundle create --config warmup.toml -o kernels.zip", JITATTN_CACHE_DIR="builder")
    host.variables["TINY_COMPILER"] = "none"
    if use == "installed":
        host.cli("bundle install kernels.zip")
    else:
        with zipfile.ZipFile(host.folder / "kernels.zip") as archive:
            archive.extractall(host.folder / "unzipped")
        host.variables["JITATTN_PREBUILT"] = "kernels.zip" if use == "in place" else "unzipped"
    report = host.run(WATCHED_HIT)
    assert (report["result"], report["cache"]) == ([], 1)
    assert host.cache.exists() == (use == "installed")
    message = host.failure("obtain(64)")
    assert "tiny-d64-causal" in message
    assert "jitattn warmup" in message


def test_a_lockfile_warms_up_from_a_bundle_with_no_writable_disk(host):
    host.cli("lock --config warmup.toml")
    host.cli("bundle create --lockfile jitattn.lock -o kernels.zip")
    closed = {"JITATTN_CACHE_DIR": "warmup.toml/x", "JITATTN_COMPILE": "forbid", "JITATTN_PREBUILT": "kernels.zip"}
    done = host.run("report(len(jitattn.warmup(lockfile='jitattn.lock')['kernels']))", **closed)
    assert (done["result"], done["cache"], done["warnings"]) == (4, 4, 1)


def test_a_bundle_of_another_release_says_so(host):
    host.cli("bundle create --config warmup.toml -o kernels.zip", JITATTN_CACHE_DIR="builder")
    host.variables |= {"TINY_RELEASE": 2, "JITATTN_PREBUILT": "kernels.zip"}
    assert "lacks kernels that this release needs" in host.cli("bundle verify kernels.zip").err
    assert "RELEASE (1, not 2)" in host.failure(JITATTN_COMPILE="forbid")


FAULTS = {
    "checksum": lambda members, last: members.update({last: members[last][:-1]}),
    "lacks": lambda members, last: members.pop(last),
    "leaves its folder": lambda members, last: members.update({"kernels/../../escaped": b""}),
    "limit of 16 MiB": lambda members, last: members.update({last: bytes(17 * 2**20)}),
    "does not list": lambda members, last: members.update({"setup.py": b""}),
    "Upgrade jitattn": lambda members, last: members.update({"bundle.json": b'{"format": 2}'}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_bundle_is_refused_whole(host, fault):
    rezipped(host.folder / "bad.zip", FAULTS[fault])
    assert fault in host.cli("bundle install bad.zip", 2).err
    assert sorted(path.name for path in host.folder.iterdir()) == ["bad.zip", "warmup.toml"]


@pytest.mark.parametrize(("count", "complaint"), [(1, "does not list"), (4, "50 MiB for a file of its size")])
def test_a_bomb_is_refused_before_it_is_inflated(tmp_path, count, complaint):
    path = rezipped(tmp_path / "b.zip", lambda members, _: members.update(dict.fromkeys("abcd"[:count], bytes(2**24))))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=complaint):
            Bundle(path)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_any_flipped_bit_or_cut_is_refused_or_harmless(tmp_path):
    data, sound = (FIXTURES / "1.zip").read_bytes(), list(Bundle(FIXTURES / "1.zip"))
    chance, path, refused = random.Random(0), tmp_path / "bad.zip", 0
    for position in [*range(len(data) - 1300, len(data)), *chance.sample(range(len(data)), 200)]:
        flipped = data[:position] + bytes([data[position] ^ 1 << chance.randrange(8)]) + data[position + 1 :]
        path.write_bytes(flipped if position % 10 else data[:position])
        try:
            assert list(Bundle(path)) == sound
        except InputError:
            refused += 1
    assert refused > 500
