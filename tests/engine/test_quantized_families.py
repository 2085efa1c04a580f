"""Each family's quantised checkpoints answer as their dequantised twins do."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.checks import GREEDY, assert_matches_peft, assert_same, small_llm
from tests.zoo.families import BASES, cached_family_zoo
from tests.zoo.quantized import formats
from tests.zoo.quantized.writers import WRITERS

pytestmark = pytest.mark.slow

FORMATS = {  # with groups as narrow as the tiny bases need
    "fp8_block": formats.FP8 | dict(weight_block_size=[32, 32]),
    "ct_w4a16": formats.compressed("pack", formats.INT4 | dict(strategy="group", group_size=32)),
    "gptq_desc_act": formats.FORMATS["gptq_desc_act"],
    "awq": formats.FORMATS["awq"] | dict(group_size=32),
    "nf4": formats.FORMATS["nf4"],
}


def save_copy(base, folder, tensors, **fields):
    shutil.copytree(base, folder)
    tensors = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


def quantize(tensors, settings):
    """Every matrix in a layer that the format's groups divide, in the towers too."""
    stored, twin = {}, dict(tensors)
    dtype = torch.float16 if settings["quant_method"] in ("gptq", "awq") else torch.bfloat16
    for key, weight in tensors.items():
        is_matrix = ".layers." in key and key.endswith(".weight") and weight.dim() == 2
        if is_matrix and len(weight) % 32 == 0 and weight.shape[1] % 64 == 0:
            parts, twin[key] = WRITERS[settings["quant_method"]](key, weight.to(dtype), settings)
            stored |= {key.removesuffix("weight") + end: part for end, part in parts.items()}
        else:
            stored[key] = weight
    return stored, twin


def assert_answers_as_its_twin(zoo, base, tensors, settings, tmp_path):
    stored, twin = quantize(tensors, settings)
    adapters = {entry.name: entry.adapter for entry in zoo}
    prompts = [entry.prompts[1].token_ids for entry in zoo]

    def answers(folder, **sharding):
        with small_llm(folder, adapters=adapters, **sharding) as llm:
            return llm.generate(prompts, GREEDY, list(adapters))

    # Under the name that the adapters were trained on, or AWQ would refuse their saved norms.
    quantized = save_copy(zoo.base(base), tmp_path / base, stored, quantization_config=settings)
    results = answers(quantized, tensor_parallel=2)
    expected = answers(save_copy(zoo.base(base), tmp_path / "twin", twin))
    for name, result, own in zip(adapters, results, expected, strict=True):
        assert_same(result, own, name)
    unrounded = zoo.matching(base)[0].prompts[1].reference
    assert results[0].logprobs != pytest.approx(unrounded.logprobs, abs=1e-3)


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("base", [name for name in BASES if "mxfp4" not in name])
def test_every_format_is_read_on_every_family(base, format_name, tmp_path, shards_in_threads):
    zoo = cached_family_zoo(base, every_case=True)
    tensors = load_file(zoo.base(base) / "model.safetensors")
    assert_answers_as_its_twin(zoo, base, tensors, FORMATS[format_name], tmp_path)


def test_unsloths_gpt_oss_has_a_linear_layer_for_each_expert(tmp_path, shards_in_threads):
    zoo, tensors = cached_family_zoo("gpt_oss", every_case=True), {}
    for key, tensor in load_file(zoo.base("gpt_oss") / "model.safetensors").items():
        if found := re.fullmatch(r"(.*\.experts\.\w+_proj)(_bias)?", key):
            for expert, own in enumerate(tensor):
                tensors[f"{found[1]}s.{expert}.{'bias' if found[2] else 'weight'}"] = own.t()
        else:
            tensors[key.replace(".router.", ".router.linear.")] = tensor
    with small_llm(save_copy(zoo.base("gpt_oss"), tmp_path / "split", tensors)) as llm:
        assert_matches_peft(llm, zoo.matching("gpt_oss"))
    tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
    assert_answers_as_its_twin(zoo, "gpt_oss", tensors, FORMATS["nf4"], tmp_path)
