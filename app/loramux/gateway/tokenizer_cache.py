"""The tokenizers of the adapter versions that an ingress has served lately."""

import asyncio
from collections import OrderedDict

from loramux.adapters.ref import AdapterRef
from loramux.concurrency.tasks import Tasks
from loramux.text.tokenizer import Tokenizer
from loramux.text.vocabulary import Vocabulary

MAX_VERSIONS = 16_384
MAX_VOCABULARIES = 32
"""A large one takes 100 MB. Versions that bring the same one share it."""


class TokenizerCache:
    def __init__(self, base: Tokenizer, tasks: Tasks) -> None:
        self._base, self._tasks = base, tasks
        self._loaded: OrderedDict[str, Tokenizer] = OrderedDict()  # least recently used first
        self._loading: dict[str, asyncio.Task[Tokenizer]] = {}

    async def get(self, adapter: AdapterRef | None) -> Tokenizer:
        if adapter is None:
            return self._base
        if adapter.version in self._loaded:
            self._loaded.move_to_end(adapter.version)
            return self._loaded[adapter.version]
        if adapter.version not in self._loading:
            self._loading[adapter.version] = self._tasks.spawn(self._load(adapter))
        return await asyncio.shield(self._loading[adapter.version])

    async def _load(self, adapter: AdapterRef) -> Tokenizer:
        try:
            tokenizer = await asyncio.to_thread(self._base.for_adapter, adapter.location)
        finally:
            del self._loading[adapter.version]
        self._loaded[adapter.version] = tokenizer
        if len(self._loaded) > MAX_VERSIONS:
            self._loaded.popitem(last=False)
        if tokenizer.vocabulary is not self._base.vocabulary:
            self._drop_old_vocabularies()
        return tokenizer

    def _drop_old_vocabularies(self) -> None:
        kept: set[Vocabulary | None] = {self._base.vocabulary}
        for version, tokenizer in reversed(list(self._loaded.items())):
            if len(kept) <= MAX_VOCABULARIES:
                kept.add(tokenizer.vocabulary)
            elif tokenizer.vocabulary not in kept:
                del self._loaded[version]
