"""The adapters of one in-process `LLM`: names in memory, over a temporary store.

A server uses `NameIndex` instead, whose names belong to tenants, keep a previous version and
outlive the process. Here a version is deleted as soon as it has no name.
"""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from loramux.adapters.peft.summary import AdapterSummary, log_warnings
from loramux.adapters.ref import AdapterRef, check_name
from loramux.adapters.sources.folder import FolderSource
from loramux.adapters.sources.source import Source
from loramux.adapters.store.store import AdapterStore, StoredVersion, Vet
from loramux.concurrency.fork_server import ForkServer
from loramux.errors import UnknownAdapterError, naming_adapter, suggest
from loramux.models.checkpoint import Checkpoint

_MOST_THREADS = 16


class Catalogue:
    """It copies each adapter, so a trainer is free to overwrite the folder afterwards."""

    def __init__(
        self, folder: str, base: Checkpoint, model: str, forks: ForkServer | None, vet: Vet
    ) -> None:
        self._open_store = partial(AdapterStore, folder, base, model=model, durable=False)
        self._store = self._open_store()
        self._forks = forks
        self._vet = vet
        self.versions: dict[str, str] = {}
        self._num_names: Counter[str] = Counter()  # by version: equal files are stored once

    def find(self, name: str) -> AdapterRef:
        if name not in self.versions:
            message = f"No adapter is named {name!r}{suggest(str(name), self.versions)}"
            raise UnknownAdapterError(message, "adapter")
        return self._store.ref(self.versions[name])

    def describe(self, name: str) -> AdapterSummary:
        return self._store.get(self.find(name).version).summary

    def composition(self, weights: Mapping[str, float]) -> Source:
        return self._store.composition(
            [(self.find(name).version, weights[name]) for name in weights]
        )

    def put(self, sources: Mapping[str, Source]) -> Collection[str]:
        """Point every name at its source's content, or on an error none; list unused versions."""

        copied: set[str] = set()

        def put_one(name: str) -> str:
            with naming_adapter(name):
                # Threads would spend most of their time queueing for the GIL.
                if self._forks and len(sources) > 1 and isinstance(sources[name], FolderSource):
                    stored = self._forks.call(_put, self._open_store, sources[name])
                else:
                    stored = self._store.put(sources[name])
                copied.add(stored.version)
                # Not left to the store, which in a child would load the base's tokenizer anew.
                self._vet(Path(self._store.ref(stored.version).location), stored.summary.vocab_size)
            log_warnings(name, stored.summary)
            return stored.version

        for name in sources:
            check_name(name)
        try:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
                versions = dict(zip(sources, threads.map(put_one, sources), strict=True))
        except BaseException:
            self._delete_unnamed(copied)
            raise
        replaced = [self.versions[name] for name in versions if name in self.versions]
        self.versions |= versions
        self._num_names.update(versions.values())
        self._num_names.subtract(replaced)
        return self._delete_unnamed(set(replaced))

    def remove(self, name: str) -> Collection[str]:
        """Returns the versions that are now unused."""
        version = self.find(name).version
        del self.versions[name]
        self._num_names[version] -= 1
        return self._delete_unnamed([version])

    def _delete_unnamed(self, versions: Iterable[str]) -> list[str]:
        unnamed = [version for version in versions if not self._num_names[version]]
        for version in unnamed:
            del self._num_names[version]
            self._store.delete(version)
        return unnamed


def _put(open_store: Callable[[], AdapterStore], source: Source) -> StoredVersion:
    return open_store().put(source)
