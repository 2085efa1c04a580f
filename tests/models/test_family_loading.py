"""Wrappers' files and configs as they are published, and the options that stop start-up."""

import copy
import json
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from loramux import ModelError, RequestError, SamplingParams, SettingsError
from loramux.models.checkpoint import open_checkpoint
from loramux.models.description import ModelDescription
from loramux.models.families import parse_spec
from loramux.models.layout import ShardLayout
from loramux.models.parallel import TensorParallel
from loramux.models.spec import HEAD, Site
from tests.engine.checks import TOLERANCE, small_llm
from tests.zoo import load_base
from tests.zoo.families import BASES, cached_family_zoo

ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0, logprobs=0)


def copy_base(name, folder, **outer):
    folder = shutil.copytree(cached_family_zoo(name).base(name), folder / "base")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | outer))
    return folder


def assert_next_tokens(results, logits):
    best = logits[:, -1].log_softmax(1).max(1)
    assert [result.token_ids[0] for result in results] == best.indices.tolist()
    logprobs = [result.logprobs[0] for result in results]
    assert logprobs == pytest.approx(best.values.tolist(), abs=TOLERANCE)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("granite4", "layer_types", ["attention", "mamba"]),
        ("granite4", "num_local_experts", 4),
        ("muse_glimmer", "layer_rope_theta", [0, 77.0, 0]),
        ("gemma2", "hidden_activation", "gelu"),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma4_e", "use_bidirectional_attention", "all"),
        ("gemma4_e", "num_kv_shared_layers", 5),
        ("gemma4_e", "vocab_size_per_layer_input", 200),
        ("qwen3_5", "hidden_act", "relu"),
        ("qwen3_5", "output_gate_type", "sigmoid"),
        ("qwen3_5", "linear_num_value_heads", 5),
        ("qwen3_5", "layer_types", ["linear_attention"] * 3),
        ("qwen3_next", "mlp_only_layers", [0]),
        ("lfm2", "conv_bias", True),
        ("lfm2", "conv_L_cache", 1),
    ],
)
def test_an_option_whose_maths_no_block_has_is_refused_by_name(name, field, value):
    config = copy.deepcopy(BASES[name])
    config.get("text_config", config)[field] = value
    with pytest.raises(ModelError, match=field):
        parse_spec(config)


def test_shards_must_divide_a_delta_nets_heads_too():
    with pytest.raises(SettingsError, match=r"2 key heads of linear attention. These do: \[1, 2\]"):
        ShardLayout(parse_spec(BASES["qwen3_5"]), TensorParallel(size=4))


def test_a_file_of_towers_alone_is_neither_fetched_nor_read(tmp_path, monkeypatch):
    folder = copy_base("qwen3_vl", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    files = {
        key: "towers.safetensors" if "visual" in key else "text.safetensors" for key in tensors
    }
    save_file(
        {key: tensors[key].clone() for key in tensors if "visual" not in key},
        folder / "text.safetensors",
    )
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    asked = []

    def download(*_, allow_patterns, **__):
        asked.append(allow_patterns)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name, **__: folder / name)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert open_checkpoint(ModelDescription.load("acme/tiny")).read(HEAD).isfinite().all()
    fetched = huggingface_hub.utils.filter_repo_objects(
        set(files.values()), allow_patterns=asked[-1]
    )
    assert list(fetched) == ["text.safetensors"]


@pytest.mark.parametrize(("name", "is_tied"), [("mistral3", False), ("qwen3_vl", True)])
def test_where_a_wrapper_and_its_text_model_disagree_a_stored_head_decides(name, is_tied, tmp_path):
    folder = copy_base(name, tmp_path, tie_word_embeddings=not is_tied)
    description = ModelDescription.load(str(folder))
    assert description.spec.tied_head == is_tied


def test_a_wrappers_stop_token_may_be_in_its_text_config(tmp_path):
    folder = copy_base("qwen3_vl", tmp_path)
    (folder / "generation_config.json").unlink()
    assert ModelDescription.load(str(folder)).stop_token_ids == {2}


@torch.no_grad()
def test_gemma4_reads_placeholders_as_padding_and_has_no_prompts_of_embeddings(tmp_path):
    folder = copy_base("gemma4_e", tmp_path, image_token_id=20, audio_token_id=21)
    prompt = [30, 20, 31, 21]
    with small_llm(folder, cuda_graphs=False) as llm:
        results = llm.generate(prompt, ONE_TOKEN)
        with pytest.raises(RequestError, match="token ids"):
            llm.generate(torch.zeros(1, 3, 128), ONE_TOKEN)
    assert_next_tokens(results, load_base(folder)(torch.tensor([prompt])).logits)


@torch.no_grad()
@pytest.mark.parametrize("name", ["gemma2", "muse_glimmer"])
def test_a_prompt_of_embeddings_has_had_what_belongs_to_the_look_up(name):
    base = cached_family_zoo(name).base(name)
    prompts = torch.randn(2, 20, 128, generator=torch.Generator().manual_seed(0)) * 2
    with small_llm(base, cuda_graphs=False) as llm:
        results = llm.generate(prompts, ONE_TOKEN)
    assert_next_tokens(results, load_base(base)(inputs_embeds=prompts).logits)


@pytest.mark.parametrize("random_weights", [False, True])
def test_mxfp4_experts_stay_packed_and_nothing_else_is(random_weights):
    base = cached_family_zoo("gpt_oss_mxfp4").base("gpt_oss_mxfp4")
    checkpoint = open_checkpoint(ModelDescription.load(str(base)), random_weights)
    expert, query = (
        checkpoint.read_stored(site, slice(None), slice(None))
        for site in (Site("up_proj", 0, 1), Site("q_proj", 0))
    )
    assert expert.codes.dtype == torch.uint8 and query.is_floating_point()
