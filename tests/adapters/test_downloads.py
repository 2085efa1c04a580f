"""The shards of one machine download a stored adapter once between them."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

from loramux.adapters import downloads
from loramux.adapters.sources.folder import FolderSource
from loramux.adapters.storage import S3Storage
from tests.adapters.test_damage import pack
from tests.api.server import wait_for
from tests.zoo import cached_zoo
from tests.zoo.edits import CONFIG, WEIGHTS


def test_readers_at_once_and_a_late_one_share_a_download(open_store, bucket, tmp_path, monkeypatch):
    """The readers share nothing in memory, so threads stand for processes."""
    store, folder = open_store(f"{bucket}/state"), cached_zoo()["rank_3"].adapter
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # only now: the zoo is kept there too
    location = store.ref(store.put(FolderSource(folder)).version).location
    streamed, stream = [], S3Storage.stream
    monkeypatch.setattr(
        S3Storage, "stream", lambda *given: streamed.append(given) or stream(*given)
    )
    with ThreadPoolExecutor(4) as threads:
        packs = {*threads.map(pack, [location] * 4), pack(location)}
    assert packs == {pack(str(folder))}
    assert sorted(path.rpartition("/")[2] for _, path in streamed) == [CONFIG, WEIGHTS]

    monkeypatch.setattr(downloads, "LINGER_S", 0)
    pack(location)
    wait_for(lambda: not [*tmp_path.glob("loramux-*/*")], 30)
