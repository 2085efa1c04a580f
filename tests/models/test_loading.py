"""Checkpoints in the forms that they come in, and the ones that must stop start-up."""

import json
import re
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from loramux import ModelError
from tests.engine.checks import GREEDY, assert_same, small_llm
from tests.zoo import cached_zoo, load_base

WEIGHTS = "model.safetensors"


def copy_base(name, folder, config=None, tensors=None, drop=()):
    folder = shutil.copytree(cached_zoo().base(name), folder / "base")
    fields = json.loads((folder / "config.json").read_text()) | (config or {})
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in fields.items() if k not in drop})
    )
    if tensors:
        changed = tensors(load_file(folder / WEIGHTS))
        save_file({key: tensor.clone() for key, tensor in changed.items()}, folder / WEIGHTS)
    return folder


def assert_serves_as(name, folder):
    prompt = cached_zoo().matching(name)[0].prompts[2]
    with small_llm(folder, cuda_graphs=False) as llm:
        assert_same(llm.generate(prompt.token_ids, GREEDY)[0], prompt.base_reference)


def test_a_checkpoint_in_several_files(tmp_path):
    load_base(cached_zoo().base("llama")).save_pretrained(tmp_path, max_shard_size="300KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_serves_as("llama", tmp_path)


def test_a_config_as_transformers_4_wrote_it(tmp_path):
    older = {"rope_theta": 10000.0, "rope_scaling": None, "torch_dtype": "float32"}
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    drop = ("rope_parameters", "dtype", "head_dim")
    assert_serves_as("llama", copy_base("llama", tmp_path, older, extra.__or__, drop))


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "granitemoe"])
def test_experts_stored_under_either_versions_names(name, tmp_path):
    in_memory = load_base(cached_zoo().base(name)).state_dict()
    assert in_memory.keys() != load_file(cached_zoo().base(name) / WEIGHTS).keys()
    assert_serves_as(name, copy_base(name, tmp_path, tensors=lambda _: in_memory))


@pytest.mark.parametrize(
    "config", [{"hidden_act": "swish"}, {"architectures": ["LLaMAForCausalLM"]}], ids=str
)
def test_other_spellings_that_transformers_loads_as_llama(config, tmp_path):
    assert_serves_as("llama", copy_base("llama", tmp_path, config))


def test_offline_a_cached_snapshot_needs_only_the_files_that_are_read(tmp_path, monkeypatch):
    commit, repository = "0" * 40, tmp_path / "models--acme--tiny"
    shutil.copytree(cached_zoo().base("llama"), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)

    def refuse_a_partial_snapshot(*_, **__):
        raise huggingface_hub.errors.LocalEntryNotFoundError("original/params.json is missing")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse_a_partial_snapshot)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_serves_as("llama", "acme/tiny")
    (repository / "snapshots" / commit / WEIGHTS).unlink()
    with pytest.raises(ModelError, match=r"has no model\.safetensors"):
        small_llm("acme/tiny")


def without(pattern):
    return lambda tensors: {k: v for k, v in tensors.items() if not re.search(pattern, k)}


@pytest.mark.parametrize(
    ("name", "config", "tensors", "message"),
    [
        ("llama", {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, None, "GPT2LMHead"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, None, "SequenceClass"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, None, "quant_method=.hqq"),
        ("llama", {"hidden_act": "gelu"}, None, "hidden_act='gelu'"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, None, "'dynamic'"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, None, "mlp_only_layers"),
        ("llama", {"intermediate_size": 160}, None, r"has shape .* the config implies"),
        ("llama", {"num_hidden_layers": 2}, None, r"model\.layers\.2\..* has no place"),
        ("llama", {}, without(r"1\.mlp\.up_proj"), r"lacks the tensor layers\.1\.up_proj\.weight"),
        ("llama", {}, without("lm_head"), "lacks the tensor lm_head"),
        ("qwen2", {}, without(r"0\.self_attn\.k_proj\.bias"), r"layers\.0\.k_proj\.bias"),
    ],
)
def test_what_cannot_be_served_exactly_stops_start_up(name, config, tensors, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        small_llm(copy_base(name, tmp_path, config, tensors))
