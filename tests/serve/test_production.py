"""`loramux serve` behind HAProxy, where Serve's handles speak gRPC."""

import sys

import httpx
import psutil
import pytest

from tests.api.checks import answers_like
from tests.serve.cluster import Cluster
from tests.zoo import save_random_adapter

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PUSH_TENSORS = """
import json, pathlib, sys, ray, ray.serve, safetensors.torch

folder = pathlib.Path(sys.argv[1])
config = json.loads((folder / "adapter_config.json").read_text())
tensors = safetensors.torch.load_file(folder / "adapter_model.safetensors")
ray.init(address="auto")
handle = ray.serve.get_app_handle("loramux")
handle.load_adapter_tensors.remote("large", config, tensors).result(timeout_s=120)
"""


@pytest.fixture(scope="module")
def cluster(zoo):
    with Cluster() as cluster:
        cluster.use_production_set_up()
        cluster.serve(model=str(zoo.base("llama")), adapters={"sql": str(zoo["rank_3"].adapter)})
        yield cluster


def test_it_gives_pefts_answer(cluster, zoo):
    assert answers_like(cluster.client, "sql", zoo["rank_3"])


def test_the_handle_takes_more_than_grpcs_default_of_4_mib(cluster, zoo, tmp_path):
    save_random_adapter(zoo.base("llama"), tmp_path, target_modules="all-linear", r=256)
    cluster.env["RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP"] = "1"
    cluster.run(sys.executable, "-c", PUSH_TENSORS, tmp_path)
    assert cluster.http.get("/v1/adapters/large").json()["summary"]["file_bytes"] > 2**22


def test_only_ports_that_need_rays_token_are_open_beyond_loopback(cluster):
    exposed = {
        connection.laddr.port: process.cmdline()[0]
        for process in cluster.processes("")
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN and "127.0.0.1" not in connection.laddr.ip
    }
    metrics_port = int(cluster.env["RAY_SERVE_HAPROXY_METRICS_PORT"])
    assert httpx.get(f"http://127.0.0.1:{metrics_port}/metrics").status_code == 401
    del exposed[metrics_port]
    assert len(exposed) == 3 and all("ServeReplica" in title for title in exposed.values())
    for port in exposed:  # Serve's gRPC, and not our routes
        with pytest.raises(httpx.TransportError):
            httpx.get(f"http://127.0.0.1:{port}/health")


def test_the_log_names_each_route_and_sigterm_stops_the_server(cluster):
    assert "POST '/v1/completions' 200 " in cluster.serve_log("Ingress")
    assert "POST / " not in cluster.serve_log("Ingress")
    cluster.server.terminate()
    assert cluster.server.wait(120) == 0
