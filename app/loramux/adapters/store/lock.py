"""Keeps a second server off a store, where each would miss the other's swaps and removals."""

import fcntl
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path

from loramux.adapters.storage import is_s3
from loramux.errors import SettingsError

PATIENCE_S = 10.0
"""Serve may start a router while the one that it replaces is still being stopped."""

_log = logging.getLogger(__name__)


@contextmanager
def lock_store(root: str) -> Iterator[None]:
    """The system frees the lock if this process dies. S3 has no such lock, and goes without."""
    with ExitStack() as stack:
        if not is_s3(root):
            try:
                _acquire(stack.enter_context(FileIO(Path(root, "lock"), "a+")), root)
            except OSError as error:
                _log.warning("%s cannot be locked, so keep other servers off it: %s", root, error)
        yield


def _acquire(file: FileIO, root: str) -> None:
    deadline_s = time.monotonic() + PATIENCE_S
    while not _try_to_lock(file):
        if time.monotonic() > deadline_s:
            raise SettingsError(
                f"state_dir {root} is in use by another server{_read_holder(file)}. Stop that one, "
                "or give each its own state_dir",
                "state_dir",
            )
        time.sleep(0.1)
    with suppress(OSError):  # a full disk
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())


def _try_to_lock(file: FileIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _read_holder(file: FileIO) -> str:
    with suppress(OSError):  # on SMB, a locked file cannot be read
        if holder := os.pread(file.fileno(), 300, 0).decode(errors="replace"):
            return f" ({holder})"
    return ""
