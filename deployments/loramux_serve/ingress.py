"""The ingress deployment: the HTTP application, and the methods of the application's handle."""

from __future__ import annotations

import asyncio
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
from loramux.text.prompts import is_batch
from loramux_serve.access_log import AccessLog
from loramux_serve.remote import connect_to_engine, connect_to_router

if TYPE_CHECKING:
    from ray.serve.handle import DeploymentHandle
    from torch import Tensor

    from loramux.adapters.tasks import Pooling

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
        from loramux.api.handle import HandleRequests
        from loramux.gateway.gateway import Gateway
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
        self._requests = HandleRequests(self._gateway)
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
        start = self._requests.generate(adapter, sampling, cache_salt, n, _list_prompts(prompt))
        async with start as generation:
            results = await generation.results()
        return results if is_batch(prompt) or n is not None else results[0]

    async def stream(
        self, prompt: Prompt, adapter: str | None = None, *, cache_salt: str = "", **sampling: Any
    ) -> AsyncIterator[Completion]:
        """One sequence, yielding each new part. Call it on `handle.options(stream=True)`."""
        start = self._requests.generate(adapter, sampling, cache_salt, prompts=[prompt])
        async with start as generation:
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
        start = self._requests.generate(adapter, sampling, cache_salt, n, conversations=[messages])
        async with start as generation:
            results = await generation.results()
        return results[0] if n is None else results

    async def classify(
        self, prompts: Prompt | Sequence[Prompt], adapter: str
    ) -> list[Classification]:
        """One result for each prompt, from a classifier or a reward model."""
        return await self._requests.classify(adapter, _list_prompts(prompts))

    async def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        adapter: str | None = None,
        pooling: Pooling | None = None,
        *,
        prompt_name: str | None = None,
    ) -> list[TextEmbedding]:
        """As `LLM.embed`."""
        return await self._requests.embed(adapter, _list_prompts(prompts), pooling, prompt_name)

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


def _list_prompts(prompts: Any) -> list[Any]:
    """An empty list is taken for an empty prompt, and refused as that."""
    return list(prompts) if is_batch(prompts) and len(prompts) else [prompts]
