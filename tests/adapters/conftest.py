import os
import shutil
import uuid

import pytest

from loramux.adapters.store.store import AdapterStore
from tests.adapters.reference import open_base
from tests.zoo import cached_zoo


@pytest.fixture
def copy_of(tmp_path):
    """Copy one of the zoo's adapters, apply some edits to the copy, and return its folder."""

    def copy(name, *edits, to=None):
        folder = shutil.copytree(cached_zoo()[name].adapter, to or tmp_path / uuid.uuid4().hex)
        for edit in edits:
            edit(folder)
        return folder

    return copy


@pytest.fixture
def open_store(tmp_path):
    def open_it(root=tmp_path / "state", base="llama"):
        return AdapterStore(str(root), open_base(cached_zoo().base(base)), model=f"zoo/{base}")

    return open_it


@pytest.fixture(scope="session")
def s3_endpoint():
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def s3(s3_endpoint, monkeypatch):
    """A client of an S3 server on loopback, which is the only one that loramux can then reach."""
    import s3fs

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    return s3fs.S3FileSystem(use_listings_cache=False)


@pytest.fixture
def bucket(s3):
    url = f"s3://{uuid.uuid4().hex}"
    s3.mkdir(url)
    return url


@pytest.fixture(params=["folder", "s3"])
def root(request, tmp_path):
    """A place for a store, of each kind."""
    if request.param == "folder":
        return str(tmp_path / "state")
    return request.getfixturevalue("bucket") + "/state"
