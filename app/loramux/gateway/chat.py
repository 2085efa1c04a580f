"""A chat that is being answered, as every API dialect sees it: events, endings and counts."""

from typing import Literal

from loramux.gateway.generation import Generation
from loramux.results import Completion
from loramux.text.chat.events import Event
from loramux.text.chat.plan import ChatPlan

Ending = Literal["turn", "calls", "stop_string", "length", "abort"]
"""Why a reply ended. With `calls`, the model stopped by itself and waits for their results."""


class Chat:
    def __init__(self, plan: ChatPlan, generation: Generation) -> None:
        self.generation = generation
        (self.prompt,) = generation.job.prompts
        self._readers = [plan.new_reader() for _ in generation.transcripts]

    def read(self, index: int, completion: Completion) -> list[Event]:
        """The events in one sequence: given all of it, or each new part in turn."""
        return self._readers[index].feed(completion.text, completion.finish_reason is not None)

    def ending(self, index: int) -> Ending:
        """Of a sequence that has been read to its end."""
        transcript = self.generation.transcripts[index]
        if transcript.finish_reason in ("length", "abort"):
            return transcript.finish_reason
        if self._readers[index].num_calls:
            return "calls"
        return "stop_string" if transcript.met_stop_string else "turn"

    def count_reasoning_tokens(self) -> int:
        """In what has been read, of all sequences."""
        return sum(
            transcript.count_tokens_before(end) - transcript.count_tokens_before(start)
            for reader, transcript in zip(self._readers, self.generation.transcripts, strict=True)
            for start, end in reader.thinking_spans
        )
