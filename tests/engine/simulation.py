"""The real engine, over shards that only keep books.

A page holds a hash of everything that led to each of its tokens, and each token reads back every
page that a model would: all, those in a window, or its recurrent state. So any page that is stale,
shared wrongly or read after it was freed changes an answer or trips an assertion.
"""

import functools
import zlib
from pathlib import Path

from loramux import AdapterError, SamplingParams
from loramux.adapters.ref import AdapterRef
from loramux.engine.engine import Engine
from loramux.engine.messages import EngineLimits, Request
from loramux.engine.scheduling.adapter_manager import PackedInfo, Transfer
from loramux.engine.scheduling.plan import StepResult, Verdict
from loramux.engine.scheduling.scheduler import SchedulerLimits
from loramux.models.description import ModelDescription
from loramux.models.families import parse_spec
from loramux.models.pages import CacheShape

VOCAB_SIZE = 7
STOP_TOKEN = 0


@functools.cache
def describe_model():
    spec = parse_spec({"model_type": "llama", "vocab_size": VOCAB_SIZE})
    return ModelDescription("books", None, Path("/nonexistent"), spec, frozenset(), {})


def chain(state, token_id, version):
    return zlib.crc32(f"{state} {token_id} {version}".encode())


def adapter(num_pages=1, invocation=(), heads=None):
    return PackedInfo(num_pages, num_pages, VOCAB_SIZE, invocation, heads)


def make_request(name, prompt, max_tokens, version=None, stops=False, **fields):
    params = SamplingParams(max_tokens=max_tokens, stop_token_ids=[STOP_TOKEN] if stops else [])
    ref = version and AdapterRef(version, "")
    return Request(id=name, prompt_token_ids=list(prompt), params=params, adapter=ref, **fields)


def answer_alone(request, adapters):
    """What a request gives with nothing else going on."""
    version = request.adapter and request.adapter.version
    tokens, start = list(request.prompt_token_ids), 0
    if version and (invocation := list(adapters[version].invocation_token_ids)):
        places = [i for i in range(len(tokens)) if tokens[i : i + len(invocation)] == invocation]
        start = max(places, default=10**9)
    for _ in range(request.params.max_tokens):
        state = 0
        for position, token_id in enumerate(tokens):
            state = chain(state, token_id, version if position >= start else None)
        tokens.append(state % VOCAB_SIZE)
        if tokens[-1] in request.params.stop_token_ids:
            break
    return tokens[len(request.prompt_token_ids) :]


class Shards:
    is_asynchronous, num_graph_steps = True, 0

    def __init__(self, adapters, num_pages, scheduler_limits, delay):
        self.description, self.scheduler_limits = describe_model(), scheduler_limits
        self.limits = EngineLimits(10**6, num_pages, 1, "none", "none")
        self.adapters, self.page_tokens, self.delay = adapters, scheduler_limits.page_tokens, delay
        self.cache = scheduler_limits.cache
        self.windows = [window for window, num_pages in self.cache.groups for _ in range(num_pages)]
        self.plans = []
        self.memory, self.slots, self.host = {}, {}, set()
        self.token_ids, self.block_tables = {}, {}
        self.transfers, self.reads = [], []
        self.num_accepted, self.num_skipped = {}, {}

    def read(self, ref):
        assert ref.version not in self.host
        self.reads.append(ref.version)
        self.transfers.append([self.delay(ref.version), ref.version, None, None])

    def upload(self, version, slot, pages):
        assert version in self.host and len(pages) == self.adapters[version].num_pages
        self.slots[slot] = None
        self.memory |= dict.fromkeys(pages, "half written")
        self.transfers.append([self.delay(version), version, slot, list(pages)])

    def drop(self, version):
        assert all(transfer[1] != version for transfer in self.transfers)
        self.host.discard(version)

    def poll(self):
        ended = [transfer for transfer in self.transfers if transfer[0] <= 0]
        self.transfers = [[wait - 1, *rest] for wait, *rest in self.transfers if wait > 0]
        return [self._finish(*transfer[1:]) for transfer in ended]

    def _finish(self, version, slot, pages):
        if version not in self.adapters:
            return Transfer(version, 0.0, error=AdapterError("its files are gone"))
        if slot is None:
            self.host.add(version)
            return Transfer(version, 0.0, self.adapters[version])
        assert all(self.memory[page] == "half written" for page in pages)
        self.memory |= dict.fromkeys(pages, version)
        self.slots[slot] = version, pages
        return Transfer(version, 0.0)

    def idle(self):
        pass

    def sample(self, guidance):
        assert guidance.num_skipped.items() <= self.num_skipped.items()
        assert self.plans[-1].awaits_guidance or not self.num_skipped
        result = self.result
        return lambda: result

    def forward(self, plan):
        self.plans.append(plan)
        assert sum(c.num_tokens for c in plan.chunks) <= self.scheduler_limits.max_batch_tokens
        for new in plan.new_sequences:
            self.token_ids[new.batch_slot] = list(new.token_ids)
            self.block_tables[new.batch_slot] = {}
        for table, batch_slot, index, page in plan.page_grants:
            self.block_tables[batch_slot][table, index] = page
        for sources, targets in plan.page_copies:
            self.memory |= zip(targets, [self.memory[page] for page in sources], strict=True)
        assert plan.chunks == sorted(plan.chunks, key=lambda chunk: chunk.adapter_slot)
        chunks, drafts = list(plan.chunks), {draft.chunk: draft for draft in plan.drafts}
        self.num_skipped = {}
        for index, draft in drafts.items():
            chunks[index] = self._place(chunks[index], draft)
        # A chunk may read blocks that another in the plan writes, as in a real layer.
        for chunk in chunks:
            self._write(chunk)
        by_position = sorted(chunks, key=lambda chunk: chunk.first_position)
        states, sampled, verdicts = {chunk: self._read(chunk) for chunk in by_position}, [], {}
        for index, chunk in enumerate(chunks):
            state, end = states[chunk], chunk.first_position + chunk.num_tokens
            if index in drafts:
                state, end, verdicts[chunk.batch_slot] = self._judge(chunk, drafts[index], state)
            if chunk.samples:
                sampled.append(state % VOCAB_SIZE)
                guesses = verdicts[chunk.batch_slot].guesses if index in drafts else []
                self.token_ids[chunk.batch_slot][end:] = sampled[-1:] + guesses
        self.result = StepResult(sampled, {}, {}, verdicts)

    def _place(self, chunk, draft):
        skipped = 0
        if draft.follows_drafts:
            skipped = self.num_skipped[chunk.batch_slot] = self.num_accepted[chunk.batch_slot]
        first, token_ids = chunk.first_position + skipped, self.token_ids[chunk.batch_slot]
        if draft.guess:
            token_ids[first + 1 :] = draft.guess[skipped : skipped + draft.num_drafts]
        return chunk._replace(first_position=first)

    def _judge(self, chunk, draft, last_state):
        """Return the sequence's hash and length with its accepted drafts, and a verdict."""
        batch_slot, end = chunk.batch_slot, chunk.first_position + chunk.num_tokens
        accepted, state = [], last_state
        for position in range(end - draft.num_drafts, end):
            token_id, _, before = self._record(batch_slot, 0, position)
            if token_id != before % VOCAB_SIZE:
                state, end = before, position
                break
            accepted.append((token_id, None))
        self.num_accepted[batch_slot], guesses, future = len(accepted), [], state
        if draft.heads_slot:  # they guess the truth, but for one token in seven
            holder, pages = self.slots[draft.heads_slot]
            assert all(self.memory[page] == holder for page in pages)
            version, limits = self._record(batch_slot, 0, end - 1)[1], self.scheduler_limits.drafts
            for _ in range(min(self.adapters[holder].heads.num_heads, limits.max_draft_tokens)):
                future = chain(future, future % VOCAB_SIZE, version)
                guesses.append(future % VOCAB_SIZE or 1)
        return state, end, Verdict(accepted, guesses)

    def _write(self, chunk):
        version, batch_slot = None, chunk.batch_slot
        if chunk.adapter_slot:
            version, pages = self.slots[chunk.adapter_slot]
            assert all(self.memory[page] == version for page in pages)
        for position in range(chunk.first_position, chunk.first_position + chunk.num_tokens):
            for table in range(len(self.windows)):
                page = self.block_tables[batch_slot][table, position // self.page_tokens]
                if position % self.page_tokens == 0:
                    self.memory[page] = {}
                token_id = self.token_ids[batch_slot][position]
                self.memory[page][table, position] = [token_id, version, None]

    def _read(self, chunk):
        """Check what the chunk sees, and return the hash of its whole sequence."""
        batch_slot, start = chunk.batch_slot, chunk.first_position
        end, states = start + chunk.num_tokens, set()
        for table, window in enumerate(self.windows):
            first = max(start + 1 - window, 0) if window else 0
            state = self._record(batch_slot, table, first)[2] if first else 0
            for position in range(first, end):
                record = token_id, version, before = self._record(batch_slot, table, position)
                assert token_id == self.token_ids[batch_slot][position] and before in (None, state)
                record[2], state = state, chain(state, token_id, version)
            states.add(state)
        (state,) = states
        for index in range(self.cache.state_pages):
            page = self.block_tables[batch_slot][len(self.windows), index]
            assert start == 0 or self.memory[page] == (index, self._record(batch_slot, 0, start)[2])
            self.memory[page] = index, state
        return state

    def _record(self, batch_slot, table, position):
        """The token, the version that it ran under, and the hash of all that came before it."""
        page = self.block_tables[batch_slot][table, position // self.page_tokens]
        return self.memory[page][table, position]


class Simulation:
    """An engine on those shards, and all that it has said."""

    def __init__(
        self,
        adapters,
        num_pages=64,
        max_sequences=4,
        max_batch_tokens=8,
        num_slots=16,
        host_bytes=100,
        page_tokens=2,
        caches_prefixes=True,
        balanced_tokens=10**6,
        delay=lambda version: 0,
        cache=None,
        drafts=None,
    ):
        limits = SchedulerLimits(
            max_sequences=max_sequences,
            max_batch_tokens=max_batch_tokens,
            page_tokens=page_tokens,
            max_adapter_pages=num_pages,
            num_adapter_slots=num_slots,
            host_cache_bytes=host_bytes,
            caches_prefixes=caches_prefixes,
            balanced_tokens=balanced_tokens,
            cache=cache or CacheShape(),
            drafts=drafts,
        )
        self.shards = Shards(adapters, num_pages, limits, delay)
        self.engine = engine = Engine(self.shards)
        self.pool, self.prefixes, self.manager = engine._pool, engine._prefixes, engine._adapters
        self.counters, self.sequences = engine._counters, engine._sequences
        self.outputs, self.plans, self.abort = {}, self.shards.plans, engine.abort

    def add(self, request):
        self.outputs[request.id] = []
        self.engine.add(request)

    def step(self):
        for output in self.engine.step():
            self.outputs[output.request_id].append(output)

    def drain(self):
        for _ in range(20_000):
            if not self.engine.has_work:
                return
            self.step()
        raise AssertionError(f"These never ended: {list(self.sequences)}")

    def tokens(self, name):
        return [output.token_id for output in self.outputs[name] if output.token_id is not None]
