"""The way in: who is calling, and the body, read within its limit."""

import asyncio
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from pydantic import BaseModel, ValidationError
from starlette.types import Message

from loramux.actor import Actor
from loramux.errors import ForbiddenError, RequestError, TooLargeError, explain
from loramux.gateway import limits
from loramux.gateway.gateway import Gateway
from loramux.gateway.job import Model
from loramux.gateway.record import RequestRecord

Parsed = TypeVar("Parsed", bound=BaseModel)

_SMALL_BODY_BYTES = 2**16  # parsed in less time than a thread would take to answer
# Ray Serve takes in a body as fast as it comes, and queues it in memory. An upload goes to disk
# through a thread, which falls less far behind when it is given large blocks.
_BLOCK_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Caller:
    request: Request
    gateway: Gateway
    actor: Actor

    @property
    def tenant(self) -> str:
        return self.actor.tenant

    @property
    def is_admin(self) -> bool:
        return self.gateway.roster.is_admin(self.tenant)

    def open(
        self,
        model: str | None,
        deadline_s: float | None = None,
        request_id: str | None = None,
        user: str | None = None,
    ) -> AbstractAsyncContextManager[Model]:
        headers = self.request.headers
        record = RequestRecord(self.actor, model, traceparent=headers.get("traceparent"))
        # Ray Serve gives every request this header, logs it, and returns it with the response.
        record.id = headers.get("x-request-id") or request_id or record.id
        self.request.state.record = record
        return self.gateway.open(record, deadline_s, user)

    def require_admin(self) -> None:
        if not self.is_admin:
            raise ForbiddenError("This route tells of every tenant: it needs an admin key")

    def acting_for(self, tenant: str | None) -> Actor:
        if tenant is not None and not self.is_admin:
            raise ForbiddenError("Naming a tenant needs an admin key", "tenant")
        return self.actor._replace(on_behalf_of=tenant)

    async def read(self, schema: type[Parsed]) -> Parsed:
        """Parse the body as JSON, whatever its content type says."""
        content = await self.limited(limits.MAX_BODY_BYTES).body()
        if len(content) <= _SMALL_BODY_BYTES:
            return parse(schema, content)
        return await asyncio.to_thread(_parse_large, schema, content)

    async def read_optional(self, schema: type[Parsed]) -> Parsed:
        """No body is the same as `{}`."""
        content = await self.limited(_SMALL_BODY_BYTES).body()
        return parse(schema, {} if content.strip() in (b"", b"null") else content)

    def limited(self, max_bytes: int) -> Request:
        """The same request, whose body raises `TooLargeError` once past `max_bytes`."""
        too_large = TooLargeError(f"The body is past the limit of {max_bytes} bytes")
        declared = self.request.headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > max_bytes:
            raise too_large
        num_bytes = 0

        async def receive() -> Message:
            nonlocal num_bytes
            block = bytearray()
            while len(block) < _BLOCK_BYTES:
                message = await self.request.receive()
                block += message.get("body", b"")
                if num_bytes + len(block) > max_bytes:
                    raise too_large
                if not message.get("more_body"):
                    break
            num_bytes += len(block)
            return {**message, "body": bytes(block)}

        return Request(self.request.scope, receive)


async def identify(request: Request) -> Caller:
    state = request.app.state
    return Caller(request, state.gateway, await state.keys.identify(request.headers))


Call = Annotated[Caller, Depends(identify)]


def parse(schema: type[Parsed], content: bytes | Mapping[str, Any]) -> Parsed:
    try:
        if isinstance(content, bytes):
            return schema.model_validate_json(content.removeprefix(b"\xef\xbb\xbf"))
        return schema.model_validate(content)
    except ValidationError as error:
        raise RequestError(*explain(error, schema.model_fields)) from None


def _parse_large(schema: type[Parsed], content: bytes) -> Parsed:
    # Those inside strings count too: each is about a token, or a value of a tool call's arguments.
    if sum(content.count(mark) for mark in b",[{") > limits.MAX_BODY_VALUES:
        raise TooLargeError(
            f"The body has more than {limits.MAX_BODY_VALUES} values, counted by its commas and "
            "opening brackets; split it into several requests"
        )
    return parse(schema, content)


def takes(schema: type[BaseModel], required: bool = True) -> dict[str, Any]:
    """A route's `openapi_extra`, for a body that it reads with `Caller.read`."""
    described = schema.model_json_schema(ref_template="#/components/schemas/{model}")
    return {
        "requestBody": {
            "required": required,
            "content": {"application/json": {"schema": described}},
        }
    }
