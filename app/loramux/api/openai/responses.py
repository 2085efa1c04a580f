"""`POST /v1/responses`: a reply's blocks as output items. Nothing is stored."""

import itertools
import time
import uuid
from functools import partial
from typing import NamedTuple

import orjson
from fastapi import APIRouter, Response

from loramux.api.blocks import Block, BlockStep, Json, answer_in_blocks
from loramux.api.caller import Call, takes
from loramux.api.openai.responses_body import ResponsesBody
from loramux.api.replies import GeneratedResponse, dump_users_json, openai_error
from loramux.errors import LoramuxError
from loramux.gateway.chat import Chat

routes = APIRouter()

_ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
    "truncation",
}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class _PartKind(NamedTuple):
    """A place in an item for its text, and the names of the events that fill it."""

    type: str
    field: str
    part_event: str
    text_event: str

    def part(self, text: str) -> Json:
        notes: Json = {"annotations": [], "logprobs": []} if self is _TEXT else {}
        return {"type": self.type, "text": text, **notes}


_TEXT = _PartKind("output_text", "content", "content_part", "output_text")
_REASONING = _PartKind("reasoning_text", "content", "content_part", "reasoning_text")
_SUMMARY = _PartKind("summary_text", "summary", "reasoning_summary_part", "reasoning_summary_text")


@routes.post("/v1/responses", openapi_extra=takes(ResponsesBody))
async def create_response(call: Call) -> Response:
    body = await call.read(ResponsesBody)
    job = body.job(body.sampling_params(max_tokens=body.max_output_tokens))
    writer, every_tool = partial(_ResponseWriter, body), {tool.name for tool in body.tools}
    parts = answer_in_blocks(call, body, body.conversation(), job, writer, every_tool)
    return GeneratedResponse(parts, body.stream)


class _ResponseWriter:
    def __init__(self, body: ResponsesBody, chat: Chat) -> None:
        self._chat, self._id = chat, uuid.uuid4().hex
        self._has_summary = bool(body.reasoning.summary or body.reasoning.generate_summary)
        self._sequence_numbers = itertools.count()
        echoed = body.model_dump(include=_ECHOED, by_alias=True)
        self._begun: Json = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": chat.generation.model.name,
            "adapter_version": chat.generation.model.version,
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "store": False,
            **{name: orjson.Fragment(dump_users_json(value)) for name, value in echoed.items()},
        }

    def whole(self, blocks: list[Block]) -> Json:
        output = [self._item(block, block.text) for block in blocks]
        response = self._begun | {"output": output, "usage": self._usage()}
        if (ending := self._chat.ending(0)) in ("length", "abort"):
            reason = {"reason": "max_output_tokens" if ending == "length" else None}
            return response | {"status": "incomplete", "incomplete_details": reason}
        return response | {"status": "completed", "completed_at": int(time.time())}

    def start(self) -> list[Json]:
        return [self._event(name, response=self._begun) for name in ("created", "in_progress")]

    def step(self, step: BlockStep) -> list[Json]:
        block, events = step.block, []
        if step.change == "opened":
            item = self._item(block, None) | {"status": "in_progress"}
            events.append(self._event("output_item.added", output_index=block.index, item=item))
        place = {"output_index": block.index, "item_id": self._item_id(block)}
        if block.kind != "call":
            for kind in self._part_kinds(block):
                events += self._step_part(step, kind, place)
        elif step.change == "grew":
            events.append(self._event("function_call_arguments.delta", **place, delta=step.text))
        elif step.change == "closed":
            call = {"name": block.tool, "arguments": block.text}
            events.append(self._event("function_call_arguments.done", **place, **call))
        if step.change == "closed":
            item = self._item(block, block.text)
            events.append(self._event("output_item.done", output_index=block.index, item=item))
        return events

    def end(self, blocks: list[Block]) -> list[Json]:
        response = self.whole(blocks)
        return [self._event(response["status"], response=response)]

    def fail(self, error: LoramuxError) -> Json:
        """The official client raises for the field `error`, and others wait for `failed`."""
        cause = {"code": "server_error", "message": error.message}
        failed = self._event("failed", response=self._begun | {"status": "failed", "error": cause})
        return failed | openai_error(error)

    def _event(self, name: str, /, **fields: object) -> Json:
        number = next(self._sequence_numbers)
        return {"type": f"response.{name}", "sequence_number": number, **fields}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _part_kinds(self, block: Block) -> list[_PartKind]:
        if block.kind == "text":
            return [_TEXT]
        return [_REASONING, _SUMMARY] if self._has_summary else [_REASONING]

    def _step_part(self, step: BlockStep, kind: _PartKind, item_place: Json) -> list[Json]:
        place = item_place | {f"{kind.field}_index": 0}
        logprobs: Json = {"logprobs": []} if kind is _TEXT else {}
        if step.change == "opened":
            return [self._event(f"{kind.part_event}.added", **place, part=kind.part(""))]
        if step.change == "grew":
            return [self._event(f"{kind.text_event}.delta", **place, delta=step.text, **logprobs)]
        text = step.block.text
        return [
            self._event(f"{kind.text_event}.done", **place, text=text, **logprobs),
            self._event(f"{kind.part_event}.done", **place, part=kind.part(text)),
        ]

    def _item(self, block: Block, text: str | None) -> Json:
        """Without `text`, as it is before its first part."""
        status = "completed" if block.is_whole else "incomplete"
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.tool, "arguments": text or ""}
            return {"type": "function_call", **item, **call}
        for kind in self._part_kinds(block):
            item[kind.field] = [] if text is None else [kind.part(text)]
        if block.kind == "reasoning":
            return {"type": "reasoning", "summary": [], **item}
        return {"type": "message", "role": "assistant", **item}

    def _usage(self) -> Json:
        counts = self._chat.generation.count_tokens()
        return {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.completion,
            "output_tokens_details": {"reasoning_tokens": self._chat.count_reasoning_tokens()},
            "total_tokens": counts.prompt + counts.completion,
        }
