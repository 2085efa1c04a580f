"""`POST /v1/chat/completions`. `_chat` is the whole way from a body to its reply."""

from collections.abc import AsyncGenerator
from typing import Any

from fastapi import APIRouter, Response

from loramux.api.caller import Call, Caller, takes
from loramux.api.openai import logprobs
from loramux.api.openai.chat_body import ChatBody
from loramux.api.openai.choices import Kind, write_reply
from loramux.api.replies import GeneratedResponse
from loramux.results import Completion
from loramux.text.conversation import plan_reply
from loramux.text.tokenizer import Tokenizer
from loramux.text.tool_calls import CallReader, ToolUse

routes = APIRouter()

_KIND = Kind("chatcmpl", whole="chat.completion", chunk="chat.completion.chunk")


@routes.post("/v1/chat/completions", openapi_extra=takes(ChatBody))
async def create_chat_completion(call: Call) -> Response:
    body = await call.read(ChatBody)
    return GeneratedResponse(_chat(call, body), body.stream)


async def _chat(call: Caller, body: ChatBody) -> AsyncGenerator[bytes]:
    conversation, params, text = body.conversation(), body.chat_params(), body.text_options
    async with call.open(body.model, body.deadline_s) as model:
        plan = plan_reply(conversation, model.tokenizer)
        prompt = await call.gateway.encode_chat(model, conversation)
        job = body.job([prompt], params, plan.grammar, plan.keeping_markers(text))
        async with call.gateway.generate(model, job) as generation:
            writers = [
                _MessageWriter(model.tokenizer, body, prompt, plan.tool_use) for _ in range(body.n)
            ]
            async for part in write_reply(call, body, generation, _KIND, writers):
                yield part


class _MessageWriter:
    def __init__(
        self, tokenizer: Tokenizer, body: ChatBody, prompt: list[int], use: ToolUse | None
    ) -> None:
        self._tokenizer, self._body, self._prompt = tokenizer, body, prompt
        self._reader = CallReader(use) if use else None
        self._is_first = True

    def __call__(self, completion: Completion) -> dict[str, Any]:
        message: dict[str, Any] = {"content": completion.text}
        choice: dict[str, Any] = {
            "delta" if self._body.stream else "message": message,
            "logprobs": None,
            "finish_reason": completion.finish_reason,
        }
        if self._is_first:
            message.update(role="assistant", refusal=None)
            self._is_first = False
        if self._reader:
            last = completion.finish_reason is not None
            message["content"] = self._reader.feed(completion.text, last)
            calls: list[dict[str, Any]] = [
                {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}
                for call_id, name, text in self._reader.calls
            ]
            if calls:
                if self._body.stream:
                    calls = [{"index": index, **call} for index, call in enumerate(calls)]
                message.update(content=message["content"] or None, tool_calls=calls)
                if completion.finish_reason == "stop":
                    choice["finish_reason"] = "tool_calls"
        if self._body.logprobs:
            choice["logprobs"] = logprobs.for_chat(self._tokenizer, completion)
        if completion.prompt_logprobs:
            choice["prompt_logprobs"] = logprobs.for_prompt(
                self._tokenizer, self._prompt, completion.prompt_logprobs
            )
        return choice
