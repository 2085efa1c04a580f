"""A log of JSON lines in the store: `logs/<kind>/<day>/<time>-<writer>.jsonl`, with days in UTC.

Each process writes files of its own, since appends from several machines to one file get mixed.
"""

import json
import logging
import secrets
from collections import deque
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

from loramux.adapters.storage import FolderStorage, Storage
from loramux.errors import UnavailableError

MAX_WAITING_LINES = 100_000
"""While the store cannot be written. Past this, the oldest are dropped."""
_MAX_OBJECT_BYTES = 2**18  # S3 cannot append, so the last object is sent anew until it has this

_log = logging.getLogger(__name__)


def format_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


class LineLog:
    """Any thread may `add`, and one at a time may `flush`."""

    def __init__(self, storage: Storage, kind: str) -> None:
        self._storage, self._folder = storage, f"logs/{kind}"
        self._added: deque[Mapping[str, object]] = deque(maxlen=MAX_WAITING_LINES)
        self._unwritten: deque[bytes] = deque(maxlen=MAX_WAITING_LINES)
        self._path = ""
        self._object = b""  # on S3, what `_path` holds
        self._is_failing = False

    def add(self, line: Mapping[str, object]) -> None:
        self._added.append(line)

    def flush(self) -> None:
        """Write all that has been added. What cannot be written waits for the next call."""
        while self._added:
            # In ASCII, so that no text of a user's can end the line or steer a terminal.
            text = json.dumps(self._added.popleft(), separators=(",", ":"))
            self._unwritten.append(f"{text}\n".encode())
        if not self._unwritten:
            return
        try:
            self._append(b"".join(self._unwritten))
        except UnavailableError as error:
            if not self._is_failing:
                _log.warning("The lines for %s wait in memory: %s", self._folder, error)
            self._is_failing = True
        else:
            self._unwritten.clear()
            self._is_failing = False

    def delete_older(self, num_days: int) -> None:
        oldest = f"{datetime.now(UTC) - timedelta(days=num_days):%Y-%m-%d}"
        for day in self._storage.folders(self._folder):
            if day < oldest:
                self._storage.delete(f"{self._folder}/{day}")

    def _append(self, content: bytes) -> None:
        now = datetime.now(UTC)
        folder = f"{self._folder}/{now:%Y-%m-%d}/"
        if not self._path.startswith(folder) or len(self._object) > _MAX_OBJECT_BYTES:
            self._path, self._object = f"{folder}{now:%H%M%S}-{secrets.token_hex(4)}.jsonl", b""
        if isinstance(self._storage, FolderStorage):
            self._storage.append(self._path, content)
        else:
            self._storage.write(self._path, self._object + content)
            self._object += content
