import contextlib
import tempfile
from pathlib import Path

import pytest

from tests.store.host import Host
from tests.store.loopback_hub import LoopbackHub


@contextlib.contextmanager
def _host(tiny):
    with tempfile.TemporaryDirectory(prefix="jitattn-host-") as folder:  # pytest's own are closed to other users
        Path(folder).chmod(0o755)
        with contextlib.closing(Host(Path(folder).resolve(), tiny)) as made:
            yield made


@pytest.fixture
def host():
    with _host(tiny=True) as made:
        yield made


@pytest.fixture
def real_host():
    """With the real kernels and compilers."""
    with _host(tiny=False) as made:
        yield made


@pytest.fixture
def hub(host):
    server = LoopbackHub()
    host.variables |= {"HF_ENDPOINT": server.endpoint, "HF_HUB_OFFLINE": None, "HF_HUB_DISABLE_XET": 1}
    yield server
    server.stop()
