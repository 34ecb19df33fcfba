"""FlashAttention-3 from the hub: the real `kernels` client, and a repository of plain torch on loopback."""

import json
import os
from pathlib import Path

import pytest

from jitattn.families.peers.flash_builds import REPOSITORY
from tests.store.host import ROOT

PLAIN_FLASH = Path(__file__).with_name("plain_flash.py").read_text()

# `served_by` makes a checked call, and gives the label of the build that ran it.
PRELUDE = """
import pytest
from jitattn.families.peers import flash_builds
from tests.families.peers import stand_ins
from tests.support.case import PAGED, Case
from tests.support.check import check

stand_ins.pretend_hopper(pytest.MonkeyPatch())

def served_by(**settings):
    jitattn.configure(backend="flash_attn", **settings)
    check(Case(**PAGED, poison=300.0), "cpu")
    return flash_builds.find().module.LABEL
"""


def build(label):
    return f"{PLAIN_FLASH}\nLABEL = {label!r}\n"


def publish(hub, label, source=None):
    files = {}
    for backend in ("cpu", "cuda"):
        metadata = {"id": f"_flash_{label}", "name": "sgl-flash-attn3", "version": 1, "license": "MIT"}
        metadata |= {"python-depends": [], "backend": {"type": backend}}
        files[f"build/torch-{backend}/metadata.json"] = json.dumps(metadata).encode()
        files[f"build/torch-{backend}/__init__.py"] = (source or build(label)).encode()
    return hub.commit(REPOSITORY, files)


def lock(folder, entries):
    folder.mkdir(exist_ok=True)
    (folder / "kernels.lock").write_text(json.dumps(entries))


def new_form(commit, repository=REPOSITORY):
    return [{"dependency": {"repo-id": repository, "version": 1}, "lock": {"commit": commit}}]


@pytest.fixture
def run(host, hub):
    """On a host with a build installed, and a hub whose v1 is neither its oldest commit nor its newest."""
    pytest.importorskip("kernels")
    (host.folder / "sgl_kernel").mkdir()
    (host.folder / "sgl_kernel/__init__.py").touch()
    (host.folder / "sgl_kernel/flash_attn.py").write_text(build("installed"))
    host.variables["PYTHONPATH"] += f"{os.pathsep}{ROOT}"
    hub.oldest = publish(hub, "oldest")
    hub.branches[REPOSITORY, "v1"] = publish(hub, "v1")
    publish(hub, "main")
    return lambda code, **variables: host.run(PRELUDE + code, **variables)


def test_the_build_is_the_locked_one_or_else_v1(run, host, hub):
    lock(host.folder / "new", new_form(hub.oldest))
    lock(host.folder / "old", [{"repo_id": REPOSITORY, "sha": hub.oldest, "variants": {}}])
    done = run("report([served_by(), served_by(cache_dir='new'), served_by(cache_dir='old')])")
    assert (done["result"], done["warnings"]) == (["v1", "oldest", "oldest"], 0), done["err"]

    hub.requests.clear()
    done = run("report([served_by(cache_dir='new'), served_by(hub='off'), served_by(cache_dir=None)])")
    assert (done["result"], done["warnings"], hub.requests) == (["oldest", "oldest", "installed"], 0, [])


@pytest.mark.exhaustive
def test_a_lock_that_fails_warns_and_never_takes_another_commit(run, host, hub):
    lock(host.folder / "other", new_form(hub.oldest, "kernels-community/relu"))
    lock(host.folder / "broken", new_form(publish(hub, "broken", "raise OSError('undefined symbol')")))
    lock(host.folder / "damaged", [])
    (host.folder / "damaged/kernels.lock").write_text("[{")
    done = run("report([served_by(cache_dir=folder) for folder in ('other', 'broken', 'damaged')])")
    assert (done["result"], done["warnings"]) == (["installed"] * 3, 3)
    for cause in ("Using sgl_kernel.flash_attn", "does not lock it", "undefined symbol", "damaged/kernels.lock"):
        assert cause in done["err"]


@pytest.mark.parametrize("fault", ["silent", "stopped"])
@pytest.mark.exhaustive
def test_a_hub_that_fails_costs_one_warning(fault, run, hub):
    if fault == "stopped":
        hub.stop()
    hub.fault = fault
    done = run("flash_builds.PATIENCE_SECONDS = 1\nreport([served_by(), served_by()])")
    assert (done["result"], done["warnings"]) == (["installed"] * 2, 1)
    assert fault == "stopped" or "did not answer in 1 s" in done["err"]
