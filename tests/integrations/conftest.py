import contextlib

import pytest
import torch

import jitattn
from jitattn.core import log


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def falls_back(caplog, monkeypatch):
    """Expects a warning with this reason or, given None, that kernels serve every layer."""

    @contextlib.contextmanager
    def expect(reason):
        monkeypatch.setattr(log, "_said", set())
        before = jitattn.stats()["fallbacks"]
        yield
        assert (jitattn.stats()["fallbacks"] > before) == bool(reason), caplog.text
        assert (reason or "") in caplog.text

    return expect
