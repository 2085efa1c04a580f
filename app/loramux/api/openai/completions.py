"""`POST /v1/completions`."""

import dataclasses
from collections.abc import AsyncGenerator
from itertools import zip_longest
from typing import Any, Literal, NamedTuple, Self

from fastapi import APIRouter, Response
from pydantic import (
    StrictInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from loramux.api.body import Items
from loramux.api.caller import Call, Caller, takes
from loramux.api.job_body import check_num_sequences
from loramux.api.openai import logprobs
from loramux.api.openai.bodies import GenerationBody, LogprobCount
from loramux.api.openai.choices import Kind, write_reply
from loramux.api.replies import GeneratedResponse
from loramux.api.scored_tokens import scored_tokens
from loramux.errors import RequestError
from loramux.results import Completion
from loramux.text import grammar
from loramux.text.detokenizer import locate_decoded
from loramux.text.tokenizer import Tokenizer
from loramux.text.transcript import Transcript

routes = APIRouter()

_KIND = Kind("cmpl", whole="text_completion", chunk="text_completion")


class CompletionBody(GenerationBody):
    prompt: Items[StrictInt] | str | Items[str] | Items[Items[StrictInt]]
    max_tokens: int | None = 16
    echo: bool = False
    logprobs: LogprobCount | None = None
    add_special_tokens: bool = True
    best_of: int | None = None
    suffix: Literal[""] = ""

    @property
    def prompts(self) -> list[Any]:
        """Each is text or token ids."""
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if single else list(self.prompt)

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _explain_prompt(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("must be text, token ids, or a list of one of those") from None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.best_of not in (None, self.n):
            raise ValueError("best_of is not supported, unless it equals n")
        check_num_sequences(len(self.prompts) * self.n)
        return self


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
    job = body.job(params)
    text = dataclasses.replace(job.text, with_offsets=body.logprobs is not None)
    schema = body.response_schema
    async with body.open(call) as model:
        # One by one: a large batch neither takes every thread, nor goes on past a bad prompt.
        prompts = []
        for given in body.prompts:
            token_ids = await call.gateway.encode(model, given, body.add_special_tokens)
            kept = job.truncate(token_ids, model.max_model_len)
            model.check_fits(kept, params)
            is_text = isinstance(given, str) and len(kept) == len(token_ids)
            prompts.append(_Prompt(given if is_text else None, kept))
        constraint = None if schema is None else grammar.for_schema(schema)
        encoded = [prompt.token_ids for prompt in prompts]
        job = dataclasses.replace(job, prompts=encoded, grammar=constraint, text=text)
        async with call.gateway.generate(model, job) as generation:
            writers = [
                _TextWriter(model.tokenizer, body, prompts[index // body.n], transcript)
                for index, transcript in enumerate(generation.transcripts)
            ]
            async for part in write_reply(call, body, generation, _KIND, writers):
                yield part


class _Prompt(NamedTuple):
    text: str | None
    """None if it came as token ids, or was truncated."""
    token_ids: list[int]


class _TextWriter:
    """Offsets count from the start of the prompt's text, where it has one or is echoed."""

    def __init__(
        self, tokenizer: Tokenizer, body: CompletionBody, prompt: _Prompt, transcript: Transcript
    ) -> None:
        self._tokenizer, self._body = tokenizer, body
        self._prompt, self._transcript = prompt, transcript
        self._is_first = True
        self._prompt_length = len(prompt.text or "")
        self._num_written = 0

    def __call__(self, completion: Completion) -> dict[str, Any]:
        choice: dict[str, Any] = {
            "text": completion.text,
            "logprobs": None,
            "finish_reason": completion.finish_reason,
        }
        if self._is_first and self._body.return_token_ids:
            choice["prompt_token_ids"] = self._prompt.token_ids
        echo, self._is_first = self._is_first and self._body.echo, False
        prompt_logprobs = completion.prompt_logprobs or []
        offsets: list[int] = []
        if echo:
            prompt_text, offsets = self._echo()
            choice["text"], self._prompt_length = prompt_text + completion.text, len(prompt_text)
        if self._body.logprobs is not None:
            # A pause may abort a sequence before its prompt has been scored.
            scored = [*zip_longest(self._prompt.token_ids, prompt_logprobs)] if echo else []
            scored += scored_tokens(completion)
            first = self._num_written
            self._num_written += len(completion.token_ids)
            own = self._transcript.offsets[first : self._num_written]
            offsets += [self._prompt_length + offset for offset in own]
            choice["logprobs"] = logprobs.for_completions(
                self._tokenizer, scored, offsets, self._body.return_tokens_as_token_ids
            )
        if prompt_logprobs and self._body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = logprobs.for_prompt(
                self._tokenizer, self._prompt.token_ids, prompt_logprobs
            )
        return choice

    def _echo(self) -> tuple[str, list[int]]:
        """The prompt's text, and with logprobs, where each of its tokens begins."""
        (text, token_ids), vocabulary = self._prompt, self._tokenizer.vocabulary
        if vocabulary is None:
            return "", [0] * len(token_ids)
        if self._body.logprobs is None:
            return vocabulary.decode(token_ids) if text is None else text, []
        if text is None:
            return locate_decoded(vocabulary, token_ids)
        return text, self._tokenizer.locate_tokens(text, self._body.add_special_tokens)
