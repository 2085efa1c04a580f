import pytest
import torch

from loramux.config import EngineSettings
from loramux.engine.worker import sizing


@pytest.mark.parametrize(("limit", "is_bound"), [(f"{2**28}\n", True), ("max\n", False)])
def test_the_host_cache_keeps_within_a_containers_memory(limit, is_bound, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(limit)
    monkeypatch.setattr(sizing, "_CONTAINER_LIMITS", [tmp_path / "memory.max", tmp_path / "absent"])
    chosen = sizing.choose_host_cache_bytes(EngineSettings(), torch.device("cuda"))
    assert chosen == 2**26 if is_bound else chosen > 2**26
