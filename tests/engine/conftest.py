import threading
from types import SimpleNamespace

import pytest


@pytest.fixture
def shards_in_threads(monkeypatch):
    """The same code over the same gloo, without the seconds that a new process takes to start."""
    threads = []

    def start(function, *arguments):
        threads.append(threading.Thread(target=function, args=arguments, daemon=True))
        threads[-1].start()
        return SimpleNamespace(wait=threads[-1].join)

    monkeypatch.setattr("loramux.engine.local.child", SimpleNamespace(start=start))
    yield
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()
