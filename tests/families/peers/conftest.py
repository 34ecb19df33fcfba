from tests.store.conftest import hub  # noqa: F401
