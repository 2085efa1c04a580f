"""The adapters of one in-process `LLM`: names in memory, over a store that is thrown away."""

import os
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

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

    def find(self, name: str) -> AdapterRef:
        if name not in self.versions:
            message = f"No adapter is named {name!r}{suggest(str(name), self.versions)}"
            raise UnknownAdapterError(message, "adapter")
        return self._store.ref(self.versions[name])

    def composition(self, weights: Mapping[str, float]) -> Source:
        return self._store.composition(
            [(self.find(name).version, weights[name]) for name in weights]
        )

    def put(self, sources: Mapping[str, Source]) -> Collection[str]:
        """Point every name at its source's content, or on an error none; list unused versions."""

        def put_one(name: str) -> str:
            with naming_adapter(name):
                # Threads would spend most of their time queueing for the GIL.
                if self._forks and len(sources) > 1 and isinstance(sources[name], FolderSource):
                    stored = self._forks.call(_put, self._open_store, sources[name])
                else:
                    stored = self._store.put(sources[name])
                # Here and not in the store, since a child would have to load the base's tokenizer.
                self._vet(Path(self._store.ref(stored.version).location), stored.summary.vocab_size)
            return stored.version

        for name in sources:
            check_name(name)
        try:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
                versions = dict(zip(sources, threads.map(put_one, sources), strict=True))
        except BaseException:
            self._collect()  # the copies that were made, and will have no name
            raise
        replaces = not self.versions.keys().isdisjoint(versions)
        self.versions |= versions
        return self._collect() if replaces else ()

    def remove(self, name: str) -> Collection[str]:
        """Returns the versions that are now unused."""
        self.find(name)
        del self.versions[name]
        return self._collect()

    def _collect(self) -> Collection[str]:
        return self._store.collect(set(self.versions.values()), min_age_s=0)


def _put(open_store: Callable[[], AdapterStore], source: Source) -> StoredVersion:
    return open_store().put(source)
