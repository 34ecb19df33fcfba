"""A file that the user names is replaced only by another of its kind."""

import io
import zipfile

import pytest

from jitattn.core.errors import InputError
from jitattn.store import bundle, files, lockfile
from tests.store.test_formats import FIXTURES

LOCK, BUNDLE = (FIXTURES / "1.lock").read_bytes(), (FIXTURES / "1.zip").read_bytes()
KINDS = {"lockfile": lockfile.is_lockfile, "bundle": bundle.is_bundle}


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, "{}")
    return buffer.getvalue()


# Each file, and the kinds that may replace it.
FILES = {
    "empty": (b"", {"lockfile", "bundle"}),
    "jitattn.lock": (LOCK, {"lockfile"}),
    "no-comment.lock": (LOCK.partition(b"\n")[2].decode().encode("utf-16"), {"lockfile"}),
    "merged.lock": (LOCK.replace(b"[[kernel]]", b"<<<<<<< ours"), {"lockfile"}),
    "kernels.zip": (BUNDLE, {"bundle"}),
    "cut.zip": (BUNDLE[:500], {"bundle"}),
    "other.zip": (zipped("bundle.json"), set()),
    "large.json": (b'{"a": "' + b"x" * 5 * 2**20 + b'"}', set()),
    "typo.toml": (b"heads == 3", set()),
    "dependencies.toml": (b'jitattn = "0.1"', set()),
    "list.json": (b"[1]", set()),
    "notes.md": (b"Our lockfile:\n" + LOCK, set()),
    "weights.bin": (bytes(range(256)), set()),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", FILES)
def test_only_a_file_of_the_same_kind_may_be_replaced(tmp_path, name, kind):
    data, replacers = FILES[name]
    (path := tmp_path / name).write_bytes(data)
    try:
        files.check_output(path, kind, KINDS[kind])
        complaint = ""
    except InputError as error:
        complaint = str(error)
    assert (f"is not a {kind}, and would be lost" in complaint) == (kind not in replacers)
