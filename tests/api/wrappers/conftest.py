import pytest

from tests.api.wrappers.batches import LONG, SHORT
from tests.support.backends import INTERPRETER, TORCH


@pytest.fixture
def lengths(backend):
    """Several tiles on a GPU, and few enough for the interpreter elsewhere."""
    return SHORT if backend in (TORCH, INTERPRETER) else LONG
