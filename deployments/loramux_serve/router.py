"""The router's deployment. It has one replica, which Serve starts again if it dies."""

import asyncio
import gc
from typing import Any

from loramux.config import Settings
from loramux.errors import ModelChangedError
from loramux_serve.remote import call_locally, identify_model


class RouterReplica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]  # Serve awaits it
        # These import torch, which the process that builds the application can do without.
        from loramux.adapters.registry.name_index import NameIndex
        from loramux.gateway.state import open_store
        from loramux.models.description import ModelDescription
        from loramux.router.router import Router

        description = await asyncio.to_thread(
            ModelDescription.load, settings.model, settings.revision
        )
        store = await asyncio.to_thread(open_store, settings, description)
        self._model = identify_model(settings)
        self._router = Router(settings, NameIndex(store, keep_versions=settings.keep_versions))
        await self._router.start()
        gc.freeze()

    async def call(self, method: str, arguments: tuple[Any, ...], model: object) -> Any:
        if model != self._model:
            return ModelChangedError("The server is being redeployed with another model")
        return await call_locally(self._router, method, arguments)

    async def __del__(self) -> None:
        if hasattr(self, "_router"):
            await self._router.stop()
