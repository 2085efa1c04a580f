from tests.api.conftest import (  # noqa: F401
    pytest_itemcollected,
    scripted,
    server,
    shared_server,
    zoo,
)
