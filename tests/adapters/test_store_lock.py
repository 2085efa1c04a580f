"""One server to a store."""

import errno
import fcntl
import subprocess
import sys
import threading

import pytest

from loramux.adapters.store import lock as store_lock
from loramux.adapters.store.lock import lock_store
from loramux.errors import SettingsError

HOLD = """
import sys
from loramux.adapters.store.lock import lock_store

with lock_store(sys.argv[1]):
    print("held", flush=True)
    input()
"""


@pytest.fixture
def holder(tmp_path):
    command = [sys.executable, "-c", HOLD, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"held\n"
        yield process
        process.kill()


def test_a_second_server_is_told_who_has_the_store(holder, tmp_path, monkeypatch):
    monkeypatch.setattr(store_lock, "PATIENCE_S", 0)
    with pytest.raises(SettingsError, match=f"process {holder.pid} on"), lock_store(str(tmp_path)):
        pass


def test_a_replacement_waits_for_its_predecessor_to_be_killed(holder, tmp_path, monkeypatch):
    monkeypatch.setattr(store_lock, "PATIENCE_S", 120)
    killed = threading.Event()
    threading.Timer(0.3, lambda: (killed.set(), holder.kill())).start()
    with lock_store(str(tmp_path)):
        assert killed.is_set()


def test_a_file_system_without_locks_gets_a_warning(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with lock_store(str(tmp_path)):
        assert "keep other servers off it" in caplog.text and "No locks" in caplog.text
