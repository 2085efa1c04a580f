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
from tests.zoo.quantized import TWIN, cached_quantized_zoo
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


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", [rounding.to_fp8, rounding.to_nf4])
def test_a_gpu_rounds_as_a_cpu_does(quantize):
    weight = torch.randn(512, 1024, generator=torch.Generator().manual_seed(0))
    assert torch.equal(quantize(weight.cuda()).dequantize().cpu(), quantize(weight).dequantize())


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
        (BLOCKS, setting(sparsity_config="2:4"), "sparsity_config='2:4'"),
        (BLOCKS, lambda c: c["config_groups"]["group_0"].update(targets=["re:("]), "targets"),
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


def score_base(folder, **settings):
    with small_llm(folder, cuda_graphs=False, **settings) as llm:
        return score(llm, None)


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def edit_tensors(folder, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}
    change(tensors)
    save_file(tensors, folder / WEIGHTS)


def add_groups_that_lose(config):
    """The module's own name comes before a pattern, and a pattern before its class."""
    right = config["config_groups"]["group_0"]
    wrong = right | {"weights": right["weights"] | {"block_structure": [64, 64]}}
    names = [f"model.layers.{layer}.mlp.down_proj" for layer in range(2)]
    config["config_groups"] = {
        "by_class": wrong,
        "by_pattern": wrong | {"targets": ["re:.*down_proj"]},
        "others": right | {"targets": [*names, "re:.*_proj"]},
    }


@pytest.mark.parametrize(
    "change", [weights_of_group(block_structure="128x128"), add_groups_that_lose]
)
def test_other_spellings_of_a_config_give_the_same_model(change, tmp_path):
    expected = score_base(cached_quantized_zoo(BLOCKS).base(BLOCKS))
    assert score_base(changed_copy(BLOCKS, tmp_path, change)) == expected


def test_a_folder_as_autogptq_saves_it_is_served(tmp_path):
    folder = changed_copy(GPTQ, tmp_path, lambda config: config.pop("quant_method"))
    (folder / WEIGHTS).rename(folder / "gptq_model-4bit-32g.safetensors")
    edit_json(
        folder / "config.json",
        lambda config: (folder / "quantize_config.json").write_text(
            json.dumps(config.pop("quantization_config"))
        ),
    )
    assert score_base(folder) == score_base(cached_quantized_zoo(GPTQ).base(GPTQ))


def test_modelopt_is_refused_by_name(tmp_path):
    folder = changed_copy(BLOCKS, tmp_path, dict.clear)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    with pytest.raises(ModelError, match="quant_method='modelopt'"):
        small_llm(folder)


def test_a_sparse_model_in_16_bits_needs_no_reader(tmp_path):
    folder = build_base("llama", tmp_path)
    sparse = {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}}
    edit_json(folder / "config.json", lambda config: config.update(compression_config=sparse))
    assert ModelDescription.load(str(folder)).reader is None


@pytest.mark.parametrize("quantization", ["nf4", "fp8"])
def test_16_bit_tensors_under_a_quantised_config_are_quantised_on_request(quantization, tmp_path):
    folder = build_base("llama", tmp_path)
    expected = score_base(folder, quantization=quantization)
    edit_json(folder / "config.json", lambda c: c.update(quantization_config=FORMATS["nf4"]))
    assert score_base(folder, quantization=quantization) == expected != score_base(folder)


def test_zero_points_that_belie_the_checkpoint_format_are_refused(tmp_path):
    def centre_zeros(tensors):  # as v1 stores them
        for key, tensor in tensors.items():
            if key.endswith("qzeros"):
                tensor.fill_(0x77777777)

    folder = changed_copy(GPTQ, tmp_path, setting(sym=True, checkpoint_format="gptq_v2"))
    edit_tensors(folder, centre_zeros)
    with pytest.raises(ModelError, match=r"qzeros is off centre.*checkpoint_format"):
        small_llm(folder)


def test_a_scale_that_is_not_a_number_is_refused(tmp_path):
    folder = changed_copy(BLOCKS, tmp_path)
    key = "model.layers.1.mlp.up_proj.weight_scale"
    edit_tensors(folder, lambda tensors: tensors[key][1].fill_(torch.nan))
    with pytest.raises(ModelError, match=r"layers\.1\.up_proj is NaN"):
        small_llm(folder)


@pytest.mark.usefixtures("shards_in_threads")
def test_an_expert_whose_inputs_stayed_in_order_runs_beside_sorted_ones(tmp_path):
    def put_in_order(tensors):
        for key, tensor in tensors.items():
            if re.search(r"experts\.1\..*g_idx", key):
                tensor.copy_(tensor.sort().values)

    name = "qwen3_moe-gptq_desc_act"
    folder = changed_copy(name, tmp_path)
    edit_tensors(folder, put_in_order)
    checkpoint = open_checkpoint(ModelDescription.load(str(folder)))
    twin = shutil.copytree(cached_quantized_zoo(name).base(name + TWIN), tmp_path / "twin")

    def dequantize(tensors):
        for site in checkpoint.spec.sites():
            if site.expert == 1:
                key = f"model.layers.{site.layer}.mlp.experts.1.{site.name}.weight"
                tensors[key].copy_(checkpoint.read(site))

    edit_tensors(twin, dequantize)
    expected = pytest.approx(score_base(twin), abs=TOLERANCE)
    assert score_base(folder) == expected and score_base(folder, tensor_parallel=2) == expected
