"""A line for each request, and the same timings as spans."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from loramux.adapters.storage import open_storage
from loramux.adapters.store import line_log
from loramux.engine.engine import Engine
from tests.api.server import wait_for
from tests.operations.collector import collecting
from tests.operations.shop import read_log

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def collector():
    """The URL of an OTLP collector on loopback, and the spans that it has been sent."""
    spans = []
    with collecting(spans.extend) as url:
        yield url, spans


def test_a_line_and_its_spans_say_what_a_request_was_and_no_more(open_shop, tmp_path, collector):
    url, spans = collector
    with open_shop(start_engine=Engine.start, otlp_endpoint=url) as shop:
        version = shop.add("alice", "sql", 1)
        shop.split("alice", "alias", {"sql": 1}).raise_for_status()
        fields = {"prompt": "a private matter, " * 4, "user": "someone", "ignore_eos": True}
        traced = {"x-request-id": "cold", "traceparent": f"00-{TRACE}-{PARENT}-01"}
        shop.ask("alice", "alias", headers=traced, **fields)
        usage = shop.ask("alice", "alias", request_id="warm", **fields).json()["usage"]
        shop.ask("bob", 'no\n"such\x1b')
    cold, warm, refused = read_log(tmp_path / "state", "requests")
    assert (
        cold["id"] == "cold"
        and warm.items()
        >= {
            "id": "warm",
            "tenant": "alice",
            "model": "alias",
            "adapter": "sql",
            "version": version,
            "replica": "replica0",
            "outcome": "ok",
            "prompt_tokens": usage["prompt_tokens"],
            "cached_tokens": usage["prompt_tokens_details"]["cached_tokens"],
            "completion_tokens": 2,
        }.items()
    )
    assert warm["cached_tokens"] > 0
    assert 0 < cold["queued_s"] + cold["loading_s"] <= cold["first_token_s"] + 1e-3
    assert cold["first_token_s"] <= cold["total_s"]
    assert (refused["model"], refused["outcome"]) == ('no\n"such\x1b', "model_not_found")
    everything = json.dumps([cold, warm, refused]) + repr(spans)
    assert not [word for word in ("private", "someone", "alice-key") if word in everything]

    by_name = {span.name: span for span in spans if span.trace_id.hex() == TRACE}
    seconds = {n: (s.end_time_unix_nano - s.start_time_unix_nano) / 1e9 for n, s in by_name.items()}
    root = by_name.pop("request")
    assert root.parent_span_id.hex() == PARENT and len(by_name) == 5
    assert {span.parent_span_id for span in by_name.values()} == {root.span_id}
    loading_s = seconds["load version"] + seconds["load adapter"]
    assert [seconds["request"], seconds["queue"], loading_s] == pytest.approx(
        [cold["total_s"], cold["queued_s"], cold["loading_s"]], abs=1e-4
    )
    assert [span.name for span in spans].count("load adapter") == 1  # the second found it there
    assert [span.status.message for span in spans if span.status.code] == ["model_not_found"]


@pytest.mark.slow
def test_the_log_tells_a_wait_in_the_queue_from_a_slow_replica(open_shop, tmp_path):
    with open_shop(max_sequences=1) as shop, ThreadPoolExecutor(8) as clients:
        shop.allow_steps(0)
        for _ in range(8):
            clients.submit(shop.ask, "bob")
        wait_for(lambda: shop.status()["num_requests"] == 8 and shop.status()["num_queued"])
        time.sleep(0.2)
        shop.allow_steps()
    lines = sorted(read_log(tmp_path / "state", "requests"), key=lambda line: line["queued_s"])
    assert lines[-1]["queued_s"] >= 0.2 and lines[0]["first_token_s"] - lines[0]["queued_s"] >= 0.2


def test_lines_are_all_kept_until_their_day_is_too_old(root, monkeypatch):
    def read_numbers():
        days = [f"logs/requests/{day}" for day in storage.folders("logs/requests")]
        paths = [f"{day}/{name}" for day in days for name in storage.file_names(day)]
        return [json.loads(line)["n"] for each in storage.read(paths) for line in each.splitlines()]

    monkeypatch.setattr(line_log, "_MAX_OBJECT_BYTES", 20)
    storage = open_storage(root, durable=True)
    storage.write("logs/requests/2020-01-01/old.jsonl", b'{"n": -1}\n')
    for numbers in (range(4), range(4, 6)):  # a restart
        log = line_log.LineLog(storage, "requests")
        for number in numbers:
            log.add({"n": number})
            log.flush()
    assert sorted(read_numbers()) == list(range(-1, 6))
    log.delete_older(1)
    assert sorted(read_numbers()) == list(range(6))


def test_the_request_log_can_be_turned_off_and_usage_goes_on(open_shop, tmp_path):
    with open_shop(keep_request_log_days=0) as shop:
        shop.ask("bob")
        assert shop.get("bob", "GET /v1/usage")["data"][0]["requests"] == 1
    assert read_log(tmp_path / "state", "requests") == []
