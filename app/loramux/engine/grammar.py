"""Constrained output: which tokens a grammar allows next."""

import hashlib
import threading
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache

import llguidance
import numpy as np
from numpy.typing import NDArray

from loramux.adapters.stored_files import local_folder
from loramux.engine.messages import Request
from loramux.errors import RequestError
from loramux.models.description import ModelDescription

_TOKENIZER_FILE = "tokenizer.json"
_MOST_VOCABULARIES = 8


class Constraint:
    """One request's place in its grammar. Stop tokens are allowed only where the text may end."""

    def __init__(
        self, matcher: Future[llguidance.LLMatcher], stop_token_ids: Collection[int]
    ) -> None:
        self._matcher = matcher
        self._stop_token_ids = stop_token_ids

    def is_compiled(self) -> bool:
        """Raises `RequestError` if the grammar turned out to be invalid."""
        return self._matcher.done() and self._matcher.result() is not None

    def mask(self) -> NDArray[np.int32]:
        """One bit for each token, lowest first, set where the token is allowed."""
        matcher = self._matcher.result()
        bits = bytearray(matcher.compute_bitmask())
        may_end = matcher.is_accepting() or matcher.is_error()
        for token_id in self._stop_token_ids:
            bits += bytes(max(token_id // 32 * 4 + 4 - len(bits), 0))
            index, bit = divmod(token_id, 8)
            bits[index] = bits[index] & ~(1 << bit) | may_end << bit
        return np.frombuffer(bits, np.int32)

    def ends(self, token_id: int) -> bool:
        """Advance by one token, and say whether nothing can follow it."""
        matcher, stops = self._matcher.result(), token_id in self._stop_token_ids
        if not stops:
            matcher.consume_token(token_id)
        _check(matcher)
        return stops or matcher.is_stopped()


class GrammarCompiler:
    """Compiles off the engine's loop, so that a large schema delays only its own request.

    Indexing a tokenizer's vocabulary holds the GIL, for 0.35 s at 49,000 tokens. So the base's is
    indexed at start-up, and adapters with the same tokenizer file share one index.
    """

    def __init__(self, description: ModelDescription) -> None:
        self._base_folder = str(description.folder)
        self._end_token_ids = sorted(description.stop_token_ids) or None
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="loramux-grammar")
        self._lock = threading.Lock()
        self._digest = lru_cache(4096)(_digest_tokenizer)
        self._vocabularies: dict[bytes | None, llguidance.LLTokenizer] = {}  # the oldest use first
        with suppress(OSError, ValueError):  # told to the first request that has a grammar
            self._find_vocabulary(self._base_folder)

    def start(self, request: Request) -> Constraint:
        matcher = self._threads.submit(self._compile, request)
        return Constraint(matcher, frozenset(request.params.stop_token_ids))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _compile(self, request: Request) -> llguidance.LLMatcher:
        assert request.grammar is not None
        location = request.adapter.location if request.adapter else self._base_folder
        try:
            vocabulary = self._find_vocabulary(location)
            matcher = llguidance.LLMatcher(vocabulary, request.grammar, log_level=0)
            matcher.consume_tokens(list(request.generated_token_ids))
        except (OSError, ValueError) as error:
            raise RequestError(f"The grammar cannot be used with this model: {error}") from error
        _check(matcher)
        return matcher

    def _find_vocabulary(self, location: str) -> llguidance.LLTokenizer:
        """That of the tokenizer at `location`, or the base's if none is there."""
        location = location if self._digest(location) else self._base_folder
        digest = self._digest(location)
        with self._lock:
            vocabulary = self._vocabularies.pop(digest, None)
            if vocabulary is None:
                text = _read_tokenizer(location).decode()
                vocabulary = llguidance.LLTokenizer(text, eos_token=self._end_token_ids)
            self._vocabularies[digest] = vocabulary
            if len(self._vocabularies) > _MOST_VOCABULARIES:
                del self._vocabularies[next(iter(self._vocabularies))]
        return vocabulary


def _read_tokenizer(location: str) -> bytes:
    with local_folder(location, [_TOKENIZER_FILE]) as folder:
        return (folder / _TOKENIZER_FILE).read_bytes()


def _digest_tokenizer(location: str) -> bytes | None:
    try:
        return hashlib.sha256(_read_tokenizer(location)).digest()
    except FileNotFoundError:
        return None


def _check(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        reason = matcher.get_error().splitlines()[0]
        raise RequestError(f"The grammar cannot be followed: {reason}", "response_format")
