"""One request's engine outputs, turned into text as they arrive."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from loramux.engine.messages import Output
from loramux.results import Completion, FinishReason, TokenLogprobs
from loramux.sampling import SamplingParams
from loramux.text.tokenizer import Tokenizer
from loramux.text.vocabulary import Vocabulary


class Transcript:
    """Collects the outputs of one sequence, over all of its attempts.

    A stop string sets `finish_reason` while the engine is still generating: the caller then aborts
    the request, and later outputs are ignored.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        params: SamplingParams,
        num_prompt_tokens: int,
        adapter_version: str | None = None,
        skip_special_tokens: bool = True,
        keep_stop_string: bool = False,
    ) -> None:
        self.token_ids: list[int] = []
        self.pieces: list[str] = []
        """The text that each output added, which is not always the text of its own token."""
        self.finish_reason: FinishReason | None = None
        self.prompt_logprobs: list[TokenLogprobs | None] | None = None
        self.num_cached_tokens = 0
        self._params = params
        self._num_prompt_tokens = num_prompt_tokens
        self._adapter_version = adapter_version
        self._keep_stop_string = keep_stop_string
        self._stop_token_ids = tokenizer.stop_token_ids.union(
            tokenizer.adapter_stop_token_ids, params.stop_token_ids
        )
        vocabulary = tokenizer.vocabulary
        self._decoder = _Decoder(vocabulary, skip_special_tokens) if vocabulary else None
        self._logprobs: list[TokenLogprobs] = []
        self._held = ""  # the end of the text, while it may be the start of a stop string
        self._num_taken_tokens = 0
        self._num_taken_pieces = 0

    def add(self, output: Output) -> None:
        """Record one output, or raise its error."""
        if self.finish_reason:
            return
        if output.error:
            raise output.error
        if not self.token_ids:
            self.num_cached_tokens = output.num_cached_tokens
            self.prompt_logprobs = output.prompt_logprobs
        token_id, finish_reason = output.token_id, output.finish_reason
        text = ""
        if token_id is not None:
            self.token_ids.append(token_id)
            if output.logprobs:
                self._logprobs.append(output.logprobs)
            if self._decoder and not (finish_reason == "stop" and token_id in self._stop_token_ids):
                text = self._decoder.step(token_id)
        if finish_reason and self._decoder:
            text += self._decoder.flush()
        self.finish_reason = finish_reason
        self.pieces.append(self._cut_at_stop_string(text) if self._params.stop else text)

    def take(self) -> Completion:
        """What is new since the last call: one chunk of a stream."""
        chunk = self._since(self._num_taken_tokens, self._num_taken_pieces)
        self._num_taken_tokens, self._num_taken_pieces = len(self.token_ids), len(self.pieces)
        return chunk

    def result(self) -> Completion:
        """Everything so far."""
        return self._since(0, 0)

    def _since(self, first_token: int, first_piece: int) -> Completion:
        logprobs = top_logprobs = None
        if self._params.logprobs is not None:
            logprobs = [entry.logprob for entry in self._logprobs[first_token:]]
            top_logprobs = [entry.top for entry in self._logprobs[first_token:]]
        return Completion(
            text="".join(self.pieces[first_piece:]),
            token_ids=self.token_ids[first_token:],
            finish_reason=self.finish_reason,
            logprobs=logprobs,
            top_logprobs=top_logprobs,
            prompt_logprobs=self.prompt_logprobs if first_piece == 0 else None,
            adapter_version=self._adapter_version,
            num_prompt_tokens=self._num_prompt_tokens,
            num_cached_tokens=self.num_cached_tokens,
        )

    def _cut_at_stop_string(self, new_text: str) -> str:
        """Return the text that is now certain to come before any stop string."""
        stops, text = self._params.stop, self._held + new_text
        if len(self.token_ids) >= self._params.min_tokens:
            # Only a match that ends in the new text counts: others came before `min_tokens`.
            matches = [
                (start, start + len(stop))
                for stop in stops
                if (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
            ]
            if matches:
                self.finish_reason = "stop"
                start, end = min(matches)
                return text[: end if self._keep_stop_string else start]
        certain = len(text) if self.finish_reason else find_partial_match(text, stops)
        self._held = text[certain:]
        return text[:certain]


def find_partial_match(text: str, markers: Sequence[str]) -> int:
    """The first index from which the rest of `text` begins one of `markers`, else its length."""
    for start in range(max(0, len(text) - max(map(len, markers))), len(text)):
        rest = text[start:]
        if any(marker.startswith(rest) for marker in markers):
            return start
    return len(text)


class _Decoder:
    """`DecodeStream`, which holds tokens back until they end on a whole character."""

    def __init__(self, vocabulary: Vocabulary, skip_special_tokens: bool) -> None:
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special_ids if skip_special_tokens else frozenset()
        self._pending: list[int] = []
        self._stream = DecodeStream(vocabulary.anchor, skip_special_tokens=False)

    def step(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        self._pending.append(token_id)
        try:
            text: str | None = self._stream.step(self._vocabulary.backend, token_id)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # a panic in Rust too, which `flush` meets again and explains
            # With byte fallback one invalid byte spoils a whole run of byte tokens, those already
            # sent too, and the stream reports a changed prefix. What was sent stands.
            return self.flush()
        if text is None:
            return ""
        self._pending.clear()
        return text

    def flush(self) -> str:
        """Give up waiting for the rest of a character."""
        text = self._vocabulary.decode_continuation(self._pending)
        self._pending.clear()
        self._stream = DecodeStream(self._vocabulary.anchor, skip_special_tokens=False)
        return text
