"""`POST /tokenize` and `/detokenize`, as in vLLM."""

import asyncio
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import Field, StrictInt

from loramux.api.body import Body, Items, Reference
from loramux.api.caller import Call, takes
from loramux.api.openai.chat_body import TemplateFields
from loramux.api.openai.chat_messages import Message
from loramux.api.replies import json_response
from loramux.errors import RequestError
from loramux.gateway import limits

routes = APIRouter()


class TokenizeBody(TemplateFields):
    model: Reference | None = None
    prompt: str | None = None
    messages: Items[Message] = Field([], max_length=limits.MAX_MESSAGES)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: Reference | None = None
    tokens: Items[Annotated[StrictInt, Field(ge=0, lt=2**32)]]


@routes.post("/tokenize", openapi_extra=takes(TokenizeBody))
async def tokenize(call: Call) -> Response:
    body = await call.read(TokenizeBody)
    if (body.prompt is None) == (not body.messages):
        raise RequestError("Give either `prompt` or `messages`")
    async with call.open(body.model) as model:
        backend = model.tokenizer.require_vocabulary().backend
        if body.prompt is None:
            chat = replace(body.conversation(), add_special_tokens=bool(body.add_special_tokens))
            tokens = await call.gateway.encode_chat(model, chat)
        else:
            add_special_tokens = body.add_special_tokens is not False
            tokens = await call.gateway.encode(model, body.prompt, add_special_tokens)
    spelled = None
    if body.return_token_strs:
        spelled = await asyncio.to_thread(lambda: [backend.id_to_token(each) for each in tokens])
    content = {"count": len(tokens), "max_model_len": model.max_model_len, "tokens": tokens}
    return json_response(content | {"token_strs": spelled})


@routes.post("/detokenize", openapi_extra=takes(DetokenizeBody))
async def detokenize(call: Call) -> dict[str, str]:
    body = await call.read(DetokenizeBody)
    async with call.open(body.model) as model:
        backend = model.tokenizer.require_vocabulary().backend
        if len(body.tokens) > model.max_model_len * limits.MAX_CHARACTERS_PER_TOKEN:
            raise RequestError("There are far more tokens than the context holds", "tokens")
        for token_id in set(body.tokens):
            if backend.id_to_token(token_id) is None:
                raise RequestError(f"The vocabulary has no token {token_id}", "tokens")
        return {"prompt": await asyncio.to_thread(model.tokenizer.decode, body.tokens)}
