"""Sends one request, and judges whether a fault under way excuses its failure."""

import asyncio
import contextlib
import io
import json
import tarfile
import time
import uuid
from dataclasses import dataclass, field

import aiohttp

from tests.soak.catalogue import ADMIN_KEY

_LAST_EVENTS = ("response.completed", "response.incomplete", "message_stop")


@dataclass
class Reply:
    """As much of a response as came. `status` stays None if the connection broke."""

    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    started_at: float = field(default_factory=time.monotonic)
    status: int | None = None
    error: str = ""
    bodies: list[dict] = field(default_factory=list)


class Client:
    def __init__(self, http, faults, tally):
        self._http, self._faults, self._tally = http, faults, tally

    async def send(self, reply, method, route, key=ADMIN_KEY, **options):
        self._tally.counts["requests"] += 1
        headers = {"authorization": f"Bearer {key}", "x-request-id": reply.request_id}
        with contextlib.suppress(TimeoutError, aiohttp.ClientError):
            async with (
                asyncio.timeout(self._faults.hung_after_s),
                self._http.request(method, route, headers=headers, **options) as response,
            ):
                if response.status != 200:
                    reply.error, reply.status = await response.text(), response.status
                elif response.content_type == "text/event-stream":
                    await _read_events(response, reply)
                elif response.content_type == "application/x-tar":
                    reply.bodies, reply.status = [_unpack(await response.read())], 200
                else:
                    reply.bodies, reply.status = [await response.json()], 200
        self._tally.keep_largest("longest_request_s", time.monotonic() - reply.started_at)
        return reply

    def judge_failure(self, label, reply, is_change=False):
        """Each excuse is a row of the table of faults in docs/operations.md, or is in rl.md."""

        def felt(*kinds):
            return any(self._faults.felt_since(kind, reply.started_at) for kind in kinds)

        status, error = reply.status, reply.error
        is_503 = status == 503
        excuses = {
            "503_full_disk": is_503 and felt("disk") and self._faults.disk_error in error,
            "503_change_as_router_died": is_503 and felt("router") and is_change,
            "503_unknown_key_as_router_died": is_503 and felt("router") and "the keys" in error,
            "503_three_replicas_died": is_503
            and felt("shard", "replica")
            and "replicas died" in error,
            "503_asleep": is_503 and felt("sleep") and "asleep" in error,
            "503_aborted": is_503 and felt("abort") and "aborted" in error,
            "broken_with_ingress": status is None and felt("ingress"),
            "503_ingress_died": is_503 and felt("ingress") and "ingress died" in error,
            "500_from_haproxy": (status, error) == (500, "Internal Server Error")
            and felt("ingress")
            and self._faults.behind_haproxy,
        }
        if time.monotonic() - reply.started_at >= self._faults.hung_after_s:
            self._tally.fail("hangs", f"{label} had no end after {self._faults.hung_after_s:.0f} s")
        elif excuse := next((name for name, applies in excuses.items() if applies), None):
            self._tally.counts[excuse] += 1
        else:
            self._tally.fail("errors", f"{label} got {status}: {error}")


def _unpack(content):
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


async def _read_events(response, reply):
    async for line in response.content:
        if line == b"data: [DONE]\n":
            reply.status = 200
        elif line.startswith(b"data: ") and line.endswith(b"\n"):
            event = json.loads(line[6:])
            if error := event.get("error"):
                is_503 = error.get("code") == "unavailable" or error["type"] == "overloaded_error"
                reply.error, reply.status = error["message"], 503 if is_503 else 500
            else:
                reply.bodies.append(event)
                if event.get("type") in _LAST_EVENTS:
                    reply.status = 200
