from tests.store.conftest import host, hub

__all__ = ["host", "hub"]
