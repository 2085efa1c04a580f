import threading

import pytest

from loramux.engine.distributed.shard_group import follow
from loramux.engine.local import LocalEngine


@pytest.fixture
def shards_in_threads(monkeypatch):
    """The same code over the same gloo, without the seconds that a new process takes to start."""
    threads = []

    def start(_, arguments):
        threads.append(threading.Thread(target=follow, args=arguments, daemon=True))
        threads[-1].start()

    monkeypatch.setattr(LocalEngine, "_start_follower", start)
    yield
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()
