"""Admin routes refuse what they do not understand.

FastAPI ignores an unknown query parameter. On a route that changes things, that would turn
`?dry_run=true` into a real change.
"""

from collections.abc import Iterable
from typing import Annotated, Any

from fastapi import Depends, Query

from loramux.api.body import Body
from loramux.api.caller import Call, parse
from loramux.errors import RequestError
from loramux.gateway import limits

_MOST_PARSED_BYTES = 2**16  # enough to name the field

OnBehalfOf = Annotated[str | None, Query(description="For an admin: the tenant to act for")]


async def _require_admin(call: Call) -> None:
    call.require_admin()


FOR_ADMINS = Depends(_require_admin)


def only_query(*known: str, repeatable: str = "") -> Any:
    """A dependency for a route that reads its own body, and takes these query parameters."""
    known += (repeatable,) if repeatable else ()

    async def check(call: Call) -> None:
        names = [name for name, _ in call.request.query_params.multi_items()]
        for name in names:
            if name not in known:
                offered = f"takes only {', '.join(known)}" if known else "takes none"
                message = f"Unknown query parameter {name[:100]!r}: this route {offered}"
                raise RequestError(message, name[:100])
        refuse_repeats(name for name in names if name != repeatable)

    return Depends(check)


def no_body(*known_query: str) -> list[Any]:
    """The dependencies of a route without a body. Clients that must send one may send `{}`."""
    return [only_query(*known_query), Depends(_refuse_body)]


def refuse_repeats(names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise RequestError(f"{name[:100]!r} is given twice", name[:100])
        seen.add(name)


async def _refuse_body(call: Call) -> None:
    content = await call.limited(limits.MAX_BODY_BYTES).body()
    if content.strip() not in (b"", b"null"):
        try:
            parse(Body, content[:_MOST_PARSED_BYTES])
        except RequestError as error:
            raise RequestError(f"This route takes no body. {error.message}", error.param) from None
