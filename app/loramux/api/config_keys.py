"""The keys that the settings give, which follow each `keys_file` as it changes."""

import hashlib
import logging
from pathlib import Path

from loramux.api.key_lists import read_keys
from loramux.config import Settings
from loramux.errors import SettingsError

_Stamp = tuple[int, ...]

_log = logging.getLogger(__name__)


def digest_key(key: str) -> str:
    return hashlib.sha256(key.strip().encode()).hexdigest()


class ConfigKeys:
    """Holds digests only, so no key can reach a log or a traceback from here."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._files = {n: each.keys_file for n, each in settings.tenants.items() if each.keys_file}
        self._read_as = {name: _stamp(path) for name, path in self._files.items()}
        self._seen_as = self._read_as
        self._refused: dict[str, str] = {}
        self.tenants: dict[str, str] = {}
        """By digest."""
        for name in settings.tenants:
            if not (digests := self._read(name)):
                raise SettingsError(f"The tenant {name!r} has no key", "tenants")
            self.tenants |= dict.fromkeys(digests, name)

    def reread_changed(self) -> None:
        """Call this regularly. A file is read once two calls find it the same: a save is over.

        An empty file withdraws its keys. One that is missing or malformed changes nothing.
        """
        before, self._seen_as = self._seen_as, {n: _stamp(path) for n, path in self._files.items()}
        for name, stamp in self._seen_as.items():
            if stamp == self._read_as[name] or stamp != before[name]:
                continue
            try:
                digests = self._read(name)
            except SettingsError as error:  # tried again: the key may be leaving another's file
                if self._refused.get(name) != error.message:
                    _log.error("%s. Its earlier keys stay in force.", error.message)
                self._refused[name] = error.message
                continue
            others = {digest: each for digest, each in self.tenants.items() if each != name}
            self.tenants = others | dict.fromkeys(digests, name)
            self._read_as = self._read_as | {name: stamp}
            self._refused.pop(name, None)

    def _read(self, name: str) -> list[str]:
        digests = [digest_key(key) for key in read_keys(name, self._settings.tenants[name])]
        for digest in digests:
            if (other := self.tenants.get(digest, name)) != name:
                raise SettingsError(f"The tenants {other!r} and {name!r} share a key", "tenants")
        return digests


def _stamp(path: Path) -> _Stamp:
    """It follows links, through which Kubernetes swaps a mounted secret."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
