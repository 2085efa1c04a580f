"""Published checkpoints, against PEFT in float32."""

import gc

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from loramux import LLM, SamplingParams
from loramux.config import DEFAULT_MODEL
from loramux.demo import DEMO_ADAPTERS
from tests.engine.checks import TOLERANCE

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MESSAGES = [{"role": "user", "content": "Why do cats purr?"}]
PARAMS = SamplingParams(max_tokens=12, temperature=0, logprobs=0)


@torch.no_grad()
def assert_greedy_under(model, model_id, result):
    prompt = AutoTokenizer.from_pretrained(model_id).apply_chat_template(
        MESSAGES, add_generation_prompt=True
    )["input_ids"]
    logits = model(torch.tensor([prompt + result.token_ids])).logits[0, len(prompt) - 1 : -1]
    best = logits.log_softmax(1).max(1)
    assert result.token_ids == best.indices.tolist()
    assert result.logprobs == pytest.approx(best.values.tolist(), abs=TOLERANCE)


def test_smollm2_and_the_demo_adapters_in_one_batch():
    names = [None, *DEMO_ADAPTERS]
    with LLM(adapters=DEMO_ADAPTERS, dtype="float32", pool_bytes="256MiB") as llm:
        results = llm.chat([MESSAGES] * len(names), PARAMS, names)
    assert len({result.text for result in results}) == len(names)

    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    assert_greedy_under(model, DEFAULT_MODEL, results[0])
    for folder, result in zip(DEMO_ADAPTERS.values(), results[1:], strict=True):
        tuned = peft.PeftModel.from_pretrained(model, folder)
        assert_greedy_under(tuned, DEFAULT_MODEL, result)
        model = tuned.unload()


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_granite_with_an_adapter_on_its_experts(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(
        GRANITE, dtype=torch.float32, experts_implementation="eager"
    )
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=4, target_modules=[], target_parameters=experts)
    torch.manual_seed(0)
    tuned = peft.get_peft_model(base, config).eval()
    for name, weight in tuned.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.05)
    tuned.save_pretrained(tmp_path)

    with LLM(GRANITE, adapters={"tuned": tmp_path}, dtype="float32", pool_bytes="512MiB") as llm:
        adapted, bare = llm.chat([MESSAGES] * 2, PARAMS, ["tuned", None])
    assert adapted.logprobs != pytest.approx(bare.logprobs, abs=0.1)
    assert_greedy_under(tuned, GRANITE, adapted)
    assert_greedy_under(tuned.unload(), GRANITE, bare)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("model_id", ["ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM3-3B"])
def test_newer_families_with_an_adapter_on_every_linear_layer(model_id, tmp_path):
    """The larger takes 12 GB in float32, so only one copy is loaded at a time."""
    torch.manual_seed(0)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_id))
        untrained = peft.get_peft_model(skeleton, peft.LoraConfig(r=4, target_modules="all-linear"))
    untrained.peft_config["default"].save_pretrained(tmp_path)
    factors = peft.get_peft_model_state_dict(untrained, save_embedding_layers=False)
    drawn = {key: 0.04 * torch.randn(factor.shape) for key, factor in factors.items()}
    save_file(drawn, tmp_path / "adapter_model.safetensors")

    with LLM(model_id, adapters={"tuned": tmp_path}, dtype="float32", pool_bytes="256MiB") as llm:
        adapted, bare = llm.chat([MESSAGES] * 2, PARAMS, ["tuned", None])
    gc.collect()
    assert adapted.logprobs != pytest.approx(bare.logprobs, abs=0.1)
    base = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    assert_greedy_under(base, model_id, bare)
    assert_greedy_under(peft.PeftModel.from_pretrained(base, tmp_path), model_id, adapted)
