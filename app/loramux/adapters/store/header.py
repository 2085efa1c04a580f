"""store.json, which holds a store's format and its base model.

People may edit it, so it has no checksum. A checksummed copy beside it keeps damage to this one
file from taking every adapter down.
"""

import json
import logging
from contextlib import suppress
from typing import Any

from loramux.adapters.checksums import Record
from loramux.adapters.storage import Storage
from loramux.adapters.store.base_identity import BaseIdentity
from loramux.errors import SettingsError, UnavailableError

FORMAT = 2
"""Every file of format 1 is valid in it. The number keeps out the releases that know only those,
which would delete the versions in a history and ignore the tenants."""

_HEADER, _COPY = "store.json", "store.copy.json"

_log = logging.getLogger(__name__)


class _Header(Record):
    format: int
    base: dict[str, Any]


def claim_store(storage: Storage, ours: BaseIdentity) -> None:
    """Record the base in a new store. Refuse an old one of another base or a later format."""
    place = f"{storage.root}/{_HEADER}"
    content, copy_content = storage.read([_HEADER, _COPY])
    header, copy = _parse(content), _Header.from_bytes(copy_content)
    for each in filter(None, (header, copy)):
        if each.format > FORMAT:
            raise SettingsError(
                f"{place} is of format {each.format}, and this release reads up to format "
                f"{FORMAT}. Upgrade loramux, or choose another state_dir",
                "state_dir",
            )

    if header is None or ours.find_difference(header.base):
        if copy and not ours.find_difference(copy.base):
            _log.warning("%s was damaged or missing, and is restored from %s", place, _COPY)
        elif found := header or copy:
            raise SettingsError(
                f"This state_dir holds adapters for another base: "
                f"{ours.find_difference(found.base)}. Choose another state_dir or, if the same "
                f"weights have only moved, edit {place}",
                "state_dir",
            )
        elif content is not None:
            raise SettingsError(
                f"{place} is damaged, or is not a loramux store's. If the adapters beside it are "
                "for this base, delete it; it is then written again",
                "state_dir",
            )
        header = copy or _Header(format=FORMAT, base=ours.new_record())
        _write(storage, header)
    with suppress(UnavailableError):  # a store on a full disk must still open
        if (base := ours.update(header.base)) != header.base:
            header = _Header(format=header.format, base=base)
            _write(storage, header)
        if copy != header:
            storage.write(_COPY, header.to_bytes())


def upgrade_store(storage: Storage) -> None:
    """For whoever holds the store's lock, so that a refused server changes nothing.

    A kill between the two writes leaves a copy of the older format, which the next start renews.
    """
    header = _parse(storage.read([_HEADER])[0])
    if header and header.format < FORMAT:
        header = _Header(format=FORMAT, base=header.base)
        with suppress(UnavailableError):  # as above
            _write(storage, header)
            storage.write(_COPY, header.to_bytes())


def _write(storage: Storage, header: _Header) -> None:
    storage.write(_HEADER, f"{header.model_dump_json(indent=2)}\n".encode())


def _parse(content: bytes | None) -> _Header | None:
    try:
        fields = json.loads(content or b"")
        if fields["format"] in range(1, FORMAT + 1):
            return _Header(format=fields["format"], base=fields["base"])
        return _Header(format=fields["format"], base={}) if fields["format"] > FORMAT else None
    except (ValueError, TypeError, KeyError):
        return None
