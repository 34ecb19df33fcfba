import functools
import logging

import pytest
import torch

from jitattn import log, settings
from jitattn.api import describe, selection
from jitattn.backends import cuda, triton
from jitattn.problem import Device


@pytest.fixture
def pretend(monkeypatch):
    """`pretend(arch)` makes CPU tensors count as those of such a GPU. Returns the list of what compiled backends are
    then asked to prepare, as (backend, problem). Their launches do nothing.
    """
    prepared = []

    def prepare(name, problem):
        prepared.append((name, problem))
        return lambda *_: None

    def pretend(arch="sm_90a", kind="cuda"):
        for module in (describe, selection):
            monkeypatch.setattr(module, "device_of", lambda _: Device(kind, 0, arch, 132))
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(cuda, "prepare", functools.partial(prepare, "cuda"))
        monkeypatch.setattr(triton, "prepare", functools.partial(prepare, "triton"))
        monkeypatch.setattr(triton, "prepare_append", functools.partial(prepare, "triton append"))
        settings.configure()
        return prepared

    return pretend


@pytest.fixture
def warnings(monkeypatch, caplog):
    """A function that gives the logger's warnings so far, in a process that had given none."""
    monkeypatch.setattr(log, "_said", set())
    return lambda: [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
