"""What OpenAI's two generation routes share: a job goes in, and choices come out."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, NamedTuple

import orjson

from loramux.api import grammar
from loramux.api.openai.bodies import GenerationBody
from loramux.api.replies import event
from loramux.gateway.gateway import Gateway
from loramux.gateway.generation import Generation, Job, Model
from loramux.results import Completion
from loramux.sampling import SamplingParams

WriteChoice = Callable[[Completion], dict[str, Any]]
"""Lays out one sequence: called with all of it, or in a stream with each new part in turn."""


class Kind(NamedTuple):
    id_prefix: str
    whole: str
    chunk: str


def make_job(body: GenerationBody, prompts: list[list[int]], params: SamplingParams) -> Job:
    return Job(
        prompts=prompts,
        params=params,
        n=body.n,
        grammar=grammar.for_response_format(body.response_format),
        cache_salt=body.cache_salt,
        deadline_s=body.deadline_s,
        skip_special_tokens=body.skip_special_tokens,
        keep_stop_string=body.include_stop_str_in_output,
    )


async def answer(
    gateway: Gateway,
    model: Model,
    body: GenerationBody,
    job: Job,
    kind: Kind,
    writers: Sequence[WriteChoice],
) -> AsyncGenerator[bytes]:
    """Run `job`, yielding one JSON document or a stream of events."""
    head: dict[str, Any] = {
        "id": f"{kind.id_prefix}-{uuid.uuid4().hex}",
        "object": kind.chunk if body.stream else kind.whole,
        "created": int(time.time()),
        "model": body.model or gateway.settings.base_name,
        "adapter_version": model.version,
    }
    if body.stream_options.include_usage:
        head["usage"] = None  # in every chunk but the last

    def choice(index: int, completion: Completion) -> dict[str, Any]:
        written = writers[index](completion)
        written["index"] = index
        if body.return_token_ids:
            written["token_ids"] = completion.token_ids
        return written

    def write_events(news: list[tuple[int, Completion]]) -> bytes:
        return b"".join([event({**head, "choices": [choice(*each)]}) for each in news])

    def write_whole(results: list[Completion], usage: dict[str, Any]) -> bytes:
        # One at a time, since logprobs take ten times more memory as objects than as JSON.
        choices = [orjson.Fragment(orjson.dumps(choice(*each))) for each in enumerate(results)]
        return orjson.dumps({**head, "choices": choices, "usage": usage})

    # Spelling out logprobs can take long enough to stall the other streams.
    slow = job.params.logprobs is not None or job.params.prompt_logprobs is not None
    async with gateway.generate(model, job) as generation:
        if not body.stream:
            whole = await generation.results(), _usage(job, generation)
            yield await asyncio.to_thread(write_whole, *whole) if slow else write_whole(*whole)
            return
        async for news in generation.chunks():
            yield await asyncio.to_thread(write_events, news) if slow else write_events(news)
    usage = {**head, "choices": [], "usage": _usage(job, generation)}
    yield (event(usage) if body.stream_options.include_usage else b"") + b"data: [DONE]\n\n"


def _usage(job: Job, generation: Generation) -> dict[str, Any]:
    """A prompt counts once, however many sequences continue it."""
    prompt_tokens = sum(map(len, job.prompts))
    completion_tokens = sum(len(each.token_ids) for each in generation.transcripts)
    cached_tokens = sum(each.num_cached_tokens for each in generation.transcripts[:: job.n])
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
