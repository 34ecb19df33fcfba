import os
from pathlib import Path

import pytest

from jitattn.core import settings, targets


def test_an_argument_beats_the_variable_until_it_is_withdrawn():
    os.environ["JITATTN_COMPILE"] = " Warn "
    settings.configure(compile="forbid")
    settings.configure(log="error")
    assert settings.current().compile == "forbid"
    settings.configure(compile=None)
    assert settings.current().compile == "warn"


@pytest.mark.parametrize("name", ["compile", "backend", "log", "hub", "cache_max_size", "paged_decode"])
def test_a_value_that_is_not_understood_changes_nothing(name):
    before = settings.current()
    with pytest.raises(ValueError, match=f"{name} is 'maybe', but must be"):
        settings.configure(cache_dir="elsewhere", **{name: "maybe"})
    os.environ[f"JITATTN_{name.upper()}"] = "maybe"
    with pytest.raises(ValueError, match=f"JITATTN_{name.upper()} is 'maybe'"):
        settings.configure()
    assert settings.current() == before


def test_an_unknown_setting_lists_the_known():
    with pytest.raises(TypeError, match=r"'cachedir'.*cache_dir"):
        settings.configure(cachedir="x")


def test_sizes_and_lists():
    assert [settings.parse_size(size) for size in ("1GB", "1.5 gib", "200M", 7)] == [10**9, 3 * 2**29, 2 * 10**8, 7]
    settings.configure(prebuilt="/a::/b.zip")
    assert settings.current().prebuilt == (Path("/a"), Path("/b.zip"))


def test_the_gates_switch_is_read_at_every_use():
    chosen = settings.current()
    for word, meaning in {"": "on", "Disabled": "off", "REQUIRED": "required", "1": "on"}.items():
        os.environ["JITATTN_PAGED_DECODE"] = word
        assert chosen.paged_decode == meaning


@pytest.mark.parametrize(
    ("arch", "spellings"),
    [
        ("sm_90a", ["sm_90a", "sm90", "SM_90", 9.0, "9.0a", 90, "h100", "NVIDIA H100 80GB HBM3", "H200"]),
        ("sm_80", ["sm80", "8.0", "A100-SXM4-80GB"]),
        ("sm_100a", ["10.0", "sm_100", "B200"]),
    ],
)
def test_spellings_of_an_architecture(arch, spellings):
    assert {targets.parse_arch(spelling) for spelling in spellings} == {arch}
