import pytest
import torch

from loramux.config import EngineSettings
from loramux.engine.worker import sizing
from loramux.models.families import parse_spec
from loramux.models.layout import ShardLayout
from loramux.models.parallel import TensorParallel
from tests.zoo.families import BASES


@pytest.mark.parametrize(("limit", "is_bound"), [(f"{2**28}\n", True), ("max\n", False)])
def test_the_host_cache_keeps_within_a_containers_memory(limit, is_bound, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(limit)
    monkeypatch.setattr(sizing, "_CONTAINER_LIMITS", [tmp_path / "memory.max", tmp_path / "absent"])
    chosen = sizing.choose_host_cache_bytes(EngineSettings(), torch.device("cuda"))
    assert chosen == 2**26 if is_bound else chosen > 2**26


@pytest.mark.parametrize(
    ("base", "speculation", "num_more_rows"),
    [
        ("granite", "auto", 0),
        ("granite", "always", 256),
        ("gpt_oss", "auto", 256),
        ("qwen3_5", "always", 0),
    ],
)
def test_the_pool_gives_up_room_only_for_drafts_that_can_run(base, speculation, num_more_rows):
    layout = ShardLayout(parse_spec(BASES[base]), TensorParallel())
    off, on = (
        sizing._working_bytes(
            EngineSettings(speculation=each), layout, torch.bfloat16, torch.device("cuda")
        )
        for each in ("off", speculation)
    )
    assert on - off == num_more_rows * 32 * layout.spec.vocab_size
