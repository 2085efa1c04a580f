"""The `tokenizers` pipeline of the base model, and those that adapters bring."""

import contextlib
import hashlib
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import llguidance
import orjson
import tokenizers

from loramux.errors import AdapterError, LoramuxError
from loramux.text.tokenizer_steps import MAX_TOKEN_CHARACTERS, STAGES, Saved, check_steps


@contextlib.contextmanager
def blaming_the_tokenizer(file: str | None = None) -> Iterator[None]:
    """An adapter's tokenizer.json can make Rust panic, and that is not even an `Exception`."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, LoramuxError):
        raise
    except BaseException as error:
        cause = f"{file}: {error}" if file else error
        raise AdapterError(f"The model's tokenizer files cannot be used: {cause}") from None


class Vocabulary:
    """A `tokenizers` pipeline, and what streaming needs to know about it."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_truncation()  # trainers leave both switched on in the files that they save
        backend.no_padding()
        self.backend = backend
        added = backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id in added if added[token_id].special)
        self.anchor: list[int] = backend.encode("a", add_special_tokens=False).ids
        """Decoded ahead of a continuation, so that its first space is not taken for a prefix."""
        self._anchor_length = len(backend.decode(self.anchor, skip_special_tokens=False))

    def decode_continuation(self, token_ids: Sequence[int]) -> str:
        """The text that `token_ids` add to other text, special tokens included."""
        with blaming_the_tokenizer():
            text: str = self.backend.decode([*self.anchor, *token_ids], skip_special_tokens=False)
        return text[self._anchor_length :]

    def token_bytes(self, token_id: int) -> bytes:
        """One token's bytes, which may be part of a character. The first call takes a second."""
        return self._bytes.decode_bytes([token_id])

    def prepare_token_bytes(self) -> None:
        """Spend that second, which holds the GIL, before there are streams to stall."""
        with contextlib.suppress(AdapterError):  # only requests for logprobs need it to work
            self.token_bytes(0)

    @cached_property
    def _bytes(self) -> llguidance.LLTokenizer:
        with blaming_the_tokenizer():
            return llguidance.LLTokenizer(self.backend.to_str())


class AdapterVocabularies:
    """Shared by content: most trainers save the same 10 MB with every adapter."""

    def __init__(self, base: Vocabulary | None = None, base_file: Path | None = None) -> None:
        self._base, self._base_file = base, base_file
        self._in_use = weakref.WeakValueDictionary[bytes, Vocabulary]()
        # Parsing holds the GIL, so a trainer's every checkpoint would otherwise stall the streams.
        self._latest: deque[Vocabulary] = deque(maxlen=1)

    def read(self, content: bytes) -> Vocabulary:
        """Parse an adapter's tokenizer.json, which nobody has vouched for."""
        key = hashlib.sha256(content).digest()
        vocabulary = self._in_use.get(key)
        if vocabulary is None:
            text = content.decode("utf-8-sig")
            check_steps(orjson.loads(text), self._base_steps)
            backend = tokenizers.Tokenizer.from_str(text)
            if max(map(len, backend.get_vocab())) > MAX_TOKEN_CHARACTERS:
                raise ValueError(f"a token is longer than {MAX_TOKEN_CHARACTERS} characters")
            vocabulary = self._in_use[key] = Vocabulary(backend)
        self._latest.append(vocabulary)
        return vocabulary

    @cached_property
    def _base_steps(self) -> list[Saved]:
        """As loaded and as published, since transformers rebuilds some and trainers save either."""
        forms = [self._base.backend.to_str()] if self._base else []
        if self._base_file and self._base_file.exists():
            forms.append(self._base_file.read_text(encoding="utf-8-sig"))
        return [{stage: saved.get(stage) for stage in STAGES} for saved in map(orjson.loads, forms)]
