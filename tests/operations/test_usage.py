"""Usage is the sum of the replies' own, whatever is cancelled, killed or damaged on the way."""

import csv
import io
import itertools
import json
from collections import Counter
from datetime import UTC, datetime

import pytest

from loramux.adapters.storage import FolderStorage, open_storage
from loramux.adapters.store.usage_files import EntryName, UsageFiles
from loramux.errors import UnavailableError
from loramux.gateway import limits
from tests.adapters.test_damage import flip
from tests.api.checks import Stream
from tests.api.server import read_events, wait_for
from tests.operations.shop import read_log
from tests.operations.test_formats import Killed

COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")


def list_usage(shop, who, query="group_by=tenant,adapter"):
    rows = shop.get(who, f"GET /v1/usage?{query}")["data"]
    keys = [tuple(row[name] for name in ("day", "tenant", "adapter") if row[name]) for row in rows]
    return {key: [row[name] for name in COUNTS] for key, row in zip(keys, rows, strict=True)}


def test_usage_is_the_sum_of_the_replies_and_outlives_the_server(open_shop, root):
    expected = {}

    def count(tenant, reply):
        usage, key = reply["usage"], (tenant, reply["model"].partition("@")[0])
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        counts = [1, usage["prompt_tokens"], cached, usage["completion_tokens"]]
        expected[key] = [a + b for a, b in zip(expected.get(key, [0] * 4), counts, strict=True)]

    with open_shop(root) as shop:
        elsewhere, _ = shop.add_ingress()
        version = shop.add("alice", "sql", 1)
        shop.split("alice", "ab", {"sql": 1, "base": 1}).raise_for_status()
        for user, model in enumerate(["sql", f"sql@{version}", "base", *["ab"] * 6]):
            count("alice", shop.ask("alice", model, user=str(user), max_tokens=1 + user).json())
        shop.restart_router()
        count("bob", shop.ask("bob", at=elsewhere, prompt=[[5], [6, 7]], n=3).json())
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        count("bob", read_events(shop.ask("bob", **streamed))[-1])
        chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 3}
        count("root", shop.get("root", "POST /v1/chat/completions", chat))
        assert shop.call("bob", "POST /tokenize", {"prompt": "free"}).is_success
        assert shop.ask("bob", "sql").is_client_error and shop.ask("bob", prompt=[]).is_client_error
    with open_shop(root) as shop:
        assert list_usage(shop, "root") == expected
        shop.router._upkeep.run_once()
        assert list_usage(shop, "root") == expected
        today = f"{datetime.now(UTC):%Y-%m-%d}"
        assert shop.get("bob", "GET /v1/usage")["data"][-1]["day"] == today


def test_the_other_dialects_count_too_under_the_side_that_answered(shop):
    key, messages = shop.new_tenant("polyglot"), [{"role": "user", "content": "hi"}]
    shop.add(key, "sql", 1)
    shop.split(key, "alias", {"sql": 1}).raise_for_status()
    replies = [
        shop.get(key, "POST /v1/responses", {"model": "alias", "input": "hi"}),
        shop.get(
            key, "POST /v1/messages", {"model": "alias", "messages": messages, "max_tokens": 3}
        ),
    ]
    shop.get(key, "POST /v1/messages/count_tokens", {"model": "alias", "messages": messages})
    assert [reply["model"] for reply in replies] == ["sql"] * 2
    tokens_in, tokens_out = (
        sum(reply["usage"][name] for reply in replies) for name in ("input_tokens", "output_tokens")
    )
    assert list_usage(shop, key) == {("polyglot", "sql"): [2, tokens_in, 0, tokens_out]}


def test_cancelled_and_resumed_streams_count_once(open_shop, tmp_path):
    with open_shop() as shop:
        shop.allow_steps(3)
        client = shop.client_for("alice-key", strict=False)
        Stream(client, "base", [5, 6], 100).read(3).close()
        shop.wait_until_idle()
        assert shop.ask("bob", deadline_s=0.05).status_code == 503
        assert list_usage(shop, "root") == {("alice", "base"): [1, 2, 0, 3]}

        shop.allow_steps(4)
        resumed = Stream(client, "base", [5, 6, 7], 10).read(4)
        shop.add_replica()
        shop.kill_replica(shop.replicas["replica0"])
        assert len(resumed.read().token_ids) == 10
        assert list_usage(shop, "root") == {("alice", "base"): [2, 5, 0, 13]}
    lines = read_log(tmp_path / "state", "requests")
    assert [(e["outcome"], e["replica"], e["failovers"]) for e in lines] == [
        ("cancelled", "replica0", 0),
        ("deadline_exceeded", "replica0", 0),
        ("ok", "replica1", 1),
    ]


def test_a_write_that_fails_and_yet_lands_is_counted_once(open_shop, monkeypatch):
    def write_and_fail(*arguments):
        write(*arguments)
        raise UnavailableError("timed out")

    write = UsageFiles.write
    with open_shop() as shop:
        with monkeypatch.context() as patch:
            patch.setattr(UsageFiles, "write", write_and_fail)
            for _ in range(3):
                shop.ask("bob")
                shop.run(shop.gateway.recorder.flush())
                shop.router._upkeep.run_once()
        assert list_usage(shop, "bob") == {("bob", "base"): [3, 9, 0, 6]}


def test_a_kill_at_any_step_of_folding_changes_no_sum(tmp_path, monkeypatch):
    def dying(method):
        def call(*arguments):
            if next(steps) == num_steps:
                raise Killed
            return method(*arguments)

        return call

    for num_steps in range(7):
        files, steps = (
            UsageFiles(open_storage(str(tmp_path / str(num_steps)), False)),
            itertools.count(),
        )
        for number, (day, writer) in enumerate(itertools.product("12", "ab"), 9):
            files.write(EntryName(f"2026-01-0{day}", writer, number), {"t": {"a": (1, 2, 3, 4)}})
        with monkeypatch.context() as patch:
            for name in ("write", "delete"):
                patch.setattr(FolderStorage, name, dying(getattr(FolderStorage, name)))
            try:
                files.fold()
            except Killed:
                assert num_steps < 6
        for _ in ("as it was left", "folded again"):
            assert [[*usage["t"]["a"]] for _, usage in files.read("", "9")] == [[2, 4, 6, 8]] * 2
            files.fold()
        assert not any((tmp_path / f"{num_steps}/usage/journal").iterdir())


@pytest.fixture(scope="module")
def billed(shop):
    days = {
        "2024-01-31": {"alice": {"sql": (1, 10, 0, 5)}},
        "2024-02-01": {"alice": {"sql": (2, 20, 8, 5), "=cmd()": (1, 1, 0, 1)}},
        "2024-02-29": {"bob": {"sql": (4, 40, 0, 5)}},
        "2024-03-01": {"bob": {"sql": (8, 80, 0, 5)}},
    }
    for number, (day, usage) in enumerate(days.items()):
        shop.gateway.usage.write(EntryName(day, "earlier", number), usage)
    return shop


def test_days_are_chosen_and_grouped(billed):
    def february(groups):
        return list_usage(billed, "root", f"start=2024-02-01&end=2024-02-29&group_by={groups}")

    assert february("") == {(): [7, 61, 8, 11]}
    assert february("tenant") == {("alice",): [3, 21, 8, 6], ("bob",): [4, 40, 0, 5]}
    assert february("adapter") == {("=cmd()",): [1, 1, 0, 1], ("sql",): [6, 60, 8, 10]}
    assert february("day") == {("2024-02-01",): [3, 21, 8, 6], ("2024-02-29",): [4, 40, 0, 5]}
    assert len(list_usage(billed, "root", "end=2024-12-31")) == 5


def test_a_tenant_sees_its_own_usage_alone(billed):
    for groups in ("", "tenant", "adapter", "day", "tenant,adapter,day"):
        query = f"end=2024-12-31&group_by={groups}"
        own = list_usage(billed, "bob", query)
        assert own == list_usage(billed, "root", f"{query}&tenant=bob")
        assert sum(counts[0] for counts in own.values()) == 12
    assert list_usage(billed, "bob", "end=2024-02-28") == {}
    assert billed.call("bob", "GET /v1/usage?tenant=").status_code == 403


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("start=1706745600", "YYYY-MM-DD"),
        ("end=2024-02-30", "YYYY-MM-DD"),
        ("start=2024-03-01&end=2024-02-01", "after end"),
        ("group_by=model", "not 'model'"),
        ("month=2024-02", "Unknown query parameter"),
        ("end=2024-12-31", "more than 4 rows"),
    ],
)
def test_a_bad_question_is_refused(billed, monkeypatch, query, cause):
    monkeypatch.setattr(limits, "MAX_USAGE_ROWS", 4)
    refusal = billed.call("root", f"GET /v1/usage?{query}")
    assert refusal.is_client_error and cause in refusal.text


def test_a_months_bill_from_the_command_line(billed):
    def usage(*flags):
        return billed.command("root", "usage", "--month", "2024-02", *flags)

    rows = list(csv.DictReader(io.StringIO(usage("--group-by", "tenant,adapter", "--csv"))))
    assert [(row["adapter"], row["prompt_tokens"]) for row in rows] == [
        ("'=cmd()", "1"),
        ("sql", "20"),
        ("sql", "40"),
    ]
    assert Counter(row["tenant"] for row in json.loads(usage("--json"))) == {"alice": 2, "bob": 1}
    assert "2024-02-29" in usage("--tenant", "bob") and "alice" not in usage("--tenant", "bob")


def test_a_damaged_day_is_told_and_loses_no_later_usage(tmp_path):
    files = UsageFiles(open_storage(str(tmp_path), False))
    files.write(EntryName("2026-01-01", "a", 0), {"t": {"a": (1, 1, 1, 1)}})
    files.fold()
    flip(path := tmp_path / "usage/days/2026-01-01.json", 30)
    for number, day in enumerate(["2026-01-01", "2026-01-02"], 1):
        files.write(EntryName(day, "a", number), {"t": {"a": (1, 1, 1, 1)}})
    for attempt in (files.fold, lambda: list(files.read("", "9"))):
        with pytest.raises(UnavailableError, match=path.name):
            attempt()
    assert len(list(files.read("2026-01-02", "9"))) == 1
    flip(path, 30)
    assert [usage["t"]["a"][0] for _, usage in files.read("", "9")] == [2, 1]


def test_replies_tell_of_a_quota_as_openais_do(shop):
    def describe(response):
        prefix = "x-ratelimit-"
        return {k.removeprefix(prefix): v for k, v in response.headers.items() if prefix in k}

    assert describe(shop.ask("bob")) == {}
    key = shop.new_tenant("rationed", tokens_per_minute=8, max_concurrent_requests=1)
    assert describe(shop.ask(key)) == {
        "limit-requests": "1",
        "remaining-requests": "0",
        "limit-tokens": "8",
        "remaining-tokens": "3",
        "reset-tokens": "38s",
    }
    shop.allow_steps(1)
    running = Stream(shop.client_for(key, strict=False), "base", [5], 20).read(1)
    refused = shop.ask(key)
    shop.allow_steps()
    assert (refused.status_code, describe(refused)["remaining-requests"]) == (429, "0")
    running.read()
    refused = wait_for(lambda: "a minute" in (reply := shop.ask(key)).text and reply)
    assert describe(refused)["remaining-tokens"] == "0" and "m" in describe(refused)["reset-tokens"]
