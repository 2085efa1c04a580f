"""A folder under `adapter_dirs` that is rewritten file by file."""

import shutil
import time

import pytest

from loramux.adapters.registry import folders
from tests.api.server import Server, wait_for
from tests.zoo import edits


@pytest.fixture
def folder(zoo, tmp_path):
    return shutil.copytree(zoo["rank_3"].adapter, tmp_path / "adapters/a")


@pytest.fixture
def versions(zoo, folder, tmp_path, monkeypatch):
    """Gives the name's current and previous version."""
    monkeypatch.setattr(folders, "POLL_S", 0.05)
    with Server(zoo.base("llama"), tmp_path / "state", adapter_dirs=[folder.parent]) as server:

        def versions():
            shown = server.http.get("/v1/adapters/a").raise_for_status().json()
            return shown["version"], shown["previous_version"]

        yield versions


NEW_CONFIG, NEW_WEIGHTS = edits.set_config(lora_alpha=5), edits.change_each(lambda old: -old)


@pytest.mark.parametrize("order", [(NEW_CONFIG, NEW_WEIGHTS), (NEW_WEIGHTS, NEW_CONFIG)])
def test_half_of_a_save_is_neither_served_nor_kept(folder, versions, order):
    old, _ = versions()
    order[0](folder)
    time.sleep(10 * folders.POLL_S)
    assert versions() == (old, None)
    order[1](folder)
    assert wait_for(lambda: versions()[1]) == old


def test_a_poll_between_a_load_and_its_request_forgets_no_save(zoo, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "POLL_S", 0)  # a poll at every turn of the event loop
    with Server(zoo.base("llama"), tmp_path / "state", adapter_dirs=[folder.parent]) as server:
        NEW_CONFIG(folder)
        NEW_WEIGHTS(folder)
        old = server.http.get("/v1/adapters/a").json()["version"]
        NEW_WEIGHTS(folder)
        time.sleep(0.5)
        assert server.http.get("/v1/adapters/a").json()["version"] == old


def test_an_edit_is_served_in_the_end_and_a_late_second_half_replaces_it(
    folder, versions, monkeypatch
):
    monkeypatch.setattr(folders, "PATIENCE_S", 0.3, raising=False)
    old, _ = versions()
    NEW_CONFIG(folder)
    assert wait_for(lambda: versions()[1]) == old
    edited, _ = versions()
    NEW_WEIGHTS(folder)
    wait_for(lambda: versions()[0] != edited)
    assert versions()[1] == old
