import pytest

from tests.adapters.conftest import bucket, open_store, s3, s3_endpoint  # noqa: F401
from tests.api.conftest import pytest_itemcollected, zoo  # noqa: F401
from tests.operations.shop import Shop


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def root(request, tmp_path):
    """A place for a store, of each kind."""
    if request.param == "folder":
        return str(tmp_path / "state")
    return request.getfixturevalue("bucket") + "/state"


@pytest.fixture
def open_shop(tmp_path):
    return lambda state_dir=tmp_path / "state", **settings: Shop(state_dir, **settings)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with Shop(tmp_path_factory.mktemp("state"), keep_versions=3) as server:
        yield server
