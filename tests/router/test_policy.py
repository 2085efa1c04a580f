"""The policy alone, driven by hand."""

import itertools
import random
from collections import Counter, deque

import pytest

from benchmarks.routing_simulation import RoundRobin, Simulation, make_arrivals
from loramux.adapters.registry.roster import Roster
from loramux.config import Settings
from loramux.errors import DeadlineError, OverloadedError
from loramux.router.admission import AdmissionControl
from loramux.router.policy import AffinityPolicy
from loramux.transport.messages import Ticket

_ids = itertools.count()


def fleet(num_replicas, max_sequences=64, weights=None):
    policy = AffinityPolicy(max_sequences, weights or {})
    for index in range(num_replicas):
        policy.replica(str(index)).accepting = True
    return policy


def admission_with(settings, queue, clock):
    settings = Settings.parse(settings)
    return AdmissionControl(settings, Roster(settings), queue, clock)


def ticket(version, tenant="default", **fields):
    return Ticket(str(next(_ids)), tenant, version, **fields)


def send(policy, version, count=1, **fields):
    for _ in range(count):
        policy.queue.add(ticket(version, **fields))
    return policy.dispatch()


def test_the_pool_beats_host_memory_which_beats_nowhere():
    policy = fleet(3)
    policy.replica("1").host_versions = {"a", "b"}
    policy.replica("2").pool_versions = {"a"}
    assert [send(policy, version)[0].replica for version in "abc"] == ["2", "1", "0"]


def test_a_small_burst_at_a_cold_adapter_goes_to_one_replica():
    assert {grant.replica for grant in send(fleet(4), "a", 10)} == {"0"}


def test_a_quiet_fleet_shares_cold_adapters_out():
    policy, homes = fleet(4), Counter()
    for version in range(40):
        (grant,) = send(policy, str(version))
        homes[grant.replica] += 1
        policy.release(grant.id)
    assert list(homes.values()) == [10] * 4


def test_a_repeated_long_prefix_goes_where_it_was():
    policy = fleet(4)
    first = [send(policy, None, prefix_keys=(key,))[0].replica for key in range(4)]
    again = [send(policy, None, prefix_keys=(key,))[0].replica for key in (3, 3, 1, 0)]
    assert len(set(first)) == 4 and again == [first[3], first[3], first[1], first[0]]


def test_a_hot_adapter_spreads_and_shrinks_back():
    policy, running, rng = fleet(4), deque(), random.Random(0)

    def run(concurrency):
        used = []
        for _ in range(2000):
            running.extend(send(policy, "hot" if rng.random() < 0.9 else str(rng.randrange(20))))
            while len(running) > concurrency:
                policy.release(running.popleft().id)
            used += [running[-1].replica] if running[-1].ticket.version == "hot" else []
        return len(set(used[-500:]))

    assert [run(3), run(200), run(3)] == [1, 4, 1]


def test_no_batch_has_room_while_a_ticket_waits():
    policy, grants, rng = fleet(3, max_sequences=8), [], random.Random(1)
    waited = 0
    for _ in range(3000):
        if grants and rng.random() < (0.3 if len(policy.queue) < 5 else 0.7):
            policy.release(grants.pop(rng.randrange(len(grants))).id)
            grants += policy.dispatch()
        else:
            grants += send(policy, str(int(rng.paretovariate(1))), prefix_keys=(rng.randrange(5),))
        loads = [replica.num_granted for replica in policy.replicas.values()]
        assert sum(loads) == len(grants) and max(loads) <= policy.grants_per_replica
        assert not policy.queue or min(loads) >= 8
        waited += bool(policy.queue)
    assert waited > 500


def drain(policy, running, count):
    """End the oldest sequence `count` times, and return who got the grants."""
    granted = []
    for _ in range(count):
        policy.release(running.popleft().id)
        granted += (new := policy.dispatch())
        running.extend(new)
    return [grant.ticket for grant in granted]


def test_a_flood_holds_another_adapter_up_for_one_turn_only():
    policy = fleet(1)
    running = deque(send(policy, "flood", 5000))
    send(policy, "other")
    assert "other" in [each.version for each in drain(policy, running, 65)]


def test_a_lower_priority_goes_first_within_its_tenant_only():
    policy = fleet(1, max_sequences=1)
    running = deque(send(policy, None, 9))
    for version, priority in zip("abc", (1, -2, -1), strict=True):
        send(policy, version, priority=priority)
    send(policy, "d", tenant="other", priority=5)
    order = [each.version for each in drain(policy, running, len(policy.queue))]
    assert order[:3] == ["d", "b", "c"] and order[-1] == "a"


def test_an_adapters_requests_leave_together():
    policy = fleet(1, max_sequences=4)
    running = deque(send(policy, None, 5))
    for version in "abcabcabc":
        send(policy, version)
    assert "".join(each.version for each in drain(policy, running, 9)) == "aaabbbccc"


def test_tokens_follow_the_weights_however_wrong_the_estimates():
    policy = fleet(1, max_sequences=16, weights={"heavy": 3.0})
    true_tokens, got, running = {"heavy": 40, "light": 900}, Counter(), deque()
    for tenant in true_tokens:
        running.extend(send(policy, None, 20_000, tenant=tenant, expected_tokens=300))
    for _ in range(15_000):
        ended = running.popleft().ticket
        got[ended.tenant] += true_tokens[ended.tenant]
        policy.release(ended.id, true_tokens[ended.tenant])
        running.extend(policy.dispatch())
    assert got["heavy"] / got["light"] == pytest.approx(3, rel=0.1)


def test_a_newcomer_goes_next_but_has_saved_no_credit():
    policy = fleet(1, max_sequences=4)
    running = deque(send(policy, None, 1000, tenant="busy", expected_tokens=100))
    drain(policy, running, 500)
    send(policy, None, 100, tenant="new", expected_tokens=100)
    order = [each.tenant for each in drain(policy, running, 20)]
    assert order[0] == "new" and order.count("new") in (10, 11)


@pytest.mark.slow
def test_a_zipf_catalogue_ten_times_the_capacity_is_loaded_far_less_than_by_round_robin():
    arrivals = make_arrivals(catalogue=1000, requests_per_s=8 * 30, seconds=40)
    ours, theirs = [
        Simulation(kind(256, {}), 8, capacity=100, warm_up_s=25).run(arrivals)
        for kind in (AffinityPolicy, RoundRobin)
    ]
    assert ours.adapter_loads <= theirs.adapter_loads / 4


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


def test_the_queue_is_bounded_for_each_tenant_but_not_for_failovers():
    policy = fleet(0)
    admission = admission_with({"max_queued_requests": 3}, policy.queue, Clock())
    send(policy, None, 3)
    with pytest.raises(OverloadedError, match="queue is full"):
        admission.admit_ticket(ticket(None))
    admission.admit_ticket(ticket(None, admitted=True))
    admission.admit_ticket(ticket(None, tenant="another"))


def test_a_deadline_that_the_queue_cannot_meet_is_refused_at_once():
    policy, clock = fleet(0), Clock()
    admission = admission_with({}, policy.queue, clock)
    send(policy, "busy", 1000)
    for _ in range(100):
        clock.now += 0.1
        admission.note_finished()
    with pytest.raises(DeadlineError, match=r"about 9\d\.\d s"):
        admission.admit_ticket(ticket("busy", deadline_s=30))
    admission.admit_ticket(ticket("other", deadline_s=30))  # it waits for one turn only


def test_a_token_quota_refills_at_its_rate():
    clock, tenants = Clock(), {"a": {"tokens_per_minute": 600}}
    admission = admission_with({"tenants": tenants}, fleet(0).queue, clock)
    admission.admit_ticket(ticket(None, "a", expected_tokens=100))
    admission.spend("a", 700)
    with pytest.raises(OverloadedError) as refusal:
        admission.admit_ticket(ticket(None, "a"))
    assert refusal.value.retry_after_s == pytest.approx(20)
    clock.now += 20.1
    admission.admit_ticket(ticket(None, "a"))
