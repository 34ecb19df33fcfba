import pytest

from jitattn.aot import build_list, locking
from jitattn.store import lockfile
from tests.store.host import ROOT


@pytest.mark.parametrize("family", ["deepseek", "gemma", "gpt-oss", "llama", "qwen"])
def test_is_current(family):
    """If not, run `python -m tools.refresh_lockfiles`."""
    lock = lockfile.read(ROOT / "lockfiles" / f"{family}.lock")
    assert set(locking.entries_of(lock)) == set(build_list.read([str(ROOT / "lockfiles" / f"{family}.toml")], {}))
    assert len(locking.current_recipes(lock)) == len(lock.pins)
