"""The clients that change things: trainers for the names, and an admin for splits and keys."""

import asyncio
import random

import aiohttp

from tests.soak.adapters import version_of
from tests.soak.catalogue import MOVING_SPLIT, NUM_NAMES, TENANTS, Key, owner_query, spell
from tests.soak.client import Reply
from tests.soak.faults import NUM_INGRESSES
from tests.soak.ledger import ABSENT

REVOKED_WITHIN_S = 5.0
"""Far more than it takes, since this is no benchmark."""


class Changes:
    def __init__(self, client, catalogue, ledger, faults, seed, tally):
        self._client, self._catalogue, self._ledger = client, catalogue, ledger
        self._faults, self._rng, self._tally = faults, random.Random(f"changes {seed}"), tally
        self._changing = set()

    async def change_name(self):
        await asyncio.sleep(self._rng.uniform(0, 0.6))
        if (name := self._catalogue.pick_name(self._rng)) not in self._changing:
            self._changing.add(name)
            changes = (self._swap, self._roll_back, self._remove)
            await self._rng.choices(changes, (6, 2, 2))[0](name)
            self._changing.remove(name)

    async def move_split(self):
        await asyncio.sleep(self._rng.uniform(1, 5))
        sides = self._catalogue.sides
        weights = dict(zip(sides, self._rng.sample([0, 0, 1, 9], len(sides)), strict=True))
        shared = {side for side in sides if weights[side]}
        split = [{"adapter": side, "weight": weight} for side, weight in weights.items()]
        body = {"name": MOVING_SPLIT, "split": split}
        if await self._change("splits", MOVING_SPLIT, shared, "POST", "/v1/adapters", json=body):
            self._ledger.expect(MOVING_SPLIT, shared)

    async def export(self):
        """At any moment, so also of a version that is being swapped or removed."""
        await asyncio.sleep(self._rng.uniform(0, 2))
        name, reply = self._catalogue.pick_name(self._rng), Reply()
        route = f"/v1/exports/{spell(name)}{owner_query(name)}"
        files = await self._call("exports", "GET", route, reply, harmless=(404,))
        version = version_of(files) if files else ABSENT
        if reply.status in (200, 404) and not self._ledger.allows(name, version, reply.started_at):
            self._tally.fail("answers", f"{route} gave {version}, which it did not have then")

    async def rotate_key(self):
        tenant, catalogue = self._rng.choice(TENANTS), self._catalogue
        route, old = f"/v1/tenants/{tenant}/keys", catalogue.keys[tenant]
        if made := await self._call("new_keys", "POST", route):
            catalogue.keys[tenant] = Key(made["id"], made["key"])
        await asyncio.sleep(1)
        if made:
            catalogue.doomed_keys.add(old)
            await self._revoke(f"{route}/{old.id}", old)

    async def _revoke(self, route, key):
        revocation = Reply()
        if not await self._call("revocations", "DELETE", route, revocation):
            return
        await asyncio.sleep(REVOKED_WITHIN_S)
        for _ in range(2 * NUM_INGRESSES):
            reply = await self._client.send(Reply(), "GET", "/v1/models/base", key.secret)
            if reply.status == 401:
                self._tally.counts["revoked_keys_refused"] += 1
            elif not self._faults.felt_since("router", revocation.started_at):
                self._client.judge_failure("A revoked key", reply)

    async def _swap(self, name):
        # Now and then the store has these files already, and may be about to collect them.
        is_new = self._rng.random() < 0.8
        number = self._rng.randrange(2**62) if is_new else self._rng.randrange(2 * NUM_NAMES)
        files, version = self._catalogue.make_adapter(name, number)
        form = aiohttp.FormData({"name": spell(name)})
        for file_name, content in files.items():
            form.add_field("files", content, filename=file_name)
        await self._repoint("swaps", name, {version}, "POST", "/v1/adapters", data=form)

    async def _roll_back(self, name):
        earlier, body = [each for each in self._ledger.history(name) if each != ABSENT], {}
        if earlier and self._rng.random() < 0.5:
            earlier = [self._rng.choice(earlier[-4:])]
            body = {"version": earlier[0]}
        route, harmless = f"/v1/adapters/{spell(name)}/rollback", (400, 404)
        await self._repoint("rollbacks", name, {*earlier}, "POST", route, harmless, json=body)

    async def _remove(self, name):
        outcomes, route = {ABSENT, self._catalogue.originals[name]}, f"/v1/adapters/{spell(name)}"
        is_side = name in (side.partition("@")[0] for side in self._catalogue.sides)
        await self._repoint("removals", name, outcomes, "DELETE", route, (400 if is_side else 404,))

    async def _repoint(self, kind, name, outcomes, method, route, harmless=(), **options):
        route += owner_query(name)
        if answer := await self._change(kind, name, outcomes, method, route, harmless, **options):
            version = answer.get("version", self._catalogue.originals[name])
            if version not in outcomes:
                self._tally.fail("answers", f"{method} {route} gave {name} the version {version}")
            self._ledger.expect(name, {version})

    async def _change(self, kind, name, outcomes, method, route, harmless=(), **options):
        """A `harmless` status says that there is nothing to roll back or to remove."""
        before, reply = self._ledger.current(name), Reply()
        self._ledger.expect(name, before | outcomes)
        answer = await self._call(kind, method, route, reply, harmless, **options)
        if reply.status in harmless or self._faults.disk_error in reply.error:
            self._ledger.expect(name, before)
        return answer

    async def _call(self, kind, method, route, reply=None, harmless=(), **options):
        """None unless it is confirmed."""
        reply = await self._client.send(reply or Reply(), method, route, **options)
        if reply.status == 200:
            self._tally.counts[kind] += 1
            return reply.bodies[0]
        if reply.status not in harmless:
            self._client.judge_failure(f"{method} {route}", reply, is_change=True)
        return None
