import types

import pytest

from jitattn.runtime import kernel
from tests.store.conftest import host, hub, real_host

__all__ = ["host", "hub", "real_host"]


@pytest.fixture
def loaded(monkeypatch):
    """The list of the recipes that calls load. Their kernels are never built, and launch nothing."""
    recipes, idle = [], types.SimpleNamespace(pack=lambda *_: b"")
    monkeypatch.setattr(kernel, "load", lambda recipe, _: recipes.append(recipe) or idle)
    return recipes
