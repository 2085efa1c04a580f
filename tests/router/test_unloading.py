"""Unloading one adapter does as much work among many as among few. Calls are counted, not timed."""

import json

import pytest
from safetensors.torch import load_file

from loramux import LLM
from loramux.adapters.storage import FolderStorage
from tests.api.server import Server


@pytest.fixture
def count_file_operations(monkeypatch):
    """Gives the files that a call reads, lists or deletes in the store."""
    count = 0

    def counting(method):
        def call(*arguments):
            nonlocal count
            result = method(*arguments)
            count += 1 + len(result or ())
            return result

        return call

    for name in ("read", "files", "folders", "delete"):
        monkeypatch.setattr(FolderStorage, name, counting(getattr(FolderStorage, name)))

    def measure(call):
        before = count
        call()
        return count - before

    return measure


def test_in_an_llm(zoo, count_file_operations):
    entry = zoo["only_v_proj"]
    config = json.loads((entry.adapter / "adapter_config.json").read_text())
    weights = load_file(entry.adapter / "adapter_model.safetensors")
    with LLM(entry.base, device="cpu", pool_bytes="4MiB") as llm:
        for number in range(8):
            llm.load_adapter_tensors(str(number), config | {"lora_alpha": 1 + number}, weights)
        counts = {count_file_operations(lambda n=n: llm.unload_adapter(n)) for n in llm.adapters}
    assert len(counts) == 1 and counts != {0}


def test_on_a_server_by_sglangs_route_which_lists_the_rest(zoo, tmp_path, count_file_operations):
    adapters = {str(number): zoo["only_v_proj"].adapter for number in range(8)}
    with Server(zoo.base("llama"), tmp_path, adapters=adapters) as server:

        def unload(name):
            server.http.post("/unload_lora_adapter", json={"lora_name": name}).raise_for_status()

        counts = {count_file_operations(lambda name=name: unload(name)) for name in adapters}
    assert len(counts) == 1 and counts != {0}
