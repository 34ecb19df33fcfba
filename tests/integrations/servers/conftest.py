import pytest

from jitattn.core.options import Op
from jitattn.dispatch import lookup


@pytest.fixture
def preloading(monkeypatch):
    """Given a backend's module, collects what it preloads, and afterwards holds every call that was made to that."""
    preloaded, called, scattered, projected, prepare = set(), set(), set(), set(), lookup.prepare

    def recording(description, *rest):
        problem = description.problem
        if problem.op in (Op.SCATTER, Op.ROTATE):  # their kernels depend on the dtypes alone
            scattered.add((problem.variant.dtype, problem.variant.kv_dtype))
        elif problem.op is Op.PROJECT:  # its kernels come with any absorbed layer of the dtype
            projected.add(problem.variant.dtype)
        else:
            called.add(problem.variant)
        return prepare(description, *rest)

    def watch(module):
        def preload(entries, device):
            preloaded.update(variant for entry in entries for variant in entry.variants())

        monkeypatch.setattr(module, "preload", preload)

    monkeypatch.setattr(lookup, "prepare", recording)
    yield watch
    assert called
    assert called <= preloaded
    assert scattered <= {(each.dtype, each.kv_dtype) for each in preloaded}
    assert projected <= {each.dtype for each in preloaded if each.qv}
