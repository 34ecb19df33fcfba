from tests.store.conftest import host, hub  # noqa: F401
