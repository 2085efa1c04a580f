"""OpenAI's `x-ratelimit-*` headers, on the replies to a tenant that has a quota."""

import math

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loramux.gateway.record import RequestRecord
from loramux.transport.messages import Quota


class RateLimitHeaders:
    """ASGI middleware. `Caller.open` leaves the request's record in its state."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope.setdefault("state", {})

        async def add_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                record: RequestRecord | None = state.get("record")
                if record and record.quota:
                    tokens = record.count_tokens()
                    headers = _describe(record.quota, tokens.prompt + tokens.completion)
                    MutableHeaders(scope=message).update(headers)
            await send(message)

        await self._app(scope, receive, add_and_send)


def _describe(quota: Quota, num_tokens: int) -> dict[str, str]:
    """`quota` is from the request's arrival, and `num_tokens` what it has used since."""
    fields: dict[str, object] = {}
    if quota.max_requests is not None:
        fields["limit-requests"] = quota.max_requests
        fields["remaining-requests"] = max(0, quota.max_requests - quota.num_requests)
    if rate := quota.tokens_per_minute:
        owed_tokens = quota.owed_tokens + num_tokens
        fields["limit-tokens"] = rate
        fields["remaining-tokens"] = max(0, rate - owed_tokens)
        minutes, seconds = divmod(math.ceil(60 * owed_tokens / rate), 60)
        fields["reset-tokens"] = f"{minutes}m{seconds}s" if minutes else f"{seconds}s"
    return {f"x-ratelimit-{name}": str(value) for name, value in fields.items()}
