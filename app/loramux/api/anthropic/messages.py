"""`POST /v1/messages` and its `count_tokens`: a reply's blocks as Anthropic's content blocks."""

import dataclasses
import uuid
from functools import partial

import orjson
from fastapi import APIRouter, Response

from loramux.api.anthropic.messages_body import MessagesBody, PromptBody
from loramux.api.blocks import Block, BlockStep, Json, answer_in_blocks
from loramux.api.caller import Call, takes
from loramux.api.replies import GeneratedResponse, json_response
from loramux.errors import ContextLengthError, LoramuxError
from loramux.gateway.chat import Chat

routes = APIRouter()

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_STOP_REASONS = {
    "turn": "end_turn",
    "calls": "tool_use",
    "stop_string": "stop_sequence",
    "length": "max_tokens",
    "abort": "pause_turn",  # as there, sending the reply back continues it
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"
"""Nothing checks it, but frameworks send back only the thinking that has one."""


@routes.post("/v1/messages", openapi_extra=takes(MessagesBody))
async def create_message(call: Call) -> Response:
    body = await call.read(MessagesBody)
    job = body.job(body.sampling_params(stop=body.stop_sequences))
    # `max_tokens` is required here, so clients send a large constant whatever the model.
    job = dataclasses.replace(job, may_fill_context=True)
    writer = partial(_MessageWriter, body.max_tokens)
    parts = answer_in_blocks(call, body, body.conversation(), job, writer, body.eager_tools)
    return GeneratedResponse(parts, body.stream, anthropic_error)


@routes.post("/v1/messages/count_tokens", openapi_extra=takes(PromptBody))
async def count_message_tokens(call: Call) -> Response:
    body = await call.read(PromptBody)
    async with call.open(body.model) as model:
        prompt = await call.gateway.encode_chat(model, body.conversation())
    return json_response({"input_tokens": len(prompt)})


def anthropic_error(error: LoramuxError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    cause: Json = {"type": kind, "message": error.message}
    if isinstance(error, ContextLengthError):  # clients match on these words
        cause["message"] = f"prompt is too long: {error.message}"
    if error.param == "thread":  # at this code the official tool runner goes on without one
        cause["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": cause}


class _MessageWriter:
    def __init__(self, max_tokens: int, chat: Chat) -> None:
        self._chat, self._max_tokens = chat, max_tokens
        self._head: Json = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": chat.generation.model.name,
            "adapter_version": chat.generation.model.version,
        }

    def whole(self, blocks: list[Block]) -> Json:
        content = [_content_block(block, block.text) for block in blocks]
        return self._head | {"content": content, **self._ending(), "usage": self._usage()}

    def start(self) -> list[Json]:
        begun: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = self._usage() | {"output_tokens": 0}
        return [{"type": "message_start", "message": self._head | begun | {"usage": usage}}]

    def step(self, step: BlockStep) -> list[Json]:
        block = step.block

        def event(name: str, **fields: object) -> Json:
            return {"type": f"content_block_{name}", "index": block.index, **fields}

        if step.change == "opened":
            return [event("start", content_block=_content_block(block, ""))]
        if step.change == "grew":
            kind, field = _DELTAS[block.kind]
            return [event("delta", delta={"type": kind, field: step.text})]
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": _SIGNATURE}
            return [event("delta", delta=signature), event("stop")]
        return [event("stop")]

    def end(self, blocks: list[Block]) -> list[Json]:
        last = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return [last, {"type": "message_stop"}]

    def fail(self, error: LoramuxError) -> Json:
        return anthropic_error(error)

    def _ending(self) -> Json:
        ending, (transcript,) = self._chat.ending(0), self._chat.generation.transcripts
        reason = _STOP_REASONS[ending]
        if ending == "length" and len(transcript.token_ids) < self._max_tokens:
            reason = "model_context_window_exceeded"
        met = transcript.met_stop_string if ending == "stop_string" else None
        return {"stop_reason": reason, "stop_sequence": met}

    def _usage(self) -> Json:
        counts = self._chat.generation.count_tokens()
        return {
            "input_tokens": counts.prompt - counts.cached,  # clients add the three up
            "cache_read_input_tokens": counts.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": counts.completion,
            "output_tokens_details": {"thinking_tokens": self._chat.count_reasoning_tokens()},
        }


def _content_block(block: Block, text: str) -> Json:
    match block.kind:
        case "reasoning":
            return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
        case "text":
            return {"type": "text", "text": text}
        case "call":  # the model's own JSON, whose numbers may be too long for orjson
            arguments = orjson.Fragment(text or "{}")
            return {"type": "tool_use", "id": block.call_id, "name": block.tool, "input": arguments}
