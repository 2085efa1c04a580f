import pytest

from tests.api.scripted import scripted_server
from tests.api.server import Server
from tests.zoo import cached_zoo


def pytest_itemcollected(item):
    # The official client marks the completions route, which evaluation harnesses still use.
    item.add_marker(pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning"))


@pytest.fixture(scope="session")
def zoo():
    return cached_zoo()


# Not for the whole run: an idle server's polls would take their share of every later test.
@pytest.fixture(scope="module")
def shared_server(zoo, tmp_path_factory):
    """The zoo's Llama, with every adapter of the zoo under `adapter_dirs`."""
    state_dir = tmp_path_factory.mktemp("state")
    with Server(zoo.base("llama"), state_dir, adapter_dirs=[zoo.folder / "adapters"]) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.allow_steps()
    shared_server.wait_until_idle()


@pytest.fixture(scope="module")
def scripted(zoo, tmp_path_factory):
    with scripted_server(zoo, tmp_path_factory.mktemp("scripted")) as server:
        yield server
