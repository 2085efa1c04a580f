"""The ingress deployment: the HTTP application, and the methods of the application's handle."""

from __future__ import annotations

import asyncio
import contextlib
import gc
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from loramux.actor import Actor
from loramux.config import Settings
from loramux.results import Classification, Completion, TextEmbedding
from loramux.sampling import SamplingParams
from loramux_serve.access_log import AccessLog
from loramux_serve.remote import connect_to_engine, connect_to_router

if TYPE_CHECKING:
    from ray.serve.handle import DeploymentHandle
    from torch import Tensor

    from loramux.adapters.tasks import Pooling
    from loramux.gateway.generation import Generation
    from loramux.gateway.job import Job, Model

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


class _Delegation(Response):
    """Hands a request to an ASGI application.

    `serve.ingress` would do the same, but Serve allows one of those in an application, and the
    user's own may need it.
    """

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


class Ingress:
    """Whoever holds a handle is inside the cluster, and acts as an admin.

    Modules that import torch are imported where they are used: the process that builds the
    application can do without them. `**sampling` are the fields of `SamplingParams`.
    """

    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, settings: Settings, router: DeploymentHandle[Any], engines: DeploymentHandle[Any]
    ) -> None:
        from loramux.api.app import create_app
        from loramux.gateway.gateway import Gateway
        from loramux.gateway.pooler import Pooler
        from loramux.gateway.state import open_store
        from loramux.models.description import ModelDescription
        from loramux.text.tokenizer import Tokenizer

        del engines  # bound only to be part of the application; the router names the replicas
        description = await asyncio.to_thread(
            ModelDescription.load, settings.model, settings.revision
        )
        self._gateway = Gateway(
            settings,
            await asyncio.to_thread(Tokenizer.load, description),
            description.spec.max_positions,
            await asyncio.to_thread(open_store, settings, description),
            connect_to_router(router, settings),
            connect_to_engine,
        )
        self._pooler = Pooler(self._gateway)
        self._app = AccessLog(create_app(self._gateway))
        gc.freeze()  # or each full collection would walk all of torch, and stall every stream

    async def __call__(self, request: Request) -> Response:
        return _Delegation(self._app)

    async def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        adapter: str | None = None,
        *,
        n: int | None = None,
        cache_salt: str = "",
        **sampling: Any,
    ) -> Completion | list[Completion]:
        """Continue text or token ids. Several prompts or `n` give a list, prompt by prompt."""
        prompts = _listed_prompts(prompt)
        start = self._start(prompts or [prompt], None, adapter, n, cache_salt, sampling)
        async with start as generation:
            results = await generation.results()
        return results if prompts or n is not None else results[0]

    async def stream(
        self, prompt: Prompt, adapter: str | None = None, *, cache_salt: str = "", **sampling: Any
    ) -> AsyncIterator[Completion]:
        """One sequence, yielding each new part. Call it on `handle.options(stream=True)`."""
        async with self._start([prompt], None, adapter, None, cache_salt, sampling) as generation:
            async for [(_, chunk)] in generation.chunks():
                yield chunk

    async def chat(
        self,
        messages: Messages,
        adapter: str | None = None,
        *,
        n: int | None = None,
        cache_salt: str = "",
        **sampling: Any,
    ) -> Completion | list[Completion]:
        """Answer a conversation, through the adapter's chat template or else the base's."""
        async with self._start([], messages, adapter, n, cache_salt, sampling) as generation:
            results = await generation.results()
        return results[0] if n is None else results

    async def classify(
        self, prompts: Prompt | Sequence[Prompt], adapter: str
    ) -> list[Classification]:
        """One result for each prompt, from a classifier or a reward model."""
        inputs: list[Any] = _listed_prompts(prompts) or [prompts]
        async with self._open_for_pooling(adapter) as (model, job):
            return await self._pooler.classify(model, inputs, job)

    async def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        adapter: str | None = None,
        pooling: Pooling | None = None,
        *,
        prompt_name: str | None = None,
    ) -> list[TextEmbedding]:
        """As `LLM.embed`."""
        inputs: list[Any] = _listed_prompts(prompts) or [prompts]
        async with self._open_for_pooling(adapter) as (model, job):
            return await self._pooler.embed(model, inputs, job, pooling, prompt_name)

    async def load_adapter(self, name: str, source: str | Path, pinned: bool | None = None) -> str:
        """Register or swap `name` from a folder, the hub or S3. Returns its version."""
        from loramux.adapters.sources.parse import parse_source

        added = await self._gateway.admin.add(Actor(), name, parse_source(source), pinned)
        return str(added.version)

    async def load_adapter_tensors(
        self, name: str, config: Any, state_dict: Mapping[str, Tensor], pinned: bool | None = None
    ) -> str:
        """The same from a PEFT config and its state dict, whose tensors must be on the CPU."""
        from loramux.adapters.sources.tensors import TensorSource

        source = TensorSource(config, state_dict)
        return str((await self._gateway.admin.add(Actor(), name, source, pinned)).version)

    async def unload_adapter(self, name: str) -> None:
        """Running requests finish first."""
        await self._gateway.router.remove(Actor(), name)

    async def sleep(self, level: int = 1) -> None:
        """Give the devices' memory back: at level 0 the pool's, and otherwise the weights' too."""
        await self._gateway.controls.sleep(level)

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await self._gateway.controls.wake_up(tags)

    async def __del__(self) -> None:
        if hasattr(self, "_gateway"):
            await self._gateway.close()

    @contextlib.asynccontextmanager
    async def _open_for_pooling(self, adapter: str | None) -> AsyncIterator[tuple[Model, Job]]:
        from loramux.gateway.job import Job
        from loramux.gateway.record import RequestRecord

        async with self._gateway.open(RequestRecord(Actor(), adapter)) as model:
            yield model, Job(params=SamplingParams(max_tokens=0))

    @contextlib.asynccontextmanager
    async def _start(
        self,
        prompts: Sequence[Any],
        messages: Messages | None,
        adapter: str | None,
        n: int | None,
        cache_salt: str,
        sampling: dict[str, Any],
    ) -> AsyncIterator[Generation]:
        from loramux.api.caller import parse
        from loramux.api.job_body import HandleOptions
        from loramux.gateway.job import Job
        from loramux.gateway.record import RequestRecord

        gateway, params = self._gateway, SamplingParams(**sampling)
        batch = parse(
            HandleOptions, {"n": n, "cache_salt": cache_salt, "num_prompts": len(prompts)}
        )
        async with gateway.open(RequestRecord(Actor(), adapter)) as model:
            if messages is None:
                encoded = [await gateway.encode(model, prompt) for prompt in prompts]
            else:
                encoded = [await gateway.encode_messages(model, messages)]
            job = Job(prompts=encoded, params=params, n=batch.n, cache_salt=batch.cache_salt)
            async with gateway.generate(model, job) as started:
                yield started


def _listed_prompts(prompt: object) -> list[Any]:
    """Empty unless this is a list of texts or of lists of token ids."""
    if isinstance(prompt, list | tuple) and prompt and hasattr(prompt[0], "__len__"):
        return list(prompt)
    return []
