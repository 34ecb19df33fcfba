import pytest

from jitattn.dispatch import lookup


@pytest.fixture
def preloading(monkeypatch):
    """Given a backend's module, collects what it preloads, and afterwards holds every call that was made to that."""
    preloaded, called, prepare = set(), set(), lookup.prepare

    def recording(description, *rest):
        called.add(description.problem.variant)
        return prepare(description, *rest)

    def watch(module):
        def preload(entries, device):
            preloaded.update(variant for entry in entries for variant in entry.variants())

        monkeypatch.setattr(module, "preload", preload)

    monkeypatch.setattr(lookup, "prepare", recording)
    yield watch
    assert called
    assert called <= preloaded
