"""The clients that ask the model: as any tenant, on any route, for a name, a version or a split."""

import asyncio
import random

from tests.soak import questions
from tests.soak.adapters import VOCAB_SIZE
from tests.soak.billing import Billing
from tests.soak.catalogue import ADMIN, MOVING_SPLIT, STEADY_SPLIT, TENANTS, find_owner, spell
from tests.soak.client import Reply
from tests.soak.ledger import ABSENT
from tests.soak.request_log import RequestLog

NUM_USERS = 20
_KINDS = {
    questions.CompletionQuestion: 6,
    questions.TokensQuestion: 1,
    questions.GrammarQuestion: 1,
    questions.ResponsesQuestion: 1,
    questions.MessagesQuestion: 1,
    questions.EmbeddingQuestion: 1,
}


class Traffic:
    def __init__(self, client, catalogue, ledger, faults, checker, seed, tally):
        self._client, self._catalogue, self._ledger = client, catalogue, ledger
        self._faults, self._checker, self._tally = faults, checker, tally
        self._rng = random.Random(f"traffic {seed}")
        self._stems = [self._rng.choices(range(VOCAB_SIZE), k=280) for _ in range(3)]
        self._steady_sides = {}  # by user
        self.billing, self.request_log = Billing(), RequestLog()

    async def ask(self):
        rng, catalogue, counts = self._rng, self._catalogue, self._tally.counts
        model = self._pick_model()
        name, _, version = model.partition("@")
        tenant = find_owner(name) or rng.choice([ADMIN, *TENANTS])
        (kind,) = rng.choices(list(_KINDS), _KINDS.values())
        user, key = f"user-{rng.randrange(NUM_USERS)}", catalogue.keys[tenant]
        kind = questions.ClassifyQuestion if name in catalogue.classifiers else kind
        question, reply = kind(rng, self._stems, user), Reply()
        label = f"{question.route} for {model} with seed {question.body.get('seed')}"
        try:
            async with asyncio.timeout(rng.expovariate(3) if rng.random() < 0.15 else None):
                body = question.body | {"model": spell(model)}
                await self._client.send(reply, "POST", question.route, key.secret, json=body)
        except TimeoutError:
            counts["disconnects"] += 1
        else:
            may_be_absent = version or self._ledger.allows(name, ABSENT, reply.started_at)
            if reply.status == 200:
                counts["completed_requests"] += 1
                counts["answers_by_version"] += bool(version)
                counts["answers_by_private_adapters"] += bool(find_owner(name))
            elif reply.status == 404 and may_be_absent:
                counts["requests_for_absent_names"] += 1
            elif reply.status == 401 and key in catalogue.doomed_keys:
                counts["requests_overtaken_by_revocation"] += 1
            else:
                self._client.judge_failure(label, reply)
        self._bill(tenant, name, question, reply)
        try:
            self._judge(model, user, question, reply, label)
        except AssertionError as fault:
            self._tally.fail("answers", f"{label}: {fault}")
        if reply.status == 503:
            await asyncio.sleep(1)

    def _pick_model(self):
        name, chance = self._catalogue.pick_name(self._rng), self._rng.random()
        if chance < 0.25:
            return self._rng.choice(["base", "base", STEADY_SPLIT, MOVING_SPLIT])
        if chance < 0.35 and (versions := [v for v in self._ledger.history(name) if v != ABSENT]):
            return f"{name}@{self._rng.choice(versions[-4:])}"
        return name

    def _bill(self, tenant, name, question, reply):
        is_split = name in (STEADY_SPLIT, MOVING_SPLIT)
        if reply.status == 200:
            head, num_tokens = question.list_heads(reply)[0], question.count_usage(reply)
            adapter, version = head["model"] if is_split else spell(name), head["adapter_version"]
            self.billing.note_answered((tenant, adapter), num_tokens)
            self.request_log.note_answered(reply.request_id, tenant, version, num_tokens)
        elif reply.status in (None, 500) or "ingress died" in reply.error:
            for adapter in self._catalogue.sides if is_split else [spell(name)]:
                self.billing.note_cut_short((tenant, adapter), question.most_tokens)

    def _judge(self, model, user, question, reply, label):
        """The tokens of a stream that was cut short count too."""
        heads = {(each["model"], each["adapter_version"]) for each in question.list_heads(reply)}
        if not heads:
            return
        assert len(heads) == 1, f"it came from {heads}"
        ((side, version),), since = heads, reply.started_at
        if model in (STEADY_SPLIT, MOVING_SPLIT):
            self._tally.counts["answers_by_splits"] += 1
            assert self._ledger.allows(model, side, since), f"{side} had no share at the time"
            if model == STEADY_SPLIT and not isinstance(question, questions.TokensQuestion):
                assert self._steady_sides.setdefault(user, side) == side, f"{user} moved to {side}"
            model = side
        name, _, asked = model.partition("@")
        if asked or name == "base":
            assert version == (asked or None), f"{version} answered"
        else:
            assert self._ledger.allows(name, version, since), f"{version} was not its version then"
        number = self._ledger.numbers[version] if version else None
        if answer := question.read(reply, number, self._faults.felt_since("abort", since)):
            is_disturbed = self._faults.disturbed_since(since)
            self._checker.offer(answer, f"{label} at {version}", question.route, is_disturbed)
