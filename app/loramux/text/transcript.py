"""One sequence's engine outputs, turned into text as they arrive.

Each token goes through `detokenizer.py`, which waits for whole characters, and `stop_strings.py`,
which holds back what may begin a stop string. So text can lag behind its tokens.
"""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from loramux.engine.messages import Output
from loramux.results import Completion, FinishReason, TokenLogprobs
from loramux.sampling import SamplingParams
from loramux.text.detokenizer import Detokenizer
from loramux.text.stop_strings import StopStrings
from loramux.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    skip_special_tokens: bool = True
    kept_tokens: frozenset[str] = frozenset()
    """Special tokens that stay in the text regardless, such as those that mark a tool call."""
    keep_stop_string: bool = False
    with_offsets: bool = False
    """A stream then holds each token back until its offset is certain."""


_PLAIN_TEXT = TextOptions()
_NO_OUTPUT = Output("")


class Transcript:
    """Collects the outputs of one sequence, across every replica that it runs on.

    A stop string sets `finish_reason` while the engine is still generating: the caller then aborts
    the request, and later outputs are ignored.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        params: SamplingParams,
        num_prompt_tokens: int,
        adapter_version: str | None = None,
        options: TextOptions = _PLAIN_TEXT,
    ) -> None:
        self.token_ids: list[int] = []
        self.pieces: list[str] = []
        """The text that each output added, which is not always the text of its own token."""
        self.offsets: list[int] = []
        """Where each token begins in the text, if asked. One that is left out has no width."""
        self.finish_reason: FinishReason | None = None
        self.first_output = _NO_OUTPUT
        """It tells of the prompt: how much was cached, its logprobs, its vector."""
        self.num_accepted_drafts = self.num_rejected_drafts = 0
        self._params, self._options = params, options
        self._num_prompt_tokens = num_prompt_tokens
        self._adapter_version = adapter_version
        self._stop_token_ids = tokenizer.stop_token_ids.union(
            tokenizer.extra_stop_token_ids, params.stop_token_ids
        )
        vocabulary = tokenizer.vocabulary
        self._detokenizer = Detokenizer(vocabulary, options.with_offsets) if vocabulary else None
        skipped = vocabulary.special_tokens if vocabulary and options.skip_special_tokens else None
        self._hidden_ids, hidden = _hide(skipped or frozenset(), options.kept_tokens)
        self._stops = None
        if params.stop:
            self._stops = StopStrings(params.stop, hidden, options.keep_stop_string)
        self._logprobs: list[TokenLogprobs] = []
        self._num_released = 0  # characters from the detokenizer
        self._piece_starts = [0]
        self._text_length = 0
        self._num_taken_tokens = 0
        self._num_taken_pieces = 0

    @property
    def met_stop_string(self) -> str | None:
        """The one that ended the sequence, if any did."""
        return self._stops.found if self._stops else None

    def add(self, output: Output) -> None:
        """Record one output, or raise its error."""
        if self.finish_reason:
            return
        if output.error:
            raise output.error
        if not self.token_ids:
            self.first_output = output
        if output.token_id is not None:
            self.token_ids.append(output.token_id)
            self.num_accepted_drafts += output.was_drafted
            self.num_rejected_drafts += output.num_rejected_drafts
            if output.logprobs:
                self._logprobs.append(output.logprobs)
        text = self._decode(output)
        shown: Sequence[str] = text
        if self._stops:
            may_stop = len(self.token_ids) >= self._params.min_tokens
            shown = self._stops.feed(text, may_stop, last=output.finish_reason is not None)
            text = "".join(shown)
        self.finish_reason = "stop" if self.met_stop_string else output.finish_reason
        self.pieces.append(text)
        self._piece_starts.append(self._piece_starts[-1] + len(text))
        if self._options.with_offsets:
            self._place_tokens(shown)

    def take(self) -> Completion:
        """What is new since the last call: one chunk of a stream."""
        end = len(self.offsets if self._options.with_offsets else self.token_ids)
        chunk = self._part(slice(self._num_taken_tokens, end), self._num_taken_pieces)
        self._num_taken_tokens, self._num_taken_pieces = end, len(self.pieces)
        return chunk

    def result(self) -> Completion:
        """Everything so far."""
        return self._part(slice(None), 0)

    def count_tokens_before(self, position: int) -> int:
        """How many tokens it took to write the text up to that character."""
        return min(bisect.bisect_left(self._piece_starts, position), len(self.token_ids))

    def _decode(self, output: Output) -> str:
        detokenizer, token_id, text = self._detokenizer, output.token_id, ""
        if detokenizer is None:
            return text
        if output.finish_reason == "stop" and token_id in self._stop_token_ids:
            return detokenizer.flush() + detokenizer.substitute("")
        if token_id in self._hidden_ids:
            stand_ins = self._stops.stand_ins if self._stops else {}
            text = detokenizer.substitute(stand_ins.get(token_id, ""))
        elif token_id is not None:
            text = detokenizer.step(token_id)
        return text + detokenizer.flush() if output.finish_reason else text

    def _place_tokens(self, shown: Sequence[str]) -> None:
        """Turn the detokenizer's offsets into offsets in the text that the client gets.

        `shown[i]` is what the client gets for the detokenizer's i-th new character: that character,
        nothing if it stands in for a hidden token, or that token's text in a kept stop string.
        """
        decoded = self._detokenizer.offsets if self._detokenizer else [0] * len(self.token_ids)
        for offset in decoded[len(self.offsets) :]:
            count = offset - self._num_released
            if count > len(shown) and not self.finish_reason:
                break
            self.offsets.append(self._text_length + sum(map(len, shown[:count])))
        self._num_released += len(shown)
        self._text_length += len(self.pieces[-1])
        if self.finish_reason:  # a stop string may have come before the rest of a character
            self.offsets += [self._text_length] * (len(self.token_ids) - len(self.offsets))

    def _part(self, tokens: slice, first_piece: int) -> Completion:
        logprobs = top_logprobs = None
        if self._params.logprobs is not None:
            logprobs = [entry.logprob for entry in self._logprobs[tokens]]
            top_logprobs = [entry.top for entry in self._logprobs[tokens]]
        return Completion(
            text="".join(self.pieces[first_piece:]),
            token_ids=self.token_ids[tokens],
            finish_reason=self.finish_reason,
            logprobs=logprobs,
            top_logprobs=top_logprobs,
            prompt_logprobs=self.first_output.prompt_logprobs if first_piece == 0 else None,
            adapter_version=self._adapter_version,
            num_prompt_tokens=self._num_prompt_tokens,
            num_cached_tokens=self.first_output.num_cached_tokens,
            num_accepted_drafts=self.num_accepted_drafts,
            num_rejected_drafts=self.num_rejected_drafts,
        )


@functools.lru_cache(maxsize=64)
def _hide(
    special_tokens: frozenset[tuple[int, str]], kept: frozenset[str]
) -> tuple[frozenset[int], frozenset[tuple[int, str]]]:
    """The ids of the tokens to leave out of the text, and the same with their texts."""
    hidden = frozenset((token_id, text) for token_id, text in special_tokens if text not in kept)
    return frozenset(token_id for token_id, _ in hidden), hidden
