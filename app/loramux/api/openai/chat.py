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
    conversation, params, text = body.conversation(), body.chat_params(), body.text_options
    async with call.open(body.model, body.deadline_s) as model:
        plan = await call.gateway.plan_chat(model, conversation)
        prompt = await call.gateway.encode(model, plan.prompt, add_special_tokens=False)
        job = body.job([prompt], params, plan.grammar, plan.keeping_markers(text))
        async with call.gateway.generate(model, job) as generation:
            writers = [
                MessageWriter(model.tokenizer, body, prompt, plan.new_reader(), transcript)
                for transcript in generation.transcripts
            ]

            def count_reasoning() -> int:
                return sum(writer.count_reasoning_tokens() for writer in writers)

            async for part in write_reply(call, body, generation, _KIND, writers, count_reasoning):
                yield part
