from tests.store.conftest import host, hub, real_host

__all__ = ["host", "hub", "real_host"]
