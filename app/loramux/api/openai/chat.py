"""`POST /v1/chat/completions`."""

import dataclasses
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Response

from loramux.api.caller import Call, Caller, takes
from loramux.api.openai import logprobs
from loramux.api.openai.bodies import ChatBody, Conversation, Tool
from loramux.api.openai.choices import Kind, answer, make_job
from loramux.api.replies import GeneratedResponse
from loramux.api.tools import CallReader, ToolUse, plan_tool_use, template_inputs
from loramux.gateway.gateway import Gateway
from loramux.gateway.generation import Model
from loramux.results import Completion
from loramux.text.tokenizer import Tokenizer

routes = APIRouter()

_KIND = Kind("chatcmpl", whole="chat.completion", chunk="chat.completion.chunk")


@routes.post("/v1/chat/completions", openapi_extra=takes(ChatBody))
async def create_chat_completion(call: Call) -> Response:
    body = await call.read(ChatBody)
    return GeneratedResponse(_chat(call, body), body.stream)


async def encode_conversation(
    gateway: Gateway, model: Model, conversation: Conversation, tools: Sequence[Tool]
) -> list[int]:
    template = model.tokenizer.choose_template(with_tools=bool(tools))
    messages, variables = template_inputs(conversation, tools, template)
    return await gateway.encode_chat(
        model, messages, variables, conversation.continue_final_message
    )


async def _chat(call: Caller, body: ChatBody) -> AsyncGenerator[bytes]:
    limit = body.max_completion_tokens
    params = body.sampling_params(
        max_tokens=body.max_tokens if limit is None else limit,
        logprobs=body.top_logprobs if body.logprobs else None,
    )
    async with call.open(body.model, body.deadline_s) as model:
        use = plan_tool_use(body, model.tokenizer.choose_template(with_tools=bool(body.tools)))
        prompt = await encode_conversation(call.gateway, model, body, body.tools if use else [])
        job = make_job(body, [prompt], params)
        if use:  # some formats open a call with a special token
            job = dataclasses.replace(job, grammar=use.grammar, skip_special_tokens=False)
        writers = [_MessageWriter(model.tokenizer, body, prompt, use) for _ in range(body.n)]
        async with aclosing(answer(call.gateway, model, body, job, _KIND, writers)) as parts:
            async for part in parts:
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
            if calls := self._reader.calls:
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
