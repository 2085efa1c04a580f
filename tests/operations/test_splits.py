"""Names that divide their requests: canaries, A/B tests and aliases."""

import random
from collections import Counter

import pytest

from loramux.adapters.registry.splits import NUM_BUCKETS, choose_side, hash_user, share_out
from loramux.adapters.store.manifest import Side
from tests.api.server import read_events, wait_for
from tests.operations.shop import write_adapter
from tests.operations.test_history import list_history


def divide(weights, earlier=()):
    sides = [Side(adapter=n, weight=weight, owner="", name=n) for n, weight in weights.items()]
    return share_out(sides, earlier)


def place(split, name="canary", count=10_000):
    return [choose_side(name, split, hash_user(f"user-{i}")).adapter for i in range(count)]


def test_ten_thousand_users_divide_within_a_point():
    split = divide({"old": 90, "new": 10})
    assert abs(place(split).count("new") - 1000) <= 100
    both = zip(place(split), place(split, "another"), strict=True)
    assert Counter(both)["new", "new"] < 150  # each split draws its own users


def test_a_users_side_is_the_same_in_every_process_and_release():
    assert "".join(place(divide({"a": 1, "b": 1}), count=16)) == "aaaaabbabbbbbbab"


def test_a_change_of_weights_moves_no_more_than_it_must():
    def count_shared(first, second):
        return sum(max(0, min(b, d) - max(a, c)) for a, b in first for c, d in second)

    rng, split = random.Random(0), divide({"a": 1})
    for _ in range(40):
        weights = {n: rng.choice([0, 1e-3, 1, 7, 90]) for n in rng.sample("abcde", 3)} | {"f": 1}
        before, split = {side.name: side.buckets for side in split}, divide(weights, split)
        edges = sorted(each for side in split for each in side.buckets)
        assert [start for start, _ in edges] + [NUM_BUCKETS] == [0] + [end for _, end in edges]
        for side in split:
            had, has = before.get(side.name, ()), side.buckets
            num_had, num_has = count_shared(had, had), count_shared(has, has)
            assert abs(num_has - NUM_BUCKETS * side.weight / sum(weights.values())) < 1
            assert count_shared(had, has) == min(num_had, num_has)


def test_undoing_a_change_moves_the_same_users_back():
    canary = divide({"old": 90, "new": 10})
    assert divide({"old": 90, "new": 10}, divide({"old": 1, "new": 1}, canary)) == canary


def test_a_canary_from_its_first_user_to_its_end(open_shop):
    def sides():
        replies = [shop.ask("alice", "sql", user=f"user-{i}").json() for i in range(24)]
        return [(reply["model"], reply["adapter_version"]) for reply in replies]

    with open_shop() as shop:
        old, new = shop.add("alice", "sql", 1), shop.add("alice", "sql-next", 2)
        stable = f"sql@{old[:8]}"
        made = shop.split("alice", "sql", {stable: 70, "sql-next": 30}).json()
        assert (made["version"], made["previous_version"]) == (None, old)
        assert made["split"][1] == {"adapter": "sql-next", "weight": 30}
        first = sides()
        assert set(first) == {(stable, old), ("sql-next", new)}
        shop.wait_until_idle()
        counted = shop.metrics()["loramux_split_requests_total", "ok", "sql-next", "sql", "alice"]
        assert counted == first.count(("sql-next", new))

        shop.restart_router()
        assert sides() == first
        shop.split("alice", "sql", {"sql-next": 60, stable: 40}).raise_for_status()
        moved = {(a[1], b[1]) for a, b in zip(first, sides(), strict=True) if a != b}
        assert moved == {(old, new)}
        shop.get("alice", "POST /v1/adapters/sql/rollback")
        assert sides() == first
        shop.get("alice", "POST /v1/adapters/sql/rollback", {"version": old})
        assert set(sides()) == {("sql", old)}
        assert not [key for key in shop.metrics() if "sql-next" in key]


def test_an_alias_follows_its_name_and_a_side_may_be_the_base(shop):
    shop.add("alice", "target", 1)
    shop.split("alice", "alias", {"target": 1, "base": 0}).raise_for_status()
    newer = shop.add("alice", "target", 2)
    assert shop.version_of("alice", "alias") == newer
    chunks = read_events(shop.ask("alice", "alias", stream=True))
    assert {chunk["model"] for chunk in chunks} == {"target"}
    assert shop.get("alice", "GET /v1/models/alias")["id"] == "alias"
    shop.split("alice", "alias", {"target": 1, "base": 1}).raise_for_status()
    assert {shop.version_of("alice", "alias") for _ in range(40)} == {newer, None}
    lorax = {"inputs": "hi", "parameters": {"adapter_id": "alias", "max_new_tokens": 1}}
    assert shop.call("alice", "POST /generate", lorax).is_success
    assert "is a split" in shop.call("alice", "GET /v1/exports/alias").text
    uploaded = shop.add("alice", "alias", 3)
    assert shop.version_of("alice", "alias") == uploaded


def test_a_version_that_a_split_uses_is_kept(open_shop, tmp_path):
    with open_shop(keep_versions=2, garbage_age_s=0.3) as shop:
        mine, shared = shop.add("alice", "mine", 1), shop.add("root", "common", 2)
        shop.split("alice", "a", {f"mine@{mine}": 1}).raise_for_status()
        shop.split("alice", "b", {f"common@{shared}": 1}).raise_for_status()
        later = [shop.add("alice", "mine", number) for number in (3, 4, 5)]
        others = [shop.add("root", "common", number) for number in (6, 7)]
        wait_for(lambda: not (tmp_path / "state/versions" / later[0]).exists(), 20)
        assert list_history(shop, "alice", "mine") == [later[2], later[1], mine]
        assert list_history(shop, "bob", "common") == others[::-1]  # no trace of Alice's split
        assert [shop.version_of("alice", name) for name in "ab"] == [mine, shared]
        assert (tmp_path / "state/versions" / shared).exists()


def test_a_shared_split_is_not_turned_by_a_tenants_own_names(open_shop, tmp_path):
    write_adapter(tmp_path / "folders/inner", 1)
    with open_shop(adapter_dirs=[tmp_path / "folders"]) as shop:
        shop.split("root", "outer", {"inner": 1}).raise_for_status()
        own = shop.add("bob", "inner", 2)
        assert shop.version_of("bob", "outer") == shop.version_of("alice", "inner") != own
        assert shop.call("bob", "DELETE /v1/adapters/inner").is_success


@pytest.mark.parametrize(
    ("name", "weights", "fields", "cause"),
    [
        ("new", {"absent": 1}, {}, "does not exist"),
        ("new", {"leaf": 0}, {}, "above 0"),
        ("new", {"leaf": -1, "base": 2}, {}, "weight"),
        ("new", {"leaf": 1, "base:leaf": 1}, {}, "the same adapter"),
        ("new", {"branch": 1}, {}, "a split too"),
        ("new", {"leaf": 1}, {"source": "x"}, "one of"),
        ("new", {"leaf": 1}, {"metadata": {}}, "adds none"),
        ("new", {"leaf": 1}, {"pinned": True}, "admin key"),
        ("base", {"leaf": 1}, {}, "the base model"),
        ("branch", {"branch": 1}, {}, "the split itself"),
        ("leaf", {"base": 1}, {}, "side of the split 'branch'"),
    ],
)
def test_a_bad_split_changes_nothing(shop, name, weights, fields, cause):
    shop.add("bob", "leaf", 1)
    shop.split("bob", "branch", {"leaf": 1}).raise_for_status()
    before = shop.get("bob", "GET /v1/adapters")
    refusal = shop.split("bob", name, weights, **fields)
    assert refusal.is_client_error and cause in refusal.text
    assert shop.split("bob", "new", {"leaf": 1}, dry_run=True).json()["split"]
    assert shop.get("bob", "GET /v1/adapters") == before


def test_no_change_leaves_a_split_without_a_side(shop):
    shop.add("root", "needed", 1)
    shop.split("alice", "user", {"needed": 1}).raise_for_status()
    assert "'user' of the tenant 'alice'" in shop.call("root", "DELETE /v1/adapters/needed").text
    assert "alice" not in shop.call("bob", "DELETE /v1/adapters/needed").text
    shop.split("alice", "user", {"base": 1}).raise_for_status()
    shop.get("root", "DELETE /v1/adapters/needed")
    assert "has been removed" in shop.call("alice", "POST /v1/adapters/user/rollback").text
