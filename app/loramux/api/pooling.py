"""OpenAI's `/v1/embeddings`, and vLLM's `/classify`, `/score` and `/rerank`."""

import asyncio
import base64
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
import orjson
from fastapi import APIRouter, Response
from pydantic import Field, StrictInt, model_validator

from loramux.adapters.tasks import Pooling
from loramux.api.body import Body, Items, Reference
from loramux.api.caller import Call, Caller, takes
from loramux.api.job_body import CacheSalt, Priority, Truncation
from loramux.api.openai.chat_messages import Message, for_template
from loramux.api.replies import GeneratedResponse
from loramux.engine.messages import NO_TOKENS
from loramux.errors import RequestError
from loramux.gateway import limits
from loramux.gateway.job import Job, Model
from loramux.text.conversation import Conversation
from loramux.text.pooling import Input, Pair

routes = APIRouter()

Texts = str | Annotated[Items[str], Field(min_length=1, max_length=limits.MAX_SEQUENCES)]


class PoolingBody(Body):
    model: Reference | None = None
    truncate_prompt_tokens: Truncation | None = None
    use_activation: bool = True
    user: str | None = None
    cache_salt: CacheSalt = ""
    priority: Priority = 0

    def job(self) -> Job:
        return Job(
            params=NO_TOKENS,
            cache_salt=self.cache_salt,
            priority=self.priority,
            max_prompt_tokens=self.truncate_prompt_tokens,
        )


class ClassifyBody(PoolingBody):
    input: Items[StrictInt] | str | Items[str] | Items[Items[StrictInt]] | None = None
    messages: Items[Message] = Field([], max_length=limits.MAX_MESSAGES)
    add_generation_prompt: bool = False

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.input is None) == (not self.messages):
            raise ValueError("give either input or messages")
        return self

    async def list_inputs(self, call: Caller, model: Model) -> list[Input]:
        given: Any = self.input
        if given is None:
            chat = Conversation(
                messages=for_template(self.messages),
                add_generation_prompt=self.add_generation_prompt,
            )
            return [await call.gateway.encode_chat(model, chat)]
        return [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given


class EmbeddingBody(ClassifyBody):
    use_activation: Literal[True] = True  # vectors are always normalised
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    pooling: Pooling | None = None
    prompt_name: Reference | None = None

    def write_vector(self, whole: list[float]) -> object:
        vector = np.array(whole, "<f4")
        if self.dimensions:
            if self.dimensions > len(whole):
                raise RequestError(f"This model's vectors have {len(whole)} numbers", "dimensions")
            vector = vector[: self.dimensions]
            vector /= np.linalg.norm(vector) or 1
        return vector if self.encoding_format == "float" else base64.b64encode(vector.data).decode()


class ScoreBody(PoolingBody):
    queries: Texts | None = None
    documents: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None

    def list_pairs(self) -> list[Pair]:
        sides = []
        for new, old in ((self.queries, self.text_1), (self.documents, self.text_2)):
            if (new is None) == (old is None):
                raise RequestError("Give queries and documents, or text_1 and text_2")
            given = old if new is None else new
            sides.append([given] if isinstance(given, str) else list(given or ()))
        queries, documents = sides
        if len(queries) not in (1, len(documents)):
            message = f"Give one query, or one for each of the {len(documents)} documents"
            raise RequestError(message, "queries")
        return list(zip(queries * (len(documents) // len(queries)), documents, strict=True))


class RerankBody(PoolingBody):
    query: str
    documents: Items[str] = Field(min_length=1, max_length=limits.MAX_SEQUENCES)
    top_n: int = Field(0, ge=0, description="0 is all")
    return_documents: bool = True


_Body = TypeVar("_Body", bound=PoolingBody)
_Answer = Callable[[Caller, Model, _Body], Awaitable[dict[str, Any]]]


@routes.post("/v1/embeddings", openapi_extra=takes(EmbeddingBody))
async def create_embeddings(call: Call) -> Response:
    return _respond(call, await call.read(EmbeddingBody), "embd", _embed)


@routes.post("/classify", openapi_extra=takes(ClassifyBody))
async def classify(call: Call) -> Response:
    return _respond(call, await call.read(ClassifyBody), "classify", _classify)


@routes.post("/score", openapi_extra=takes(ScoreBody))
@routes.post("/v1/score", openapi_extra=takes(ScoreBody))
async def score(call: Call) -> Response:
    return _respond(call, await call.read(ScoreBody), "score", _score)


@routes.post("/rerank", openapi_extra=takes(RerankBody))
@routes.post("/v1/rerank", openapi_extra=takes(RerankBody))
@routes.post("/v2/rerank", openapi_extra=takes(RerankBody))
async def rerank(call: Call) -> Response:
    return _respond(call, await call.read(RerankBody), "rerank", _rerank)


def _respond(call: Caller, body: _Body, id_prefix: str, answer: _Answer[_Body]) -> Response:
    """As a generated response, so that the work stops if the client leaves."""

    async def write() -> AsyncGenerator[bytes]:
        async with call.open(body.model, user=body.user) as model:
            content = await answer(call, model, body)
            num_tokens = model.record.count_tokens().prompt
            content |= {
                "id": f"{id_prefix}-{uuid.uuid4().hex}",
                "created": int(time.time()),
                "model": model.name,
                "adapter_version": model.version,
                "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
            }
        yield await asyncio.to_thread(orjson.dumps, content, option=orjson.OPT_SERIALIZE_NUMPY)

    return GeneratedResponse(write(), stream=False)


def _listing(items: list[dict[str, Any]]) -> dict[str, Any]:
    return {"object": "list", "data": [{"index": i, **item} for i, item in enumerate(items)]}


async def _embed(call: Caller, model: Model, body: EmbeddingBody) -> dict[str, Any]:
    inputs = await body.list_inputs(call, model)
    results = await call.gateway.pooler.embed(
        model, inputs, body.job(), body.pooling, body.prompt_name
    )
    vectors = await asyncio.to_thread(lambda: [body.write_vector(each.vector) for each in results])
    return _listing([{"object": "embedding", "embedding": vector} for vector in vectors])


async def _classify(call: Caller, model: Model, body: ClassifyBody) -> dict[str, Any]:
    verdicts = await call.gateway.pooler.classify(
        model, await body.list_inputs(call, model), body.job()
    )
    items = [
        {
            "label": each.label,
            "probs": each.probs if body.use_activation else each.logits,
            "num_classes": len(each.logits),
        }
        for each in verdicts
    ]
    return _listing(items)


async def _score(call: Caller, model: Model, body: ScoreBody) -> dict[str, Any]:
    scores = await call.gateway.pooler.score(
        model, body.list_pairs(), body.job(), body.use_activation
    )
    return _listing([{"object": "score", "score": each} for each in scores])


async def _rerank(call: Caller, model: Model, body: RerankBody) -> dict[str, Any]:
    pairs = [(body.query, document) for document in body.documents]
    scores = await call.gateway.pooler.score(model, pairs, body.job(), body.use_activation)
    results = []
    for index in sorted(range(len(scores)), key=lambda i: -scores[i])[: body.top_n or None]:
        shown = {"document": {"text": body.documents[index]}} if body.return_documents else {}
        results.append({"index": index, "relevance_score": scores[index], **shown})
    return {"results": results}
