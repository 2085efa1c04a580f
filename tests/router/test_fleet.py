"""Several replicas and ingresses together, without Ray."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from loramux import SamplingParams
from loramux.actor import Actor
from loramux.adapters.store.store import AdapterStore
from loramux.gateway.job import Job
from loramux.gateway.record import RequestRecord
from tests.api.checks import answers_like, complete
from tests.api.echo_engine import EchoEngine
from tests.api.server import Server, read_metrics, wait_for


async def generate(gateway, tenant, model, prompt, max_tokens):
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
    async with (
        gateway.open(RequestRecord(Actor(tenant), model)) as opened,
        gateway.generate(opened, Job(prompts=[prompt], params=params)) as generation,
    ):
        return (await generation.results())[0]


def test_one_load_reaches_every_ingress_and_replicas_started_later(zoo, tmp_path):
    entry = zoo["rank_3"]
    with Server(entry.base, tmp_path, allowed_sources=[str(zoo.folder)]) as server:
        server.http.post("/v1/adapters", json={"name": "sql", "source": str(entry.adapter)})
        assert answers_like(server.client, "sql", entry)
        url, _ = server.add_ingress()
        server.add_replica()
        server.kill_replica(server.replicas["replica0"])
        assert answers_like(openai.OpenAI(base_url=f"{url}/v1", api_key="none"), "sql", entry)

        # Idle, it stays in the metrics, and both ingresses tell the same story.
        wait_for(lambda: server.metrics()["loramux_engine_generated_tokens_total", "replica1"] == 8)
        server.wait_until_idle()
        for each in (server.url, url):
            metrics = read_metrics(httpx.get(f"{each}/metrics").text)
            assert metrics["loramux_resident_adapters", "replica1", "pool"] == 1
            assert metrics["loramux_tokens_total", "generated", "default"] == 16
            assert metrics["loramux_time_to_first_token_seconds_count",] == 2
            assert metrics["loramux_time_between_tokens_seconds_count",] == 2
            assert metrics["vllm:num_requests_waiting", "base"] == 0
            assert metrics["vllm:kv_cache_usage_perc", "base"] == 0
            (info,) = [key for key in metrics if key[0] == "vllm:lora_requests_info"]
            assert info[2:] == ("sql", "")


def test_the_number_of_series_does_not_grow_with_the_adapters(zoo, tmp_path):
    with Server(zoo.base("llama"), tmp_path, adapter_dirs=[zoo.folder / "adapters"]) as server:
        counts = []
        for entry in zoo.matching("llama")[:6]:
            complete(server.client, entry.name, [5], 2)
            server.wait_until_idle()
            counts.append(len(server.metrics()))
        assert len(set(counts)) == 1


def test_a_flooding_tenant_gets_its_share_and_a_light_one_hardly_waits(zoo, tmp_path):
    tenants = {"flood": {}, "triple": {"weight": 3}, "light": {}}
    tenants = {name: {"keys": [name], **more} for name, more in tenants.items()}
    with Server(
        zoo.base("llama"), tmp_path, EchoEngine, max_sequences=4, tenants=tenants
    ) as server:
        started = server.replicas["replica0"].engine.requests

        async def flood(tenant, count, max_tokens):
            requests = [
                generate(server.gateway, tenant, None, [5] * 4, max_tokens) for _ in range(count)
            ]
            await asyncio.gather(*requests)

        server.allow_steps(0)
        floods = [server.start(flood("flood", 1000, 16)), server.start(flood("triple", 1000, 6))]
        wait_for(lambda: server.status()["num_queued"] == 1995)
        light = server.start(flood("light", 1, 4))
        wait_for(lambda: server.status()["num_queued"] == 1996)
        server.allow_steps()
        light.result(60)
        wait_for(lambda: len(started) > 1000)
        for each in floods:
            each.cancel()

        assert [each.tenant for each in started].index("light") < 10
        tokens = Counter()
        for request in started[:1000]:
            tokens[request.tenant] += len(request.prompt_token_ids) + request.params.max_tokens
        assert tokens["triple"] / tokens["flood"] == pytest.approx(3, rel=0.1)


def test_a_request_cancelled_before_its_first_token_pays_for_its_prompt_once_granted(zoo, tmp_path):
    tenants = {"a": {"keys": ["a"], "tokens_per_minute": 900}}
    with Server(
        zoo.base("llama"), tmp_path, EchoEngine, max_sequences=1, tenants=tenants
    ) as server:
        server.allow_steps(0)
        requests = [
            server.start(generate(server.gateway, "a", None, [5] * 300, 1)) for _ in range(3)
        ]
        wait_for(lambda: server.status()["num_queued"] == 1)
        for num_left in (2, 1, 0):
            requests[num_left].cancel()
            wait_for(lambda left=num_left: server.status()["num_requests"] == left)
        assert server.metrics()["loramux_tokens_total", "prompt", "a"] == 600


def test_a_burst_at_a_cold_source_has_no_errors_and_one_download(zoo, s3, bucket, monkeypatch):
    entry, puts, put = zoo["rank_3"], [], AdapterStore.put
    s3.put(f"{entry.adapter}/", f"{bucket}/loras/a/", recursive=True)
    monkeypatch.setattr(AdapterStore, "put", lambda *given: puts.append(given) or put(*given))
    options = {"adapter_id": f"{bucket}/loras/a", "adapter_source": "s3", "max_new_tokens": 2}
    body = {"inputs": "hello", "parameters": options}
    with (
        Server(entry.base, f"{bucket}/state", allowed_sources=[f"{bucket}/loras/"]) as server,
        ThreadPoolExecutor(32) as pool,
    ):
        replies = list(pool.map(lambda _: server.http.post("/generate", json=body), range(32)))
    assert {reply.status_code for reply in replies} == {200}
    assert len(puts) == 1


def test_a_fleet_runs_from_a_store_and_sources_in_s3(zoo, s3, bucket):
    entry = next(each for each in zoo.matching("llama") if each.case.vocab_size > 300)
    s3.put(f"{entry.adapter}/", f"{bucket}/loras/a/", recursive=True)
    with Server(entry.base, f"{bucket}/state", allowed_sources=[f"{bucket}/loras/"]) as server:
        body = {"name": "a", "source": f"{bucket}/loras/a"}
        server.http.post("/v1/adapters", json=body).raise_for_status()
        server.kill_router()
        server.start_router()
        assert answers_like(server.client, "a", entry)
        tokenized = server.http.post("/tokenize", json={"model": "a", "prompt": "<|extra_0|>"})
        assert tokenized.json()["tokens"] == [300]
