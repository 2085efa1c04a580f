"""The audit log: a line for each change to a name, a tenant or a key, with who made it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from loramux.actor import Actor
from loramux.adapters.storage import Storage
from loramux.adapters.store.line_log import LineLog, format_time
from loramux.errors import LoramuxError


class AuditLog:
    """For the one thread that makes changes."""

    def __init__(self, storage: Storage) -> None:
        self._lines = LineLog(storage, "audit")

    @contextmanager
    def recording(self, by: Actor | None, action: str, **details: object) -> Iterator[None]:
        """Make a change in the block. `by` is None when the server follows a folder or a setting.

        The line is written first, so that no kill leaves a change without one. If it cannot be,
        the change is still tried: a full disk must not stop the removal that would free it.
        """
        author = {"by": by and by.tenant, "key_id": by and by.key_id}
        line = {"time": format_time(time.time()), **author, "action": action, **details}
        self._lines.add(line)
        self.flush()
        try:
            yield
        except LoramuxError as error:
            self._lines.add(line | {"failed": error.message})
            raise
        finally:
            self.flush()

    def flush(self) -> None:
        """Try again with the lines that could not be written."""
        self._lines.flush()
