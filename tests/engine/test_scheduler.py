"""The scheduler, the pool and the adapter manager, shaken on two-token pages."""

import dataclasses
import gc
import random

import pytest

from loramux.adapters.ref import AdapterRef
from loramux.adapters.store.gc_pause import pausing_gc
from loramux.adapters.weights import HeadsShape
from loramux.engine.scheduling.drafting.policy import DraftLimits
from loramux.engine.scheduling.page_pool import PagePool
from loramux.engine.scheduling.prefix_cache import PrefixCache
from loramux.models.pages import CacheGroup, CacheShape
from tests.engine.simulation import VOCAB_SIZE, Simulation, adapter, answer_alone, make_request

CACHES = [
    CacheShape(),
    CacheShape((CacheGroup(5, 1),)),
    CacheShape((CacheGroup(4, 2), CacheGroup(0, 1))),
    CacheShape(state_pages=3),
    CacheShape((CacheGroup(0, 1), CacheGroup(3, 1)), state_pages=2),
]


@pytest.mark.parametrize(
    "seed", [*range(80), *(pytest.param(each, marks=pytest.mark.slow) for each in range(80, 1000))]
)
def test_under_any_traffic_answers_are_right_and_every_page_comes_back(seed, monkeypatch):
    rng, cache = random.Random(seed), CACHES[seed % len(CACHES)]
    monkeypatch.setattr("loramux.engine.scheduling.snapshots.INTERVAL_BLOCKS", rng.randint(1, 3))
    # Pins take at most half, which leaves room for any request.
    least_pages = 2 * (cache.count_pages(33, 64, page_tokens=2) + 6)
    heads = [None, None, HeadsShape(3, 1, False, 0)]
    adapters = {
        f"v{i}": adapter(rng.randint(1, 6), rng.choice([(), (), (3,)]), rng.choice(heads))
        for i in range(8)
    }
    drafts = None
    if seed % 2 and not cache.state_pages:
        drafts = DraftLimits(max_draft_tokens=rng.randint(1, 5), always=rng.random() < 0.7)
    versions = [None, "vanished", *adapters]
    simulation = Simulation(
        adapters,
        num_pages=least_pages + rng.choice([0, 14, 150]),
        cache=cache,
        max_sequences=rng.choice([1, 3, 8]),
        max_batch_tokens=rng.choice([8, 13, 64]),
        num_slots=rng.choice([4, 16]),
        host_bytes=rng.choice([1, 12, 100]),
        caches_prefixes=rng.random() < 0.8,
        delay=lambda _: rng.randint(0, 4),
        drafts=drafts,
    )
    simulation.engine.overlaps = rng.random() < 0.8
    stems = [[rng.randrange(VOCAB_SIZE) for _ in range(16)] for _ in range(3)]
    requests, aborted = {}, set()
    for name in map(str, range(60)):
        prompt = rng.choice(stems)[: rng.randint(1, 16)] + [1] * rng.randint(0, 3)
        stops, version = rng.random() < 0.4, rng.choice(versions)
        requests[name] = make_request(name, prompt, rng.randint(0, 14), version, stops)
        if drafts and version != "vanished" and rng.random() < 0.6:
            truth = answer_alone(requests[name], adapters)
            predicted = tuple(each if rng.random() < 0.85 else 2 for each in truth)
            requests[name] = dataclasses.replace(requests[name], predicted_token_ids=predicted)
        simulation.add(requests[name])
        if rng.random() < 0.15:
            aborted.add(victim := rng.choice(list(simulation.sequences)))
            simulation.abort(victim)
        if rng.random() < 0.1:
            simulation.manager.forget(rng.choice(versions[1:]))
        if rng.random() < 0.1:
            pins = [AdapterRef(each, "") for each in rng.sample(versions[1:], rng.randint(0, 5))]
            simulation.engine.set_pinned(pins[1:], default_heads=pins[0] if pins else None)
        for _ in range(rng.choice([0, 0, 1, 5])):
            simulation.step()
    simulation.drain()
    assert bool(drafts) == (simulation.counters.accepted_draft_tokens > 0)

    for name, request in requests.items():
        tokens = simulation.tokens(name)
        if request.adapter and request.adapter.version == "vanished":
            assert not tokens and (name in aborted or simulation.outputs[name][-1].error)
        elif name in aborted:
            assert tokens == answer_alone(request, adapters)[: len(tokens)]
        else:
            assert tokens == answer_alone(request, adapters)
            assert simulation.outputs[name][-1].finish_reason

    for version in versions[1:]:
        simulation.manager.forget(version)
    pool = simulation.pool
    assert not simulation.shards.host and simulation.manager.host_bytes == 0
    assert pool.num_free + simulation.prefixes.num_idle == pool.num_pages
    assert sorted(pool.allocate(pool.num_pages)) == list(range(pool.num_pages))


@pytest.mark.parametrize("cache", CACHES)
def test_preempted_requests_keep_their_tokens(cache):
    simulation = Simulation({}, num_pages=cache.count_pages(28, 8, page_tokens=2) + 4, cache=cache)
    requests = [make_request(str(i), [i] * 3, 25) for i in range(4)]
    for request in requests:
        simulation.add(request)
    simulation.drain()
    assert simulation.counters.preemptions > 0
    assert all(simulation.tokens(r.id) == answer_alone(r, {}) for r in requests)


def test_a_busy_adapter_does_not_starve_a_large_one():
    simulation = Simulation({"busy": adapter(2), "large": adapter(26)}, num_pages=32)
    for number in range(400):
        simulation.add(make_request(f"flood-{number}", [number % 7] * 4, 4, "busy"))
        if number == 10:
            simulation.add(make_request("victim", [1, 2], 2, "large"))
        simulation.step()
        if simulation.outputs.get("victim"):
            break
    assert 10 < number < 60


def test_nobody_else_waits_for_a_slow_adapter():
    adapters = {"slow": adapter(), "quick": adapter()}
    simulation = Simulation(adapters, delay=lambda version: 500 * (version == "slow"))
    simulation.add(make_request("first", [1], 1, "slow"))
    for number in range(30):
        simulation.add(make_request(str(number), [1], 2, "quick"))
    for _ in range(100):
        simulation.step()
    assert list(simulation.sequences) == ["first"]


def test_requests_for_one_adapter_run_together_and_it_is_read_once():
    adapters = {version: adapter() for version in "ab"}
    simulation = Simulation(adapters, max_sequences=4, max_batch_tokens=16)
    for number in range(8):
        simulation.add(make_request(str(number), [number % 7] * 2, 5, "ab"[number % 2]))
    simulation.drain()
    assert all(len({chunk.adapter_slot for chunk in plan.chunks}) == 1 for plan in simulation.plans)
    assert simulation.shards.reads == ["a", "b"]


@pytest.mark.parametrize(
    ("second", "num_cached"),
    [
        (dict(version="a"), 8),
        (dict(version="b"), 0),
        ({}, 0),
        (dict(version="a", tenant="other"), 0),
        (dict(version="a", cache_salt="salt"), 0),
    ],
)
def test_prefixes_are_shared_within_a_version_tenant_and_salt(second, num_cached):
    simulation = Simulation({"a": adapter(), "b": adapter()})
    for name, fields in (("first", dict(version="a")), ("second", second)):
        simulation.add(make_request(name, [1] * 9, 1, **fields))
        simulation.drain()
    assert simulation.outputs["second"][0].num_cached_tokens == num_cached


def test_activated_lora_reuses_the_base_prefix_before_its_invocation():
    simulation = Simulation({"activated": adapter(invocation=(3, 4))})
    for name, version in (("base", None), ("tuned", "activated")):
        simulation.add(make_request(name, [3, 4, 1, 1, 1, 3, 4, 1, 1], 1, version))
        simulation.drain()
    assert simulation.outputs["tuned"][0].num_cached_tokens == 4


def test_a_pinned_adapter_stays_through_pressure_and_pins_stop_at_half_the_pool():
    adapters = {version: adapter(6) for version in ("pin", "second pin", "a", "b", "c")}
    simulation = Simulation(adapters, num_pages=20)
    simulation.manager.set_pinned([AdapterRef("pin", ""), AdapterRef("second pin", "")])
    simulation.drain()
    for version in "abc":
        simulation.add(make_request(version, [1] * 8, 4, version))
    simulation.drain()
    assert simulation.manager.versions(lambda adapter: adapter.resident) == {"pin", "c"}


@pytest.mark.parametrize(("adapter_pages", "max_tokens"), [(11, 1), (9, 1), (6, 20)])
def test_a_request_that_can_never_fit_is_told_so_and_others_go_on(adapter_pages, max_tokens):
    simulation = Simulation({"large": adapter(adapter_pages)}, num_pages=10)
    simulation.add(make_request("large", [1] * 4, max_tokens, "large"))
    simulation.add(make_request("small", [1], 3))
    simulation.drain()
    assert "Raise pool_bytes" in str(simulation.outputs["large"][-1].error)
    assert len(simulation.tokens("small")) == 3


def test_prompts_are_spread_over_the_steps_of_a_full_batch():
    simulation = Simulation({}, 400, max_sequences=5, max_batch_tokens=64, balanced_tokens=8)
    for number in range(4):
        simulation.add(make_request(str(number), [number] * 10, 20))
    simulation.step()
    simulation.add(make_request("late", [5] * 30, 1))
    simulation.drain()
    sizes = [sum(chunk.num_tokens for chunk in plan.chunks) for plan in simulation.plans]
    assert sizes[:5] == [40, 16, 16, 10, 4]


@pytest.mark.parametrize(("version", "pins"), [("large", []), (None, ["large"])])
def test_without_max_tokens_a_request_ends_where_the_pool_does(version, pins):
    adapters = {"large": adapter(4)}
    simulation = Simulation(adapters, num_pages=10)
    simulation.engine.set_pinned([AdapterRef(pin, "") for pin in pins])
    simulation.drain()
    simulation.add(make_request("open", [1] * 4, None, version))
    simulation.drain()
    last = simulation.outputs["open"][-1]
    assert (last.finish_reason, last.error) == ("length", None)
    assert simulation.tokens("open") == answer_alone(
        make_request("", [1] * 4, 9, version), adapters
    )
    assert simulation.pool.num_available == 10 - 4 * len(pins)


def test_forgetting_a_version_looks_at_its_own_pages_only():
    class Counted(str):
        comparisons = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            Counted.comparisons += 1
            return str.__eq__(self, other)

    pool = PagePool(500)
    prefixes = PrefixCache(pool)
    for page in pool.allocate(500):
        prefixes.offer(page.to_bytes(2), (page,), Counted(page))
        prefixes.release([(page,)])
    for page in range(500):
        prefixes.forget(Counted(page))
    assert pool.num_free == 500 and Counted.comparisons <= 4 * 500


def test_parking_a_long_prefix_leaves_the_garbage_collector_nothing_new_to_walk():
    pool = PagePool(2000)
    prefixes, blocks = PrefixCache(pool), [(page,) for page in pool.allocate(2000)]
    for block in blocks:
        prefixes.offer(repr(block).encode(), block, None)
    with pausing_gc():
        before = len(gc.get_objects(0))
        prefixes.release(blocks)
        num_new = len(gc.get_objects(0)) - before
    assert prefixes.num_idle == 2000 and num_new < 200
