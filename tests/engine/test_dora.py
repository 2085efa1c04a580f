"""DoRA's gains come from the weights on the device. The zoo checks their values."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from loramux import AdapterError
from loramux.engine.worker.dora_gains import DoraGains
from loramux.models.checkpoint import FileCheckpoint
from tests.engine.checks import GREEDY, assert_matches_peft, small_llm
from tests.zoo import cached_zoo, save_random_adapter

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def entry():
    return cached_zoo()["dora_qwen2"]


def test_a_cold_load_reads_no_weight_from_the_checkpoint(entry, monkeypatch, shards_in_threads):
    with small_llm(entry.base, tensor_parallel=2, cuda_graphs=False) as llm:
        monkeypatch.delattr(FileCheckpoint, "read_stored")
        assert_matches_peft(llm, [entry])


def test_one_shards_failure_leaves_no_other_waiting(entry, monkeypatch, shards_in_threads):
    measure = DoraGains._measure

    def fail_on_shard_1(gains, magnitudes):
        if gains._layout.parallel.tp_rank == 1:
            raise MemoryError("no room")
        return measure(gains, magnitudes)

    with small_llm(entry.base, tensor_parallel=2, cuda_graphs=False) as llm:
        with monkeypatch.context() as patch, pytest.raises(AdapterError, match="no room"):
            patch.setattr(DoraGains, "_measure", fail_on_shard_1)
            assert_matches_peft(llm, [entry])
        assert_matches_peft(llm, [entry])


@pytest.mark.parametrize("magnitude", [0.0, 1.0])
def test_a_row_of_norm_zero_is_refused(entry, magnitude, tmp_path):
    base = shutil.copytree(entry.base, tmp_path / "base")
    adapter = save_random_adapter(base, tmp_path / "adapter", use_dora=True)
    pruned, tuned = load_file(base / "model.safetensors"), load_file(adapter / WEIGHTS)
    module = "model.layers.1.self_attn.v_proj"
    pruned[f"{module}.weight"][3] = tuned[f"base_model.model.{module}.lora_B.weight"][3] = 0
    tuned[f"base_model.model.{module}.lora_magnitude_vector"][3] = magnitude
    save_file({key: value.clone() for key, value in pruned.items()}, base / "model.safetensors")
    save_file({key: value.clone() for key, value in tuned.items()}, adapter / WEIGHTS)
    with small_llm(base, cuda_graphs=False) as llm, pytest.raises(AdapterError, match="norm zero"):
        llm.load_adapter("pruned", adapter)
        assert magnitude, "as PEFT saves it, it is refused at the door"
        llm.generate([[5, 6]], GREEDY, "pruned")
