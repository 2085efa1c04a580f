"""One `loramux serve` with a replica of two shards, used and then killed piece by piece."""

import gzip
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.api.checks import answers_like, check_zoo
from tests.api.server import wait_for
from tests.api.test_profile import count_events
from tests.serve.cluster import ROOT, Cluster, Streams

MODELS, NUM_TOKENS = ["base", "rank_3", "alora"], 60


@pytest.fixture(scope="module")
def cluster(zoo):
    with Cluster() as cluster:
        cluster.env["PYTHONPATH"] = f"{ROOT}:{cluster.env.get('PYTHONPATH', ROOT)}"
        cluster.serve(
            launcher=["sh", "-c", 'trap "" INT; exec "$@"', "sh"],  # as a script's `&` starts it
            model=str(zoo.base("llama")),
            served_name="base",
            adapter_dirs=[str(zoo.folder / "adapters")],
            tensor_parallel=2,
            pool_bytes="32MiB",
            state_dir="~/state",
        )
        yield cluster


@pytest.fixture(scope="module")
def undisturbed(cluster):
    return Streams(cluster, MODELS, NUM_TOKENS).finish()


def test_every_llama_case_gives_pefts_answer_on_two_shards(cluster, zoo):
    check_zoo(cluster.client, zoo)


def test_ray_connects_to_no_other_host_and_workers_keep_the_users_home(cluster):
    peers = {
        connection.raddr.ip.removeprefix("::ffff:")
        for process in cluster.processes("")
        for connection in process.net_connections()
        if connection.raddr
    }
    assert peers and peers <= {"127.0.0.1", "::1"}
    (gcs,) = cluster.processes("gcs_server --")
    assert gcs.environ()["HOME"] != str(cluster.home)
    assert (cluster.home / "state/store.json").exists()


def test_a_request_id_is_returned_and_logged(cluster):
    response = cluster.http.post(
        "/tokenize", json={"prompt": "a"}, headers={"x-request-id": "r-17"}
    )
    assert response.headers["x-request-id"] == "r-17"
    wait_for(lambda: re.search(r"r-17 .*POST '/tokenize' 200 ", cluster.serve_log("Ingress")))
    assert not re.search("(GET|POST) / ", cluster.serve_log("Ingress") + cluster.serve_log("proxy"))


def test_a_redirected_log_has_no_colour_codes(cluster):
    assert "(ShardActor pid=" in cluster.log() and "\x1b" not in cluster.log()


def test_a_profile_comes_from_the_engines_thread_while_it_serves(cluster, undisturbed):
    streams = Streams(cluster, MODELS, NUM_TOKENS)
    with ThreadPoolExecutor() as pool:
        recording = pool.submit(cluster.http.post, "/v1/profile", json={"steps": 2, "seconds": 30})
        assert streams.finish() == undisturbed
        while not recording.done():
            cluster.client.completions.create(model="base", prompt=[5], max_tokens=4)
    events = count_events(gzip.decompress(recording.result().content))
    assert events["Engine.step"] == 2 and events["aten::mm"]


@pytest.mark.parametrize("name", ["x-request-id", "x-session-id", "serve_multiplexed_model_id"])
def test_a_header_that_serve_cannot_decode_is_a_400(cluster, name):
    response = cluster.http.get("/v1/models", headers={name: "café".encode("latin-1")})
    assert response.status_code == 400
    assert response.json()["error"]["message"] == f"The header {name} is not UTF-8"


def test_the_handle_works_from_a_second_process(cluster):
    cluster.run(sys.executable, ROOT / "tests/serve/through_handle.py")
    wait_for(lambda: "CALL generate OK" in cluster.serve_log("Ingress"))


def test_a_disconnect_reaches_the_engine(cluster):
    def generated():
        return cluster.metrics()["loramux_tokens_total", "generated", "default"]

    before = generated()
    body = {"prompt": [5], "max_tokens": 500, "ignore_eos": True, "stream": True}
    with cluster.http.stream("POST", "/v1/completions", json=body) as response:
        next(response.iter_bytes())
    assert wait_for(lambda: generated() - before) < 500
    wait_for(lambda: not any(each["pages"]["kv"] for each in cluster.serving().values()))


def test_streams_survive_a_shard_and_the_router_dying_together(cluster, undisturbed, zoo):
    before = cluster.serving().keys()
    body = {"name": "late", "source": str(zoo["rank_3"].adapter)}
    cluster.http.post("/v1/adapters", json=body).raise_for_status()
    victims = [cluster.processes(title)[-1] for title in ("ShardActor", "loramux:Router")]
    streams = Streams(cluster, MODELS, NUM_TOKENS)
    for victim in victims:
        victim.kill()
    assert streams.finish() == undisturbed
    wait_for(lambda: "lost replica" in cluster.serve_log("Ingress"))  # so it came in mid-stream
    assert answers_like(cluster.client, "late", zoo["rank_3"])
    cluster.wait_for_replicas(1, without=before)


def test_sigint_lets_streams_finish_and_leaves_no_process(cluster, undisturbed):
    processes, shards = cluster.processes(""), cluster.processes("ShardActor")
    streams = Streams(cluster, MODELS, NUM_TOKENS)
    for shard in shards:  # so that no stream ends before the signal has been seen
        shard.suspend()
    cluster.server.send_signal(signal.SIGINT)
    wait_for(lambda: "shutting down" in cluster.http.get("/health").text)
    for shard in shards:
        shard.resume()
    assert streams.finish() == undisturbed
    assert cluster.server.wait(120) == 0

    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(is_gone, processes)))
