"""Names from the `adapters` setting, which are registered at each start.

A swap or a rollback of such a name outlives restarts, until the content of its source changes.
"""

import asyncio
import logging

from loramux.adapters.peft.summary import log_warnings, require_heads
from loramux.adapters.ref import check_new_name
from loramux.adapters.registry.name_index import NameIndex
from loramux.adapters.sources.parse import parse_source
from loramux.adapters.sources.source import Source
from loramux.adapters.store.manifest import Manifest
from loramux.config import DEFAULT_HEADS, DEFAULT_TENANT, Settings
from loramux.errors import AdapterError, LoramuxError

_MARK = "configured:"  # the fingerprint of such a name is "configured:<source>@<version>"

_log = logging.getLogger(__name__)


async def register_configured(settings: Settings, names: NameIndex) -> None:
    """This also mends their versions and manifests, where those are damaged."""
    await asyncio.gather(
        *(_register(settings, names, name) for name in settings.configured_adapters)
    )


def is_configured(manifest: Manifest) -> bool:
    return manifest.fingerprint.startswith(_MARK)


def configured_source(settings: Settings, manifest: Manifest) -> Source | None:
    """The entry of the setting from which the name's current version came, if it did."""
    source = settings.configured_adapters.get(manifest.name)
    if source and manifest.fingerprint == f"{_MARK}{source}@{manifest.version}":
        return parse_source(source)
    return None


async def _register(settings: Settings, names: NameIndex, name: str) -> None:
    source, old = settings.configured_adapters[name], names.get(DEFAULT_TENANT, name)
    mark = f"{_MARK}{source}@"
    try:
        check_new_name(name, settings.base_name)
        stored = await asyncio.to_thread(lambda: names.store.put(parse_source(source)))
    except LoramuxError as error:
        was_stored = old.fingerprint.startswith(mark) if old else names.damage(DEFAULT_TENANT, name)
        if not was_stored:
            raise AdapterError(f"Adapter {name!r}: {error.message}") from None
        _log.warning("Adapter %r stays as the store has it: %s", name, error)
        return
    if name == DEFAULT_HEADS and settings.medusa:
        require_heads(stored.summary)
    log_warnings(name, stored.summary)
    fingerprint = mark + stored.version
    if old is None or old.fingerprint != fingerprint:
        await names.change(
            lambda: names.point(
                DEFAULT_TENANT, name, stored.version, source=source, fingerprint=fingerprint
            )
        )
