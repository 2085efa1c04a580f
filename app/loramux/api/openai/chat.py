"""`POST /v1/chat/completions`. `_chat` is the whole way from a body to its reply."""

from collections.abc import AsyncGenerator

from fastapi import APIRouter, Response

from loramux.api.caller import Call, Caller, takes
from loramux.api.openai.chat_body import ChatBody
from loramux.api.openai.chat_choice import MessageWriter
from loramux.api.openai.choices import Kind, write_reply
from loramux.api.replies import GeneratedResponse

routes = APIRouter()

_KIND = Kind("chatcmpl", whole="chat.completion", chunk="chat.completion.chunk")


@routes.post("/v1/chat/completions", openapi_extra=takes(ChatBody))
async def create_chat_completion(call: Call) -> Response:
    body = await call.read(ChatBody)
    return GeneratedResponse(_chat(call, body), body.stream)


async def _chat(call: Caller, body: ChatBody) -> AsyncGenerator[bytes]:
    conversation, job = body.conversation(), body.job(body.chat_params())
    async with (
        body.open(call) as model,
        call.gateway.chat(model, conversation, job) as chat,
    ):
        writers = [MessageWriter(body, chat, index) for index in range(body.n)]
        async for part in write_reply(call, body, chat.generation, _KIND, writers, chat):
            yield part
