"""Tokens to text, one token at a time, and where in that text each token begins."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from loramux.text.vocabulary import Vocabulary


class Detokenizer:
    """`DecodeStream`, which holds tokens back until they end on a whole character.

    The text continues other text, so a first space is kept, unless `starts_text` says otherwise.
    """

    def __init__(
        self, vocabulary: Vocabulary, with_offsets: bool, starts_text: bool = False
    ) -> None:
        self.offsets: list[int] = []
        """Of the tokens that are no longer held back. A character belongs to its first byte."""
        self._vocabulary = vocabulary
        self._with_offsets = with_offsets
        self._starts_text = starts_text
        self._length = 0
        self._held: list[int] = []
        self._unplaced: list[int] = []  # for each token without an offset, the held ones before it
        context = [] if starts_text else vocabulary.anchor
        self._stream = DecodeStream(context, skip_special_tokens=False)

    def step(self, token_id: int) -> str:
        """The text that is whole with this token."""
        self._note_token()
        self._held.append(token_id)
        try:
            text: str | None = self._stream.step(self._vocabulary.backend, token_id)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # a panic in Rust too, which `flush` meets again and explains
            # With byte fallback one invalid byte spoils a whole run of byte tokens, those already
            # sent too, and the stream reports a changed prefix. What was sent stands.
            return self.flush()
        return "" if text is None else self._release(text)

    def substitute(self, text: str) -> str:
        """Count a token that is not decoded, and has `text` in its place."""
        self._note_token()
        if not self._held:
            return self._release(text)
        self._length += len(text)
        return text

    def flush(self) -> str:
        """Give up waiting for the rest of a character."""
        text = self._release(self._decode(self._held))
        self._stream = DecodeStream(self._vocabulary.anchor, skip_special_tokens=False)
        return text

    def _note_token(self) -> None:
        if self._with_offsets:
            self._unplaced.append(len(self._held))

    def _release(self, text: str) -> str:
        for count in self._unplaced:
            before = len(self._decode(self._held[:count])) if count else 0
            self.offsets.append(self._length + min(before, len(text)))
        self._unplaced.clear()
        self._held.clear()
        self._length += len(text)
        return text

    def _decode(self, token_ids: list[int]) -> str:
        if self._starts_text and not self._length:
            return self._vocabulary.decode(token_ids)
        return self._vocabulary.decode_continuation(token_ids)


def locate_decoded(vocabulary: Vocabulary, token_ids: Sequence[int]) -> tuple[str, list[int]]:
    """The text of a whole prompt, special tokens included, and where each token begins in it."""
    detokenizer = Detokenizer(vocabulary, with_offsets=True, starts_text=True)
    for token_id in token_ids:
        detokenizer.step(token_id)
    detokenizer.flush()
    text = vocabulary.decode(token_ids)
    return text, [min(offset, len(text)) for offset in detokenizer.offsets]
