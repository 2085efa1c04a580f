"""A `tokenizers` pipeline, whether the base model's or one that an adapter brings."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import cached_property

import llguidance
import tokenizers

from loramux.errors import AdapterError, LoramuxError


@contextlib.contextmanager
def blaming_the_tokenizer(file: str | None = None) -> Iterator[None]:
    """Turn any failure into an `AdapterError`, even a panic in Rust, which is no `Exception`."""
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
        self.special_tokens = frozenset((each, added[each].content) for each in self.special_ids)
        """The id and the text of each."""
        self.marker_ids = {
            token.content: token_id
            for token_id, token in added.items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }
        """The tokens that llguidance takes for special, which a grammar must name by id."""
        self.anchor: list[int] = backend.encode("a", add_special_tokens=False).ids
        """Decoded ahead of a continuation, so that its first space is not taken for a prefix."""
        self._anchor_length = len(backend.decode(self.anchor, skip_special_tokens=False))

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text of `token_ids`, special tokens included."""
        with blaming_the_tokenizer():
            return str(self.backend.decode(token_ids, skip_special_tokens=False))

    def decode_continuation(self, token_ids: Sequence[int]) -> str:
        """The text that `token_ids` add to other text."""
        return self.decode([*self.anchor, *token_ids])[self._anchor_length :]

    def token_bytes(self, token_id: int) -> bytes:
        """One token's bytes, which may be part of a character. The first call takes a second."""
        return self._bytes.decode_bytes([token_id])

    def continues_character(self, token_id: int) -> bool:
        """Whether the token's first byte is one that UTF-8 never starts a character with."""
        return b"\x80" <= self.token_bytes(token_id) < b"\xc0"

    def prepare_token_bytes(self) -> None:
        """Make that slow first call now, at start-up, since it holds the GIL."""
        with contextlib.suppress(AdapterError):  # only requests for logprobs need it to work
            self.token_bytes(0)

    @cached_property
    def _bytes(self) -> llguidance.LLTokenizer:
        with blaming_the_tokenizer():
            return llguidance.LLTokenizer(self.backend.to_str())
