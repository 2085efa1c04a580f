"""Structured output: which tokens a request's grammar allows next, by way of llguidance."""

import hashlib
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import llguidance
import llguidance.numpy
import numpy as np
import orjson
from numpy.typing import NDArray

from loramux.adapters.stored_files import local_folder
from loramux.concurrency.stack import call_with_stack
from loramux.engine.messages import Request
from loramux.errors import ModelError, RequestError
from loramux.models.auto_tokenizer import load_base_tokenizer
from loramux.models.description import ModelDescription

_TOKENIZER_FILE = "tokenizer.json"
_MOST_VOCABULARIES = 8
_MOST_GRAMMARS = 16
_STACK_BYTES = 16 * 2**20
"""Twice that of the trial in `text/grammar.py`, which every grammar has passed."""

Mask = NDArray[np.int32]
"""One bit for each token, lowest first, set where the token is allowed."""


class _Compiled(NamedTuple):
    matcher: llguidance.LLMatcher
    num_words: int
    """Of a mask: an adapter's vocabulary may be larger than the base's."""
    end_token_ids: frozenset[int]
    """Those that llguidance allows where the text may end."""


class Constraint:
    """One request's place in its grammar. Stop tokens are allowed only where the text may end."""

    def __init__(self, compiled: Future[_Compiled], stop_token_ids: frozenset[int]) -> None:
        self._compiled = compiled
        self._stop_token_ids = stop_token_ids

    @cached_property
    def compiled(self) -> _Compiled:
        return self._compiled.result()

    def is_compiled(self) -> bool:
        """Raises `RequestError` if the grammar turned out to be invalid."""
        return self._compiled.done() and self.compiled is not None

    def masks(self, first: Mask, drafts: Sequence[int]) -> list[Mask]:
        """The mask for the next token, and one after each draft until a draft is ruled out.

        `first` is what llguidance gives for the next token.
        """
        matcher = self.compiled.matcher
        masks = [self._with_stops(first, matcher)]
        for token_id in drafts:
            if not _allows(masks[-1], token_id) or token_id in self._stop_token_ids:
                break
            if len(masks) == 1:  # since llguidance cannot roll every grammar back
                matcher = matcher.deep_copy()
            matcher.consume_token(token_id)
            mask = np.frombuffer(bytearray(matcher.compute_bitmask()), np.int32)
            masks.append(self._with_stops(mask, matcher))
        return masks

    def ends(self, token_id: int) -> bool:
        """Advance by one token, and say whether nothing can follow it."""
        matcher, stops = self.compiled.matcher, token_id in self._stop_token_ids
        if not stops:
            matcher.consume_token(token_id)
        _check(matcher)
        return stops or matcher.is_stopped()

    def _with_stops(self, mask: Mask, matcher: llguidance.LLMatcher) -> Mask:
        # With `ignore_eos` the text goes on for as long as it can.
        ignored = [token_id for token_id in self._ignored if _allows(mask, token_id)]
        if ignored and not _set_bits(mask, ignored, False).any():
            _set_bits(mask, ignored, True)
        return _set_bits(mask, self._stop_token_ids, matcher.is_accepting() or matcher.is_error())

    @cached_property
    def _ignored(self) -> frozenset[int]:
        return self.compiled.end_token_ids - self._stop_token_ids


class GrammarCompiler:
    """Compiles in threads, where llguidance releases the GIL, so that no step waits for it.

    Recent grammars are kept, and each sequence gets a copy.

    Indexing a tokenizer's vocabulary holds the GIL, for 0.35 s at 49,000 tokens. So the base's is
    indexed at start-up, and adapters with the same tokenizer file share one index.
    """

    def __init__(self, description: ModelDescription) -> None:
        self._base_folder = str(description.folder)
        self._end_token_ids = sorted(description.stop_token_ids) or None
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="loramux-grammar")
        self._lock = threading.Lock()
        self._digest = lru_cache(4096)(_digest_tokenizer)
        self._first_matcher = lru_cache(_MOST_GRAMMARS)(_compile)
        self._vocabularies: dict[bytes | None, llguidance.LLTokenizer] = {}  # the oldest use first
        # Only requests with a grammar need this to work, and they are told why it does not.
        with suppress(OSError, ValueError, ModelError):
            self._find_vocabulary(self._base_folder)

    def start(self, request: Request) -> Constraint:
        compiled = self._threads.submit(self._prepare, request)
        return Constraint(compiled, frozenset(request.params.stop_token_ids))

    def find_masks(
        self, wanted: Mapping[int, tuple[Constraint, Sequence[int]]]
    ) -> dict[int, list[Mask]]:
        """For each constraint and its drafts, `Constraint.masks`.

        One mask takes up to a few hundred microseconds, so those of a full batch would take longer
        than a GPU's step. They are computed on several cores, in one call for each vocabulary size.
        """
        by_size: dict[int, list[int]] = {}
        for key, (constraint, _) in wanted.items():
            by_size.setdefault(constraint.compiled.num_words, []).append(key)
        masks = {}
        for num_words, keys in by_size.items():
            rows = [(wanted[key][0].compiled.matcher, row) for row, key in enumerate(keys)]
            firsts = np.empty((len(keys), num_words), np.int32)
            llguidance.numpy.fill_next_token_bitmask_par(self._maskers, rows, firsts)
            for key, first in zip(keys, firsts, strict=True):
                constraint, drafts = wanted[key]
                masks[key] = constraint.masks(first, drafts)
        return masks

    @cached_property
    def _maskers(self) -> llguidance.LLExecutor:
        return llguidance.LLExecutor()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _prepare(self, request: Request) -> _Compiled:
        assert request.grammar is not None
        location = request.adapter.location if request.adapter else self._base_folder
        try:
            vocabulary = self._find_vocabulary(location)
            matcher = self._first_matcher(vocabulary, request.grammar).deep_copy()
            matcher.consume_tokens(list(request.generated_token_ids))
        except (OSError, ValueError, ModelError) as error:
            raise RequestError(f"The grammar cannot be used with this model: {error}") from error
        _check(matcher)
        end_token_ids = frozenset(self._end_token_ids or [vocabulary.eos_token])
        return _Compiled(matcher, -(-vocabulary.vocab_size // 32), end_token_ids)

    def _find_vocabulary(self, location: str) -> llguidance.LLTokenizer:
        """That of the tokenizer at `location`, or the base's if none is there."""
        location = location if self._digest(location) else self._base_folder
        digest = self._digest(location)
        with self._lock:
            vocabulary = self._vocabularies.pop(digest, None)
            if vocabulary is None:
                text = _read_tokenizer(location).decode("utf-8-sig") if digest else self._convert()
                vocabulary = llguidance.LLTokenizer(_verbatim(text), eos_token=self._end_token_ids)
            self._vocabularies[digest] = vocabulary
            if len(self._vocabularies) > _MOST_VOCABULARIES:
                del self._vocabularies[next(iter(self._vocabularies))]
        return vocabulary

    def _convert(self) -> str:
        """The tokenizer.json of a base that was saved in another form."""
        loaded = load_base_tokenizer(Path(self._base_folder))
        if loaded is None:
            raise ValueError("it has no tokenizer")
        return str(loaded.backend_tokenizer.to_str())


def _allows(mask: Mask, token_id: int) -> bool:
    return token_id < 32 * len(mask) and bool(mask.item(token_id >> 5) >> (token_id & 31) & 1)


def _set_bits(mask: Mask, token_ids: Iterable[int], allowed: bool) -> Mask:
    """In place, unless the mask has to grow. Most calls find nothing to change."""
    for token_id in token_ids:
        if _allows(mask, token_id) != allowed:
            if (num_missing := token_id // 32 + 1 - len(mask)) > 0:
                mask = np.pad(mask, (0, num_missing))
            mask.view(np.uint8)[token_id // 8] ^= 1 << token_id % 8
    return mask


def _compile(vocabulary: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    make = partial(llguidance.LLMatcher, vocabulary, grammar, log_level=0)
    matcher = call_with_stack(_STACK_BYTES, make)
    if not matcher.is_error():
        matcher.compute_bitmask()  # the first mask builds tables that the later ones use
    return matcher


def _verbatim(tokenizer: str) -> str:
    """The tokenizer.json without the steps that change text, but for the spelling of a space.

    llguidance tokenises the text that a grammar dictates. Were that normalised, or given a space in
    front, the only token allowed would be one that breaks the grammar.
    """
    saved = orjson.loads(tokenizer)
    normalizer, splitter = saved.get("normalizer") or {}, saved.get("pre_tokenizer") or {}
    steps = normalizer.get("normalizers", [normalizer])
    kept = [step for step in steps if step.get("pattern") == {"String": " "}]
    saved["normalizer"] = {"type": "Sequence", "normalizers": kept}
    for step in splitter.get("pretokenizers", [splitter]):
        if step.get("type") == "ByteLevel":
            step["add_prefix_space"] = False
    return orjson.dumps(saved).decode()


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
