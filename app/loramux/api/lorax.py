"""LoRAX's and TGI's `/generate` and `/generate_stream`, and `POST /`, which their clients call."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

import orjson
from fastapi import APIRouter, Response
from pydantic import Field

from loramux.api.body import Body, Reference, StopStrings
from loramux.api.caller import Call, Caller, takes
from loramux.api.replies import GeneratedResponse, event
from loramux.api.scored_tokens import Scored, scored_tokens, token_text
from loramux.errors import LoramuxError
from loramux.gateway.generation import Generation
from loramux.gateway.job import Job, Model
from loramux.results import TokenLogprobs
from loramux.sampling import SamplingParams
from loramux.text import grammar
from loramux.text.transcript import TextOptions

routes = APIRouter()


class JsonFormat(Body):
    type: Literal["json_object", "json_schema"]
    content: dict[str, Any] = Field({"type": "object"}, alias="schema")


class Parameters(Body):
    adapter_id: Reference = ""
    adapter_source: Literal["hub", "local", "s3"] = "hub"
    do_sample: bool = False
    max_new_tokens: Annotated[int, Field(ge=1)] | None = None
    ignore_eos_token: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int | None = None
    stop: StopStrings = Field(default=[])
    truncate: Annotated[int, Field(ge=1)] | None = None
    response_format: JsonFormat | None = None
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    return_k_alternatives: int = 0
    best_of: Literal[1] = 1
    watermark: Literal[False] = False

    @property
    def samples(self) -> bool:
        """These servers are greedy unless something says otherwise."""
        return self.temperature != 0 and (
            self.do_sample
            or self.temperature not in (None, 1)
            or bool(self.top_k)
            or self.top_p not in (None, 1)
        )


class GenerateBody(Body):
    inputs: str
    parameters: Parameters = Parameters()
    stream: bool = False


def lorax_error(error: LoramuxError) -> dict[str, Any]:
    kinds = {429: "overloaded", 500: "generation", 503: "generation"}
    return {"error": error.message, "error_type": kinds.get(error.status, "validation")}


@routes.post("/generate", openapi_extra=takes(GenerateBody))
async def generate(call: Call) -> Response:
    return _respond(call, await call.read(GenerateBody), stream=False)


@routes.post("/generate_stream", openapi_extra=takes(GenerateBody))
async def generate_stream(call: Call) -> Response:
    return _respond(call, await call.read(GenerateBody), stream=True)


@routes.post("/", openapi_extra=takes(GenerateBody))
async def generate_either_way(call: Call) -> Response:
    """The body's `stream` decides, and a whole answer comes in a list."""
    body = await call.read(GenerateBody)
    return _respond(call, body, body.stream, in_list=True)


def _respond(call: Caller, body: GenerateBody, stream: bool, in_list: bool = False) -> Response:
    return GeneratedResponse(_generate(call, body, stream, in_list), stream, lorax_error)


async def _generate(
    call: Caller, body: GenerateBody, stream: bool, in_list: bool
) -> AsyncGenerator[bytes]:
    options = body.parameters
    params = _sampling_params(options, with_logprobs=stream or options.details)
    name = options.adapter_id or None
    if name and name != call.gateway.settings.base_name:
        await call.gateway.admin.add_if_unknown(call.actor, name, source=name)
    async with call.open(name) as model:
        prompt = await call.gateway.encode(model, body.inputs)
        prompt = prompt[-options.truncate :] if options.truncate else prompt
        schema = options.response_format
        job = Job(
            prompts=[prompt],
            params=params,
            grammar=grammar.for_schema(schema.content) if schema else None,
            text=TextOptions(keep_stop_string=True),
        )
        async with call.gateway.generate(model, job) as generation:
            writer = _Writer(model, body, prompt, generation)
            if stream:
                async for [(_, chunk)] in generation.chunks():
                    scored = list(scored_tokens(chunk))
                    yield await asyncio.to_thread(writer.events, scored, bool(chunk.finish_reason))
            else:
                await generation.results()
                whole = await asyncio.to_thread(writer.whole)
                yield orjson.dumps([whole] if in_list else whole)


def _sampling_params(options: Parameters, with_logprobs: bool) -> SamplingParams:
    temperature = 1.0 if options.temperature is None else options.temperature
    return SamplingParams(
        max_tokens=options.max_new_tokens,
        temperature=temperature if options.samples else 0.0,
        top_k=options.top_k or 0,
        top_p=1.0 if options.top_p is None else options.top_p,
        min_p=0.0,
        repetition_penalty=options.repetition_penalty,
        frequency_penalty=options.frequency_penalty,
        presence_penalty=options.presence_penalty,
        seed=options.seed,
        stop=options.stop,
        ignore_eos=options.ignore_eos_token,
        logprobs=options.return_k_alternatives,
        prompt_logprobs=0 if options.decoder_input_details and with_logprobs else None,
    )


class _Writer:
    def __init__(
        self, model: Model, body: GenerateBody, prompt: list[int], generation: Generation
    ) -> None:
        self._model, self._body, self._prompt = model, body, prompt
        self._transcript, self._seed = generation.transcripts[0], generation.seeds[0]
        self._num_written = 0

    def whole(self) -> dict[str, Any]:
        content = {"generated_text": self._text(), "adapter_version": self._model.version}
        if not self._body.parameters.details:
            return content
        result = self._transcript.result()
        tokens = self._next_tokens(list(scored_tokens(result)), finished=True)
        prefill = [
            self._describe(token_id, entry and entry.logprob)
            for token_id, entry in zip(self._prompt, result.prompt_logprobs or [], strict=False)
        ]
        more = {"skipped_tokens": 0, "prefill": prefill, "tokens": tokens}
        return {**content, "details": self._details() | more}

    def events(self, scored: list[Scored], finished: bool) -> bytes:
        """One event for each token, as these clients expect."""
        tokens = self._next_tokens(scored, finished)
        if finished and not tokens:  # it ran out of room after a token that has been sent already
            text = "".join(self._transcript.pieces[self._num_written :])
            tokens = [{"id": -1, "text": text, "logprob": 0.0, "special": False, "skipped": False}]
        events: list[dict[str, Any]] = [
            {"token": token, "generated_text": None, "details": None} for token in tokens
        ]
        if finished:
            details = self._details() if self._body.parameters.details else None
            events[-1].update(generated_text=self._text(), details=details)
        return b"".join(map(event, events))

    def _text(self) -> str:
        prefix = self._body.inputs if self._body.parameters.return_full_text else ""
        return prefix + self._transcript.result().text

    def _details(self) -> dict[str, Any]:
        transcript, options = self._transcript, self._body.parameters
        reason = "length"
        if transcript.finish_reason == "stop":
            reason = "stop_sequence" if transcript.met_stop_string else "eos_token"
        return {
            "finish_reason": reason,
            "prompt_tokens": len(self._prompt),
            "generated_tokens": len(transcript.token_ids),
            "seed": self._seed if options.samples else None,
        }

    def _next_tokens(self, scored: list[Scored], finished: bool) -> list[dict[str, Any]]:
        first, self._num_written = self._num_written, self._num_written + len(scored)
        pieces = self._transcript.pieces[first : self._num_written]
        if finished and pieces:  # text that was held back may have come out after the last token
            pieces[-1] += "".join(self._transcript.pieces[self._num_written :])
        return [self._token(piece, *each) for piece, each in zip(pieces, scored, strict=True)]

    def _token(self, piece: str, token_id: int, entry: TokenLogprobs | None) -> dict[str, Any]:
        assert entry is not None
        token = self._describe(token_id, entry.logprob)
        special = token_id in self._model.tokenizer.require_vocabulary().special_ids
        if piece or not special:  # so that the texts add up to `generated_text`
            token["text"], special = piece, False
        if entry.top:
            token["alternative_tokens"] = [self._describe(*each) for each in entry.top.items()]
        return token | {"special": special, "skipped": False}

    def _describe(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        text = token_text(self._model.tokenizer, token_id)
        return {"id": token_id, "text": text, "logprob": logprob}
