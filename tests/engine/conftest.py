import gc
import threading
import traceback
from types import SimpleNamespace

import pytest


class ShardThread(threading.Thread):
    """Stands in for a shard's process. If it fails, its connections close as a process's would."""

    failure = None

    def run(self):
        try:
            super().run()
        except Exception:
            self.failure = traceback.format_exc()  # the exception itself would hold them open
        if self.failure:
            gc.collect()

    def wait(self, timeout=None):
        self.join(timeout)

    def poll(self):
        return None if self.is_alive() else int(bool(self.failure))


@pytest.fixture
def shards_in_threads(monkeypatch):
    """The same code over the same gloo, without the seconds that a new process takes to start."""
    threads = []

    def start(function, *arguments):
        threads.append(ShardThread(target=function, args=arguments, daemon=True))
        threads[-1].start()
        return threads[-1]

    monkeypatch.setattr("loramux.engine.local.child", SimpleNamespace(start=start))
    yield
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()
        assert not thread.failure, thread.failure
