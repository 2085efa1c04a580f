"""`GET /v1/usage`: requests and tokens, by tenant, adapter and day."""

import asyncio
from collections.abc import Collection, Iterable, Iterator
from datetime import date
from typing import Annotated

import orjson
from fastapi import APIRouter, Query, Response
from pydantic import BeforeValidator

from loramux.adapters.store.gc_pause import pausing_gc
from loramux.adapters.store.usage_files import Table, add_counts
from loramux.api.caller import Call
from loramux.api.routes.strict import no_body
from loramux.errors import RequestError, TooLargeError
from loramux.gateway import limits

GROUPS = ("tenant", "adapter", "day")

routes = APIRouter()


def _read_day(text: object) -> object:
    """pydantic alone would take 20260131 for a count of seconds."""
    try:
        return date.fromisoformat(text) if isinstance(text, str) else text
    except ValueError:
        raise ValueError("give a day as YYYY-MM-DD") from None


Day = Annotated[date, BeforeValidator(_read_day)]


@routes.get("/v1/usage", dependencies=no_body("start", "end", "group_by", "tenant"))
async def show_usage(
    call: Call,
    start: Annotated[Day | None, Query(description="The first day, in UTC")] = None,
    end: Annotated[Day | None, Query(description="The last day, which is included")] = None,
    group_by: Annotated[str, Query(description="Between commas")] = ",".join(GROUPS),
    tenant: Annotated[str | None, Query(description="For an admin: only this tenant's")] = None,
) -> Response:
    """An admin sees every tenant's, and anyone else their own."""
    named = call.acting_for(tenant).on_behalf_of
    only = named if call.is_admin else call.tenant
    groups = {name.strip() for name in group_by.split(",")} - {""}
    if unknown := groups.difference(GROUPS):
        message = f"group_by takes {', '.join(GROUPS)}, and not {min(unknown)[:100]!r}"
        raise RequestError(message, "group_by")
    start, end = start or date.min, end or date.max
    if start > end:
        raise RequestError("start is after end", "start")
    await call.gateway.recorder.flush()
    days = call.gateway.usage.read(start.isoformat(), end.isoformat())
    content = await asyncio.to_thread(_write_report, _sum_up(days, only, groups), groups)
    return Response(content, media_type="application/json")


def _sum_up(
    days: Iterable[tuple[str, Table]], only: str | None, groups: Collection[str]
) -> Iterator[tuple[str | None, Table]]:
    """A table for each day, or one for all. What is not among `groups` is called ""."""
    by_tenant, by_adapter = "tenant" in groups, "adapter" in groups
    sums: Table = {}
    for day, usage in days:
        if only is not None:
            usage = {only: usage.get(only, {})}
        if by_tenant and by_adapter and "day" in groups:
            yield day, usage
            continue
        for tenant, row in usage.items():
            if row and not by_adapter:
                requests, prompt, cached, completion = map(sum, zip(*row.values(), strict=True))
                row = {"": (requests, prompt, cached, completion)}
            add_counts(sums, tenant if by_tenant else "", row)
        if "day" in groups:
            yield day, sums
            sums = {}
    yield None, sums


@pausing_gc()
def _write_report(tables: Iterable[tuple[str | None, Table]], groups: Collection[str]) -> bytes:
    """A table at a time, since rows take far more memory as objects than as JSON."""
    by_tenant, by_adapter = "tenant" in groups, "adapter" in groups
    parts: list[bytes | memoryview] = []
    num_rows = 0
    for day, table in tables:
        rows = []
        for tenant in sorted(table):
            by_name, shown = table[tenant], tenant if by_tenant else None
            for adapter in sorted(by_name):
                requests, prompt, cached, completion = by_name[adapter]
                row = {
                    "tenant": shown,
                    "adapter": adapter if by_adapter else None,
                    "day": day,
                    "requests": requests,
                    "prompt_tokens": prompt,
                    "cached_tokens": cached,
                    "completion_tokens": completion,
                }
                rows.append(row)
        if (num_rows := num_rows + len(rows)) > limits.MAX_USAGE_ROWS:
            raise TooLargeError(
                f"The answer has more than {limits.MAX_USAGE_ROWS} rows. Ask for fewer days, or "
                "group by less"
            )
        if rows:
            parts += [b",", memoryview(orjson.dumps(rows))[1:-1]]
    return b"".join([b'{"object":"list","data":[', *parts[1:], b"]}"])
