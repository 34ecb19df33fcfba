import pytest

from jitattn.api import dispatch


@pytest.fixture
def preloading(monkeypatch):
    """Given a backend's module, collects what it preloads, and afterwards holds every call that was made to that."""
    preloaded, called, make_plan = set(), set(), dispatch.make_plan

    def recording(description, *rest):
        called.add(description.problem.variant)
        return make_plan(description, *rest)

    def watch(module):
        def preload(entries, device):
            preloaded.update(variant for entry in entries for variant in entry.variants())

        monkeypatch.setattr(module, "preload", preload)

    monkeypatch.setattr(dispatch, "make_plan", recording)
    yield watch
    assert called
    assert called <= preloaded
