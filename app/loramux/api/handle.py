"""The requests of the Ray handle, which act as an admin within the limits of HTTP."""

import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, Self

from pydantic import Field, model_validator

from loramux.actor import Actor
from loramux.adapters.tasks import Pooling
from loramux.api.body import Body
from loramux.api.caller import parse
from loramux.api.job_body import CacheSalt, check_num_sequences
from loramux.engine.messages import NO_TOKENS
from loramux.gateway import limits
from loramux.gateway.gateway import Gateway
from loramux.gateway.generation import Generation
from loramux.gateway.job import Job
from loramux.gateway.record import RequestRecord
from loramux.results import Classification, TextEmbedding
from loramux.sampling import SamplingParams


class HandleOptions(Body):
    n: int = Field(1, ge=1, le=limits.MAX_N)
    num_prompts: int
    cache_salt: CacheSalt = ""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        check_num_sequences(self.num_prompts * self.n)
        return self


class HandleRequests:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    @contextlib.asynccontextmanager
    async def generate(
        self,
        adapter: str | None,
        sampling: Mapping[str, Any],
        cache_salt: str,
        n: int | None = None,
        prompts: Sequence[Any] = (),
        conversations: Sequence[Sequence[Mapping[str, Any]]] = (),
    ) -> AsyncIterator[Generation]:
        gateway, params = self._gateway, SamplingParams(**sampling)
        given = {"n": n, "cache_salt": cache_salt, "num_prompts": len(prompts or conversations)}
        options = parse(HandleOptions, given)
        async with gateway.open(RequestRecord(Actor(), adapter)) as model:
            encoded = [await gateway.encode(model, each) for each in prompts]
            encoded += [await gateway.encode_messages(model, each) for each in conversations]
            job = Job(prompts=encoded, params=params, n=options.n, cache_salt=options.cache_salt)
            async with gateway.generate(model, job) as generation:
                yield generation

    async def classify(self, adapter: str, prompts: Sequence[Any]) -> list[Classification]:
        async with self._gateway.open(RequestRecord(Actor(), adapter)) as model:
            return await self._gateway.pooler.classify(model, prompts, Job(params=NO_TOKENS))

    async def embed(
        self,
        adapter: str | None,
        prompts: Sequence[Any],
        pooling: Pooling | None,
        prompt_name: str | None,
    ) -> list[TextEmbedding]:
        async with self._gateway.open(RequestRecord(Actor(), adapter)) as model:
            job = Job(params=NO_TOKENS)
            return await self._gateway.pooler.embed(model, prompts, job, pooling, prompt_name)
