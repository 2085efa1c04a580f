"""What `/metrics` and the status routes tell, and to whom."""

import pytest

from tests.api.echo_engine import EchoEngine
from tests.api.server import Server, read_metrics

TENANTS = {"root": {"keys": ["root"], "admin": True}, "alice": {"keys": ["alice"]}}


def get(server, path, key=None):
    return server.http.get(path, headers={"authorization": f"Bearer {key}"} if key else {})


@pytest.mark.parametrize("is_open", [False, True])
def test_a_scraper_without_a_key_gets_the_gateways_metrics_only_if_allowed(zoo, tmp_path, is_open):
    settings = {"tenants": TENANTS} | ({"allow_open_metrics": True} if is_open else {})
    with Server(zoo.base("llama"), tmp_path, EchoEngine, **settings) as server:
        server.client_for("alice").completions.create(model="base", prompt=[5], max_tokens=1)
        server.wait_until_idle()
        assert "alice" in get(server, "/metrics", "root").text
        assert [get(server, "/metrics", key).status_code for key in ("alice", "x")] == [403, 401]
        scraped = get(server, "/metrics")
    assert scraped.status_code == (200 if is_open else 401)
    if is_open:
        assert {name for name, *_ in read_metrics(scraped.text)} == {
            "vllm:num_requests_waiting",
            "vllm:num_requests_running",
            "vllm:kv_cache_usage_perc",
            "vllm:lora_requests_info",
        }
        assert "alice" not in scraped.text and scraped.text.count("# TYPE") == 4


def test_any_key_gets_the_summary(zoo, tmp_path):
    with Server(zoo.base("llama"), tmp_path, EchoEngine, tenants=TENANTS) as server:
        assert get(server, "/v1/status/summary").status_code == 401
        for key, is_admin in (("alice", False), ("root", True)):
            summary = get(server, "/v1/status/summary", key).json()
            state = {"serving": True, "paused": False, "sleeping": False, "stalled_s": 0}
            assert summary == {"model": "base", "admin": is_admin} | state
