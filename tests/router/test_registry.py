"""What names cost the fleet: pins within their budget, and nothing once they are gone."""

import ctypes
import gc
import json
import platform

import psutil
import pytest
from safetensors.torch import load_file

from loramux import SamplingParams
from loramux.actor import Actor
from loramux.adapters.sources.tensors import TensorSource
from loramux.gateway import tokenizer_cache
from loramux.gateway.job import Job
from loramux.gateway.record import RequestRecord
from tests.api.checks import complete
from tests.api.server import Server, wait_for


def add(server, name, entry, **fields):
    body = {"name": name, "source": str(entry.adapter), **fields}
    return server.http.post("/v1/adapters", json=body).raise_for_status().json()


def test_a_rollback_cannot_take_pins_past_half_of_the_pool(zoo, tmp_path):
    settings = {"pool_bytes": "600KiB", "allowed_sources": [str(zoo.folder)]}
    with Server(zoo.base("llama"), tmp_path, **settings) as server:
        add(server, "sql", zoo["rank_256"])
        small = add(server, "sql", zoo["rank_3"], pinned=True)
        refusal = server.http.post("/v1/adapters/sql/rollback")
        assert refusal.status_code == 400 and "half of the pool" in refusal.text
        assert server.http.get("/v1/adapters/sql").json()["version"] == small["version"]
        add(server, "sql", zoo["rank_3"], pinned=False)
        assert server.http.post("/v1/adapters/sql/rollback").is_success


def test_a_swapped_adapter_is_read_once_however_many_steps_follow(zoo, tmp_path):
    with Server(zoo.base("llama"), tmp_path, allowed_sources=[str(zoo.folder)]) as server:
        for entry in (zoo["rank_3"], zoo["rank_7"]):
            add(server, "sql", entry)
            for _ in range(3):
                complete(server.client, "sql", [5], 20)
        wait_for(lambda: server.metrics()["loramux_engine_steps_total", "replica0"] >= 120)
        assert server.metrics()["loramux_engine_adapter_reads_total", "replica0"] == 2


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="measuring the heap needs glibc")
def test_a_thousand_loads_and_unloads_leave_pool_ram_disk_and_metrics_flat(
    zoo, tmp_path, monkeypatch
):
    monkeypatch.setattr(tokenizer_cache, "MAX_VERSIONS", 50)  # so that it is full from early on
    entry = zoo["only_v_proj"]
    config = json.loads((entry.adapter / "adapter_config.json").read_text())
    weights = load_file(entry.adapter / "adapter_model.safetensors")
    job = Job(prompts=[list(range(10, 30))], params=SamplingParams(max_tokens=1))

    async def cycle(numbers):
        for number in numbers:
            name, source = str(number), TensorSource(config | {"lora_alpha": 1 + number}, weights)
            await server.gateway.admin.add(Actor(), name, source)
            async with (
                server.gateway.open(RequestRecord(Actor(), name)) as model,
                server.gateway.generate(model, job) as generation,
            ):
                await generation.results()
            await server.router.remove(Actor(), name)

    def is_empty():
        (replica,) = server.status()["replicas"]
        files = [each for each in tmp_path.glob("*/*") if each.parent.name not in ("logs", "usage")]
        pages_in_use = replica["num_pages"] - replica["pages"]["free"]
        return not (files or pages_in_use or replica["host_cache_bytes"])

    def measure_after(numbers):
        server.start(cycle(numbers)).result(280)
        wait_for(is_empty, 30)
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or room that earlier tests freed would hide a leak
        return len(server.metrics()), len(gc.get_objects()), psutil.Process().memory_info().rss

    with Server(entry.base, tmp_path, garbage_age_s=2) as server:
        series, objects, memory_bytes = measure_after(range(200))
        later_series, later_objects, later_bytes = measure_after(range(200, 1000))
        assert server.metrics()["loramux_engine_adapter_uploads_total", "replica0"] == 1000
    assert later_series == series
    assert later_objects - objects < 400  # half an object for each cycle
    assert later_bytes - memory_bytes < 8 * 2**20  # the 800 adapters' weights are 12 MiB
