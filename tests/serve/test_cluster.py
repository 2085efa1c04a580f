"""A two-node Ray cluster on loopback, deployed with `serve deploy`, and then mistreated."""

import contextlib
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.api.checks import Stream, answers_like, complete
from tests.api.server import wait_for
from tests.serve.cluster import BIN, Cluster, Streams, free_port

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

MODELS, NUM_TOKENS = ["base", "rank_3"], 400
FAILED_START = r"Exception (?:in|when allocating) Replica\(id='\w+', deployment='(\w+)'"
# `ray start` refuses a second node while Ray is held to 127.0.0.1; this is Ray's way to have one.
TWO_NODES = """
import signal, sys
from ray.cluster_utils import Cluster

cluster, node = Cluster(), {"dashboard_agent_listen_port": 0, "node_ip_address": "127.0.0.1"}
cluster.add_node(num_cpus=0, include_dashboard=True, dashboard_port=int(sys.argv[1]), **node)
cluster.add_node(num_cpus=2, **node)
print("Both nodes are up")
signal.pause()
"""


@pytest.fixture(scope="module")
def cluster(zoo):
    """The head has the HTTP proxy and no CPU, so every engine runs on the other node."""
    dashboard = free_port()
    with Cluster() as cluster:

        def deploy(**more):
            path = cluster.write_config(
                model=str(zoo.base("llama")),
                served_name="base",
                adapter_dirs=[str(zoo.folder / "adapters")],
                pool_bytes="32MiB",
                **more,
            )
            config = yaml.safe_load(path.read_text()) | {"proxy_location": "HeadOnly"}
            path.write_text(yaml.safe_dump(config))
            cluster.run(BIN / "serve", "deploy", path, f"--address=http://127.0.0.1:{dashboard}")

        cluster.env["RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"] = "loramux_serve:proxy_middleware"
        nodes = cluster.start(sys.executable, "-u", "-c", TWO_NODES, dashboard)
        wait_for(lambda: "Both nodes are up" in cluster.log() or nodes.poll() is not None, 280)
        del cluster.env["RAY_ADDRESS"]
        cluster.deploy = deploy
        deploy(replicas=2, ingress_replicas=2)
        cluster.wait_for_replicas(2)
        yield cluster


@pytest.fixture(scope="module")
def undisturbed(cluster):
    return Streams(cluster, MODELS, NUM_TOKENS).finish()


def count_failovers(cluster):
    return cluster.metrics()["loramux_failovers_total",]


@pytest.mark.parametrize(("title", "harm"), [("loramux:Engine", "kill"), ("ShardActor", "suspend")])
def test_streams_leave_a_dead_or_frozen_replica_which_is_replaced(
    cluster, undisturbed, title, harm
):
    before, failovers = cluster.serving().keys(), count_failovers(cluster)
    victim = cluster.processes(title)[0]
    streams = Streams(cluster, MODELS, NUM_TOKENS)
    getattr(victim, harm)()
    assert streams.finish() == undisturbed
    wait_for(lambda: count_failovers(cluster) > failovers)
    wait_for(lambda: len(now := cluster.serving().keys()) == 2 and len(now - before) == 1, 280)


def test_a_dead_ingress_gives_a_503_and_leaves_nothing_behind(cluster, zoo):
    victims = cluster.processes("loramux:Ingress")
    body = {"model": "base", "prompt": [5], "max_tokens": 500, "n": 32, "ignore_eos": True}
    with ThreadPoolExecutor(1) as thread:
        unanswered = thread.submit(cluster.http.post, "/v1/completions", json=body)
        wait_for(lambda: cluster.status().get("num_requests"))
        stream = Stream(cluster.client, "base", [5], 500).read(1)
        for victim in victims:
            victim.kill()
    assert unanswered.result().status_code == 503
    assert "ingress died" in unanswered.result().json()["error"]["message"]
    with contextlib.suppress(Exception):
        stream.read()
    assert len(stream.token_ids) < 500
    wait_for(lambda: cluster.status().get("num_requests") == 0, 280)
    wait_for(lambda: not any(each["pages"]["kv"] for each in cluster.serving().values()))
    assert answers_like(cluster.client, "rank_3", zoo["rank_3"])


def test_a_redeploy_loses_no_stream(cluster, undisturbed):
    before = cluster.serving().keys()
    streams = Streams(cluster, MODELS, NUM_TOKENS)
    cluster.deploy(replicas=1, max_replicas=2, max_sequences=8, scale_down_delay_s=3)
    assert streams.finish() == undisturbed
    while not (now := cluster.serving().keys()) or not now.isdisjoint(before):
        assert Streams(cluster, MODELS, NUM_TOKENS).finish() == undisturbed


def test_a_redeploy_outlives_a_router_that_dies_while_starting(cluster, undisturbed):
    before, routers = cluster.serving().keys(), set(cluster.processes("loramux:Router"))
    cluster.deploy(replicas=1, max_sequences=16)
    (starting,) = wait_for(lambda: set(cluster.processes("loramux:Router")) - routers)
    starting.kill()
    wait_for(lambda: "Router" in re.findall(FAILED_START, cluster.serve_log("controller")))
    cluster.wait_for_replicas(1, without=before)
    assert Streams(cluster, MODELS, NUM_TOKENS).finish() == undisturbed


def test_replicas_follow_the_queue_and_drain_when_they_go(cluster):
    before = cluster.serving().keys()
    cluster.deploy(replicas=1, max_replicas=2, max_sequences=6, scale_down_delay_s=3)
    cluster.wait_for_replicas(1, without=before)  # no other test has these settings
    expected = complete(cluster.client, "base", [5], 100).choices[0].token_ids
    failovers = count_failovers(cluster)

    def load_until(num_replicas, num_clients):
        over = threading.Event()  # shared, or a client with a slow request could miss the moment

        def ask(_):
            try:
                while not over.is_set():
                    reply = complete(cluster.client, "base", [5], 100)
                    assert reply.choices[0].token_ids == expected
                    if len(cluster.status().get("replicas", [])) == num_replicas:
                        return
            finally:
                over.set()

        with ThreadPoolExecutor(num_clients) as pool:
            list(pool.map(ask, range(num_clients)))

    load_until(num_replicas=2, num_clients=24)
    load_until(num_replicas=1, num_clients=3)
    assert count_failovers(cluster) == failovers
