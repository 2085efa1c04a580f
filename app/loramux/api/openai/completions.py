"""`POST /v1/completions`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Response

from loramux.api.caller import Call, Caller, takes
from loramux.api.openai import logprobs
from loramux.api.openai.bodies import CompletionBody
from loramux.api.openai.choices import Kind, answer, make_job
from loramux.api.replies import GeneratedResponse
from loramux.errors import RequestError
from loramux.results import Completion
from loramux.text.tokenizer import Tokenizer

routes = APIRouter()

_KIND = Kind("cmpl", whole="text_completion", chunk="text_completion")


@routes.post("/v1/completions", openapi_extra=takes(CompletionBody))
async def create_completion(call: Call) -> Response:
    body = await call.read(CompletionBody)
    return GeneratedResponse(_complete(call, body), body.stream)


async def _complete(call: Caller, body: CompletionBody) -> AsyncGenerator[bytes]:
    params = body.sampling_params()
    if body.echo and body.logprobs is not None:
        if body.prompt_logprobs not in (None, body.logprobs):
            raise RequestError("With echo, prompt_logprobs must equal logprobs", "prompt_logprobs")
        params = body.sampling_params(prompt_logprobs=body.logprobs)
    async with call.open(body.model, body.deadline_s) as model:
        # One by one: a large batch neither takes every thread, nor goes on past a bad prompt.
        prompts = []
        for given in body.prompts:
            prompts.append(await call.gateway.encode(model, given, body.add_special_tokens))
            model.check_fits(prompts[-1])
        writers = [
            _TextWriter(model.tokenizer, body, given, prompt)
            for given, prompt in zip(body.prompts, prompts, strict=True)
            for _ in range(body.n)
        ]
        job = make_job(body, prompts, params)
        async with aclosing(answer(call.gateway, model, body, job, _KIND, writers)) as parts:
            async for part in parts:
                yield part


class _TextWriter:
    def __init__(
        self, tokenizer: Tokenizer, body: CompletionBody, given: str | list[int], prompt: list[int]
    ) -> None:
        self._tokenizer, self._body, self._given, self._prompt = tokenizer, body, given, prompt
        self._is_first = True
        self._offset = len(given) if isinstance(given, str) and not body.echo else 0

    def __call__(self, completion: Completion) -> dict[str, Any]:
        choice: dict[str, Any] = {
            "text": completion.text,
            "logprobs": None,
            "finish_reason": completion.finish_reason,
        }
        echo, self._is_first = self._is_first and self._body.echo, False
        if echo:
            choice["text"] = self._prompt_text() + completion.text
        prompt_logprobs = completion.prompt_logprobs or []
        if self._body.logprobs is not None:
            scored = [*zip(self._prompt, prompt_logprobs, strict=True)] if echo else []
            scored += logprobs.scored_tokens(completion)
            choice["logprobs"], self._offset = logprobs.for_completions(
                self._tokenizer, scored, self._offset
            )
        if prompt_logprobs and self._body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = logprobs.for_prompt(
                self._tokenizer, self._prompt, prompt_logprobs
            )
        return choice

    def _prompt_text(self) -> str:
        if isinstance(self._given, str):
            return self._given
        return self._tokenizer.decode(self._given) if self._tokenizer.vocabulary else ""
