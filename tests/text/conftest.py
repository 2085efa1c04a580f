from tests.api.conftest import zoo  # noqa: F401
