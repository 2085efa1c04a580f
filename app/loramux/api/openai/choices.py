"""The reply that OpenAI's two generation routes share: a list of choices, whole or streamed."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, NamedTuple

import orjson

from loramux.api.caller import Caller
from loramux.api.openai.bodies import GenerationBody
from loramux.api.replies import event
from loramux.gateway.generation import Generation
from loramux.results import Completion

WriteChoice = Callable[[Completion], dict[str, Any]]
"""Lays out one sequence: called with all of it, or in a stream with each new part in turn."""


class Kind(NamedTuple):
    id_prefix: str
    whole: str
    chunk: str


async def write_reply(
    call: Caller,
    body: GenerationBody,
    generation: Generation,
    kind: Kind,
    writers: Sequence[WriteChoice],
    count_reasoning: Callable[[], int] | None = None,
) -> AsyncGenerator[bytes]:
    """Yield one JSON document, or a stream of events."""
    head: dict[str, Any] = {
        "id": f"{kind.id_prefix}-{uuid.uuid4().hex}",
        "object": kind.chunk if body.stream else kind.whole,
        "created": int(time.time()),
        "model": body.model or call.gateway.settings.base_name,
        "adapter_version": generation.model.version,
    }
    if body.stream_options.include_usage:
        head["usage"] = None  # in every chunk but the last

    def choice(index: int, completion: Completion) -> dict[str, Any]:
        written = writers[index](completion)
        written["index"] = index
        if body.return_token_ids:
            written["token_ids"] = completion.token_ids
        return written

    def usage() -> dict[str, Any]:
        """To be called after the writers, which find the reasoning."""
        counted = _usage(generation)
        if count_reasoning:
            counted["completion_tokens_details"] = {"reasoning_tokens": count_reasoning()}
        return counted

    def write_events(news: list[tuple[int, Completion]]) -> bytes:
        return b"".join([event({**head, "choices": [choice(*each)]}) for each in news])

    def write_whole(results: list[Completion]) -> bytes:
        # One at a time, since logprobs take ten times more memory as objects than as JSON.
        choices = [orjson.Fragment(orjson.dumps(choice(*each))) for each in enumerate(results)]
        return orjson.dumps({**head, "choices": choices, "usage": usage()})

    # Spelling out logprobs can take long enough to stall the other streams.
    params = generation.job.params
    slow = params.logprobs is not None or params.prompt_logprobs is not None
    if not body.stream:
        whole = await generation.results()
        yield await asyncio.to_thread(write_whole, whole) if slow else write_whole(whole)
        return
    async for news in generation.chunks():
        yield await asyncio.to_thread(write_events, news) if slow else write_events(news)
    last = {**head, "choices": [], "usage": usage()}
    yield (event(last) if body.stream_options.include_usage else b"") + b"data: [DONE]\n\n"


def _usage(generation: Generation) -> dict[str, Any]:
    counts = generation.count_tokens()
    return {
        "prompt_tokens": counts.prompt,
        "completion_tokens": counts.completion,
        "total_tokens": counts.prompt + counts.completion,
        "prompt_tokens_details": {"cached_tokens": counts.cached},
    }
