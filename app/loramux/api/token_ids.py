"""`POST /inference/v1/generate`: vLLM's route for trainers, with token ids in and out."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator
from typing import Any, Literal

import orjson
from fastapi import APIRouter, Response
from pydantic import StrictInt

from loramux.api.body import Body, Items, Reference
from loramux.api.caller import Call, Caller, takes
from loramux.api.job_body import CacheSalt, Priority, RequestId, SequenceFields
from loramux.api.openai import logprobs
from loramux.api.openai.choices import write_usage
from loramux.api.replies import GeneratedResponse
from loramux.api.scored_tokens import scored_tokens
from loramux.gateway.generation import Generation
from loramux.gateway.job import Job
from loramux.results import Completion
from loramux.text.transcript import TextOptions

routes = APIRouter()


class TokenSampling(SequenceFields):
    logprobs: int | None = None

    # Taken and not used: the reply has token ids and all of its choices, and no text or experts.
    return_token_ids: bool = True
    routed_experts_prompt_start: int = 0
    detokenize: bool = True
    spaces_between_special_tokens: bool = True
    output_kind: int = 0


class TokensBody(Body):
    model: Reference | None = None
    token_ids: Items[StrictInt]
    sampling_params: TokenSampling
    cache_salt: CacheSalt = ""
    priority: Priority = 0
    request_id: RequestId | None = None
    stream: Literal[False] = False


@routes.post("/inference/v1/generate", openapi_extra=takes(TokensBody))
async def generate_tokens(call: Call) -> Response:
    return GeneratedResponse(_generate(call, await call.read(TokensBody)), stream=False)


async def _generate(call: Caller, body: TokensBody) -> AsyncGenerator[bytes]:
    sampling = body.sampling_params
    job = Job(
        prompts=[body.token_ids],
        params=sampling.sampling_params(),
        n=sampling.n,
        cache_salt=body.cache_salt,
        priority=body.priority,
        text=TextOptions(skip_special_tokens=sampling.skip_special_tokens),  # for stop strings
    )
    async with (
        call.open(body.model, request_id=body.request_id) as model,
        call.gateway.generate(model, job) as generation,
    ):
        head = {
            "request_id": body.request_id or uuid.uuid4().hex,
            "created": int(time.time()),
            "model": model.name,
            "adapter_version": model.version,
        }
        yield await asyncio.to_thread(_write, head, generation, await generation.results())


def _write(head: dict[str, Any], generation: Generation, results: list[Completion]) -> bytes:
    # One at a time, since logprobs take ten times more memory as objects than as JSON.
    choices = [orjson.Fragment(orjson.dumps(_choice(*each))) for each in enumerate(results)]
    (prompt,), scores = generation.job.prompts, results[0].prompt_logprobs
    of_prompt = scores and logprobs.for_prompt(generation.model.tokenizer, prompt, scores)
    usage = write_usage(generation.count_tokens())
    return orjson.dumps(head | {"choices": choices, "prompt_logprobs": of_prompt, "usage": usage})


def _choice(index: int, completion: Completion) -> dict[str, Any]:
    return {
        "index": index,
        "token_ids": completion.token_ids,
        "finish_reason": completion.finish_reason,
        "logprobs": None if completion.logprobs is None else {"content": _content(completion)},
    }


def _content(completion: Completion) -> list[dict[str, Any]]:
    return [
        _scored(token_id, entry.logprob)
        | {"top_logprobs": [_scored(*alternative) for alternative in entry.top.items()]}
        for token_id, entry in scored_tokens(completion)
        if entry
    ]


def _scored(token_id: int, logprob: float) -> dict[str, Any]:
    """vLLM wrote `token` until its 0.32, and `token_id` since. Clients read one or the other."""
    logprob = max(logprob, logprobs.LEAST_LOGPROB)
    return {"token": f"token_id:{token_id}", "token_id": token_id, "logprob": logprob}
