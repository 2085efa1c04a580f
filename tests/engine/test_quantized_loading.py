"""Quantising while loading, and the quantised checkpoints that must stop start-up."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from loramux import ModelError, SamplingParams, SettingsError
from loramux.models.checkpoint import open_checkpoint
from loramux.models.description import ModelDescription
from loramux.models.formats import rounding
from loramux.models.formats.sharding import check_groups
from loramux.models.stored import StoredTensor
from tests.engine.checks import TOLERANCE, small_llm
from tests.zoo import build_base, cached_zoo, load_peft_model
from tests.zoo.quantized import cached_quantized_zoo
from tests.zoo.quantized.formats import FORMATS

WEIGHTS = "model.safetensors"
PROMPT = list(range(20, 60))
SCORE = SamplingParams(max_tokens=0, prompt_logprobs=0)
BLOCKS, GPTQ, NF4 = "llama-ct_fp8_block", "llama-gptq_desc_act", "llama-nf4_dynamic"


def score(llm, adapter):
    return [each.logprob for each in llm.generate(PROMPT, SCORE, adapter)[0].prompt_logprobs[1:]]


@torch.no_grad()
def score_under(model):
    logits = model(torch.tensor([PROMPT])).logits[0, :-1]
    return logits.log_softmax(1)[range(len(logits)), PROMPT[1:]].tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(512, 1024), (128, 176)], ids=str)
def test_nf4_gives_bitsandbytes_own_codes_and_scales(shape, dtype):
    functional = pytest.importorskip("bitsandbytes.functional")
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    weight[3] = 0
    packed, state = functional.quantize_4bit(weight, quant_type="nf4")
    ours, state.dtype = rounding.to_nf4(weight), torch.float32
    assert torch.equal(ours.codes.flatten(), torch.cat([packed >> 4, packed & 15], 1).flatten())
    assert torch.equal(ours.dequantize(), functional.dequantize_4bit(packed, state))


def through_nf4(weight):
    functional = pytest.importorskip("bitsandbytes.functional")
    return functional.dequantize_4bit(*functional.quantize_4bit(weight, quant_type="nf4"))


def through_fp8(weight):
    scales = weight.abs().amax(1, keepdim=True) / 448
    return (weight * (1 / scales)).to(torch.float8_e4m3fn).float() * scales


@pytest.mark.parametrize(("setting", "round_trip"), [("nf4", through_nf4), ("fp8", through_fp8)])
@pytest.mark.parametrize("case", ["dora_qwen2", "dora_phi3", "experts_only_down"])
@pytest.mark.usefixtures("shards_in_threads")
def test_quantising_on_load_equals_peft_on_the_rounded_base(case, setting, round_trip, tmp_path):
    entry = cached_zoo()[case]
    twin = shutil.copytree(entry.base, tmp_path / "twin")
    rounded = {
        key: round_trip(weight) if re.search(r"(_proj|\.w\d)\.weight", key) else weight.clone()
        for key, weight in load_file(twin / WEIGHTS).items()
    }
    save_file(rounded, twin / WEIGHTS)
    expected = score_under(load_peft_model(twin, entry.adapter))
    assert score_under(load_peft_model(entry.base, entry.adapter)) != pytest.approx(
        expected, abs=0.05
    )
    for num_shards in (1, 2) if setting == "fp8" else (1,):  # 176 inputs do not halve in 16s
        with small_llm(entry.base, quantization=setting, tensor_parallel=num_shards) as llm:
            llm.load_adapter(case, entry.adapter)
            assert score(llm, case) == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("name", FORMATS)
def test_random_weights_take_any_formats_config(name, tmp_path):
    config = json.loads((cached_quantized_zoo(GPTQ).base(GPTQ) / "config.json").read_text())
    config |= {"quantization_config": FORMATS[name], "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with small_llm(tmp_path, random_weights=True, cuda_graphs=False) as llm:
        quantized = score(llm, None)
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    with small_llm(tmp_path, random_weights=True, cuda_graphs=False) as llm:
        assert 0 < (torch.tensor(score(llm, None)) - torch.tensor(quantized)).abs().mean() < 0.3


def changed_copy(name, folder, change=None, drop="$^"):
    folder = shutil.copytree(cached_quantized_zoo(name).base(name), folder / "base")
    config = json.loads((folder / "config.json").read_text())
    if change:
        change(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))
    kept = {k: v.clone() for k, v in load_file(folder / WEIGHTS).items() if not re.search(drop, k)}
    save_file(kept, folder / WEIGHTS)
    return folder


def setting(**fields):
    return lambda config: config.update(fields)


def weights_of_group(**fields):
    return lambda config: config["config_groups"]["group_0"]["weights"].update(fields)


@pytest.fixture
def without_reading_weights(monkeypatch):
    monkeypatch.delattr(StoredTensor, "read_part")


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (GPTQ, setting(quant_method="aqlm"), "quant_method='aqlm'"),
        (GPTQ, setting(bits=3), "bits=3"),
        (GPTQ, setting(group_size="32"), "group_size='32'"),
        (GPTQ, setting(checkpoint_format="marlin"), "checkpoint_format='marlin'"),
        ("qwen3_moe-awq", setting(version="GEMV"), "version='GEMV'"),
        (NF4, setting(load_in_8bit=True), "load_in_8bit=True"),
        (BLOCKS, weights_of_group(num_bits=2), r"group_0\.weights\.num_bits=2"),
        (BLOCKS, weights_of_group(block_structure=[128]), "block_structure"),
        (BLOCKS, setting(format="marlin-24"), "format='marlin-24'"),
        (BLOCKS, setting(transform_config={"config_groups": {"u": 1}}), "transform_config"),
        (BLOCKS, setting(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
    ],
)
@pytest.mark.usefixtures("without_reading_weights")
def test_an_option_that_is_not_implemented_is_named_with_a_way_out(name, change, cause, tmp_path):
    with pytest.raises(ModelError, match=f"{cause}.* not supported.*Serve the 16-bit checkpoint"):
        small_llm(changed_copy(name, tmp_path, change))


@pytest.mark.parametrize(
    ("name", "change", "drop", "cause"),
    [
        (BLOCKS, None, r"1\.mlp\.down_proj\.weight_scale", r"lacks .*down_proj\.weight_scale"),
        (GPTQ, None, r"1\.mlp\.up_proj\.g_idx", r"lacks .*up_proj\.g_idx"),
        (NF4, None, r"0\.mlp\.up_proj\.weight\.absmax", r"lacks .*up_proj\.weight\.absmax"),
        (GPTQ, setting(group_size=64), "$^", r"scales has shape .* the config implies"),
        (BLOCKS, dict.clear, "$^", "stored as F8_E4M3.*quantization_config"),
        (GPTQ, dict.clear, "$^", "lacks its quantization_config"),
    ],
)
@pytest.mark.usefixtures("without_reading_weights")
def test_tensors_that_do_not_fit_the_config_are_named(name, change, drop, cause, tmp_path):
    with pytest.raises(ModelError, match=cause):
        small_llm(changed_copy(name, tmp_path, change, drop))


@pytest.mark.usefixtures("without_reading_weights")
def test_a_shard_count_that_splits_a_group_is_refused_with_those_that_do_not(tmp_path):
    base = build_base("llama", tmp_path, intermediate_size=192)
    checkpoint = open_checkpoint(ModelDescription.load(str(base)), quantization="nf4")
    with pytest.raises(SettingsError, match=r"tensor_parallel=8 .*group_size 64.*\[1, 2, 4\]"):
        check_groups(checkpoint, 8)


def test_a_quantised_checkpoint_is_not_quantised_again():
    with pytest.raises(SettingsError, match=r"already quantised \(gptq\)"):
        small_llm(cached_quantized_zoo(GPTQ).base(GPTQ), quantization="fp8")
