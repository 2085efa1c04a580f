"""The reply that OpenAI's two generation routes share: a list of choices, whole or streamed."""

import asyncio
import functools
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, NamedTuple

import orjson

from loramux.api.caller import Caller
from loramux.api.openai.bodies import GenerationBody
from loramux.api.replies import event
from loramux.gateway.chat import Chat
from loramux.gateway.generation import Generation, TokenCounts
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
    chat: Chat | None = None,
) -> AsyncGenerator[bytes]:
    """Yield one JSON document, or a stream of events."""
    options = body.stream_options
    head: dict[str, Any] = {
        "id": f"{kind.id_prefix}-{body.request_id or uuid.uuid4().hex}",
        "object": kind.chunk if body.stream else kind.whole,
        "created": int(time.time()),
        "model": generation.model.name,
        "adapter_version": generation.model.version,
        "system_fingerprint": generation.model.version,  # frameworks drop fields of our own
    }
    if options.include_usage:
        head["usage"] = None  # in every chunk but the last
    only_first = {"prompt_token_ids": chat.prompt} if chat and body.return_token_ids else {}

    def choice(index: int, completion: Completion) -> dict[str, Any]:
        written = writers[index](completion)
        written["index"] = index
        if body.return_token_ids:
            written["token_ids"] = completion.token_ids
        return written

    def usage(counts: TokenCounts) -> dict[str, Any]:
        """To be called after the writers, which find the reasoning."""
        details = {"reasoning_tokens": chat.count_reasoning_tokens()} if chat else {}
        if call.gateway.settings.speculation != "off":
            details["accepted_prediction_tokens"] = counts.accepted_drafts
            details["rejected_prediction_tokens"] = counts.rejected_drafts
        return write_usage(counts) | ({"completion_tokens_details": details} if details else {})

    def write_events(news: list[tuple[int, Completion]], counts: TokenCounts | None) -> bytes:
        chunks = [{**head, "choices": [choice(*each)]} for each in news]
        chunks[0] |= only_first
        only_first.clear()
        so_far = {"usage": usage(counts)} if counts else {}
        return b"".join([event(chunk | so_far) for chunk in chunks])

    def write_whole(results: list[Completion]) -> bytes:
        # One at a time, since logprobs take ten times more memory as objects than as JSON.
        choices = [orjson.Fragment(orjson.dumps(choice(*each))) for each in enumerate(results)]
        counted = usage(generation.count_tokens())
        return orjson.dumps({**head, **only_first, "choices": choices, "usage": counted})

    # Spelling out logprobs can take long enough to stall the other streams.
    params = generation.job.params
    slow = params.logprobs is not None or params.prompt_logprobs is not None
    if not body.stream:
        whole = await generation.results()
        yield await asyncio.to_thread(write_whole, whole) if slow else write_whole(whole)
        return
    async for news in generation.chunks():
        counts = generation.count_tokens() if options.continuous_usage_stats else None
        write = functools.partial(write_events, news, counts)
        yield await asyncio.to_thread(write) if slow else write()
    last = {**head, "choices": [], "usage": usage(generation.count_tokens())}
    yield (event(last) if options.include_usage else b"") + b"data: [DONE]\n\n"


def write_usage(counts: TokenCounts) -> dict[str, Any]:
    return {
        "prompt_tokens": counts.prompt,
        "completion_tokens": counts.completion,
        "total_tokens": counts.prompt + counts.completion,
        "prompt_tokens_details": {"cached_tokens": counts.cached},
    }
