"""The clients: many that generate, and a few that swap, roll back and remove adapters."""

import asyncio
import contextlib
import itertools
import json
import random
import time
from dataclasses import dataclass, field

import aiohttp

from tests.soak.adapters import VOCAB_SIZE, write_files
from tests.soak.billing import Billing
from tests.soak.ledger import ABSENT
from tests.soak.reference import Answer

NUM_NAMES = 400


@dataclass
class Reply:
    """As much of a response as came. `status` stays None if the connection broke."""

    started_at: float = field(default_factory=time.monotonic)
    status: int | None = None
    error: str = ""
    bodies: list[dict] = field(default_factory=list)


def write_catalogue(folder, ledger):
    """Return each name's version before any change. Most have a folder, to which they fall back."""
    originals = {}
    for number in range(NUM_NAMES):
        name, version = f"adapter-{number}", ABSENT
        if number % 10 != 9:
            files, version = ledger.make_adapter(number)
            write_files(files, folder / name)
        originals[name] = version
        ledger.expect(name, {version})
    return originals


class Traffic:
    def __init__(self, http, originals, ledger, faults, checker, seed, tally):
        self._http, self._originals, self._ledger, self._faults = http, originals, ledger, faults
        self._checker, self._rng, self._tally = checker, random.Random(f"traffic {seed}"), tally
        self._names = list(originals)
        self._popularity = list(itertools.accumulate(n**-0.8 for n in range(1, NUM_NAMES + 1)))
        self._stems = [self._rng.choices(range(VOCAB_SIZE), k=280) for _ in range(3)]
        self._changing = set()
        self.billing = Billing()
        self.stopped = False

    async def generate_until_stopped(self):
        while not self.stopped:
            await self._generate()

    async def change_until_stopped(self):
        while not self.stopped:
            await asyncio.sleep(self._rng.uniform(0, 0.6))
            if (name := self._pick_name()) not in self._changing:
                self._changing.add(name)
                changes = (self._swap, self._roll_back, self._remove)
                await self._rng.choices(changes, (7, 1, 2))[0](name)
                self._changing.remove(name)

    def _pick_name(self):
        return self._rng.choices(self._names, cum_weights=self._popularity)[0]

    async def _generate(self):
        rng = self._rng
        name = None if rng.random() < 0.15 else self._pick_name()
        is_long = rng.random() < 0.2
        stem = rng.choice(self._stems)[: rng.randint(32, 280) if is_long else rng.randint(0, 20)]
        body = {
            "model": name,
            "prompt": stem + rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 20)),
            "max_tokens": rng.randint(40, 120) if is_long else rng.randint(1, 16),
            "temperature": rng.choice([0, 0, 0.7, 1.5]),
            "seed": rng.randrange(2**31),
            "stream": rng.random() < 0.7,
            "logprobs": rng.choice([None, 0]),
            "ignore_eos": True,
            "return_token_ids": True,
        }
        patience_s = rng.expovariate(3) if rng.random() < 0.15 else None
        reply = Reply()
        try:
            async with asyncio.timeout(patience_s):
                await self._send(reply, "POST", "/v1/completions", json=body)
        except TimeoutError:
            self._tally.counts["disconnects"] += 1
        else:
            if reply.status == 404 and self._ledger.allows(name, ABSENT, reply.started_at):
                self._tally.counts["requests_for_absent_names"] += 1
            elif reply.status == 200:
                self._tally.counts["completed_requests"] += 1
            else:
                self._judge_failure(f"A request for {name}", reply)
        if reply.status in (None, 200, 500) or "ingress died" in reply.error:
            self.billing.note(body, was_answered=reply.status == 200)
        self._judge_tokens(name, body, reply)

    def _judge_tokens(self, name, body, reply):
        """Those of a stream that was cut short count too."""
        choices = [each["choices"][0] for each in reply.bodies]
        token_ids = [token_id for choice in choices for token_id in choice["token_ids"]]
        versions = {each["adapter_version"] for each in reply.bodies}
        label = f"{name} at {versions} with seed {body['seed']}"
        self._tally.counts["tokens"] += len(token_ids)
        if reply.status == 200 and len(token_ids) != body["max_tokens"]:
            self._tally.fail("answers", f"{label}: {len(token_ids)} of {body['max_tokens']} tokens")
        if not token_ids:
            return
        version, *others = versions
        is_current = self._ledger.allows(name, version, reply.started_at) if name else not version
        if others or not is_current:
            self._tally.fail("answers", f"{label}: the name did not point there at the time")
            return
        scored = choices if body["logprobs"] is not None else []
        answer = Answer(
            self._ledger.numbers[version] if name else None,
            body["prompt"],
            body["temperature"],
            body["seed"],
            token_ids,
            [logprob for choice in scored for logprob in choice["logprobs"]["token_logprobs"]],
        )
        self._checker.offer(answer, label, self._faults.killed_since(reply.started_at))

    async def _swap(self, name):
        # Now and then the store has these files already, and may be about to collect them.
        is_new = self._rng.random() < 0.8
        number = self._rng.randrange(2**62) if is_new else self._rng.randrange(2 * NUM_NAMES)
        files, version = self._ledger.make_adapter(number)
        form = aiohttp.FormData({"name": name})
        for file_name, content in files.items():
            form.add_field("files", content, filename=file_name)
        await self._change("swaps", name, {version}, "POST", "/v1/adapters", data=form)

    async def _roll_back(self, name):
        earlier, route = self._ledger.history(name) - {ABSENT}, f"/v1/adapters/{name}/rollback"
        await self._change("rollbacks", name, earlier, "POST", route, harmless=(400, 404))

    async def _remove(self, name):
        outcomes, route = {ABSENT, self._originals[name]}, f"/v1/adapters/{name}"
        await self._change("removals", name, outcomes, "DELETE", route, harmless=(404,))

    async def _change(self, kind, name, outcomes, method, route, harmless=(), **options):
        """A `harmless` status says that there is nothing to roll back or to remove."""
        before = self._ledger.current(name)
        self._ledger.expect(name, before | outcomes)
        reply = Reply()
        await self._send(reply, method, route, **options)
        if reply.status == 200:
            self._tally.counts[kind] += 1
            version = reply.bodies[0].get("version", self._originals[name])
            if version not in outcomes:
                self._tally.fail("answers", f"{method} {route} gave {name} the version {version}")
            self._ledger.expect(name, {version})
            return
        if reply.status in harmless or self._faults.disk_error in reply.error:
            self._ledger.expect(name, before)
        if reply.status not in harmless:
            self._judge_failure(f"{method} {route}", reply, is_change=True)

    def _judge_failure(self, label, reply, is_change=False):
        """Each excuse is a row of the table of faults in docs/operations.md."""

        def felt(*kinds):
            return any(self._faults.felt_since(kind, reply.started_at) for kind in kinds)

        status, error = reply.status, reply.error
        excuses = {
            "503_full_disk": status == 503 and felt("disk") and self._faults.disk_error in error,
            "503_change_as_router_died": status == 503 and felt("router") and is_change,
            "503_three_replicas_died": status == 503
            and felt("shard", "replica")
            and "replicas died" in error,
            "broken_with_ingress": status is None and felt("ingress"),
            "503_ingress_died": status == 503 and felt("ingress") and "ingress died" in error,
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

    async def _send(self, reply, method, route, **options):
        self._tally.counts["requests"] += 1
        with contextlib.suppress(TimeoutError, aiohttp.ClientError):
            async with (
                asyncio.timeout(self._faults.hung_after_s),
                self._http.request(method, route, **options) as response,
            ):
                if response.status != 200:
                    reply.error, reply.status = await response.text(), response.status
                elif response.content_type == "text/event-stream":
                    await _read_events(response, reply)
                else:
                    reply.bodies, reply.status = [await response.json()], 200
        self._tally.keep_largest("longest_request_s", time.monotonic() - reply.started_at)


async def _read_events(response, reply):
    async for line in response.content:
        if line == b"data: [DONE]\n":
            reply.status = 200
        elif line.startswith(b"data: ") and line.endswith(b"\n"):
            event = json.loads(line[6:])
            if error := event.get("error"):
                reply.error = error["message"]
                reply.status = 503 if error["code"] == "unavailable" else 500
            else:
                reply.bodies.append(event)
