"""The in-process API as a user meets it."""

import shutil
from pathlib import Path

import peft
import pytest
import torch

from loramux import LLM, AdapterError, LoramuxError, RequestError, SamplingParams, SettingsError
from loramux.engine.engine import Engine
from tests.engine.checks import GREEDY, TOLERANCE, assert_same, small_llm
from tests.zoo import cached_zoo, load_peft_model


@pytest.fixture(scope="module")
def llm():
    with small_llm(cached_zoo().base("llama"), cuda_graphs=False) as llm:
        yield llm


def test_text_token_ids_and_chat_lead_to_the_same_answer(llm):
    text = "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"
    token_ids = llm._tokenizer.encode(text)
    results = llm.generate([text, token_ids, torch.tensor(token_ids)], GREEDY)
    results += llm.generate(text, GREEDY) + llm.chat([{"role": "user", "content": "hello"}], GREEDY)
    results += llm.generate(list(torch.tensor(token_ids)), GREEDY)
    assert len(results) == 6 and results[0].text
    assert len({(result.text, tuple(result.token_ids)) for result in results}) == 1


def test_a_stop_string_ends_the_text_and_frees_the_request(llm):
    bias = dict.fromkeys(llm._tokenizer.encode("x") + llm._tokenizer.encode("y"), 100)
    options = dict(max_tokens=40, temperature=50, seed=0, logit_bias=bias, top_k=2)
    (whole,) = llm.generate("go", SamplingParams(**options))
    (cut,) = llm.generate("go", SamplingParams(stop="xy", **options))
    assert (cut.text, cut.finish_reason) == (whole.text[: whole.text.index("xy")], "stop")
    assert llm._engine.status().kv_pages == 0


def test_a_prediction_of_none_is_the_default():
    assert SamplingParams(prediction=None) == SamplingParams()


def test_an_adapter_outlives_its_folder_and_a_failed_swap(llm, tmp_path):
    zoo = cached_zoo()
    entry = zoo["rank_3"]
    version = llm.load_adapter("kept", shutil.copytree(entry.adapter, tmp_path / "copy"))
    shutil.rmtree(tmp_path / "copy")
    with pytest.raises(AdapterError, match=r"Adapter 'kept'.*git-lfs"):
        llm.load_adapter("kept", zoo["bad_lfs_pointer"].adapter)
    (result,) = llm.generate(entry.prompts[0].token_ids, GREEDY, "kept")
    assert result.adapter_version == version
    assert_same(result, entry.prompts[0].reference)


def test_a_stop_token_outside_the_vocabulary_is_refused_at_loading(llm, tmp_path):
    folder = shutil.copytree(cached_zoo()["rank_3"].adapter, tmp_path / "adapter")
    (folder / "generation_config.json").write_text('{"eos_token_id": 300}')
    with pytest.raises(AdapterError, match=r"'stops'.*stop token 300"):
        llm.load_adapter("stops", folder)
    assert "stops" not in llm.adapters


def test_a_trainer_can_push_versions_without_files_and_nothing_piles_up(llm):
    entry = cached_zoo()["only_v_proj"]
    model = load_peft_model(entry.base, entry.adapter).requires_grad_(False)
    prompt, params = entry.prompts[1].token_ids, SamplingParams(max_tokens=1, logprobs=0, seed=0)
    sizes = set()
    for _ in range(20):
        state = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        for tensor in state.values():
            tensor.mul_(1.03)
        llm.load_adapter_tensors("policy", model.peft_config["default"], state)
        (result,) = llm.generate(prompt, params, "policy")
        expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(0)[result.token_ids[0]]
        assert result.logprobs[0] == pytest.approx(float(expected), abs=TOLERANCE)
        store, status = Path(llm._catalogue.find("policy").location).parent, llm._engine.status()
        sizes.add((status.free_pages, status.host_cache_bytes, len(list(store.iterdir()))))
    assert len(sizes) == 1


def test_a_composition_is_the_weighted_sum_and_outlives_its_parts(llm):
    zoo = cached_zoo()
    parts = {"a": zoo["rank_7"].adapter, "b": zoo["patterns"].adapter}
    weights, prompt = {"a": 0.7, "b": -0.4}, zoo["rank_7"].prompts[1].token_ids
    llm.load_adapters(parts)
    llm.compose_adapter("mix", weights)
    llm.unload_adapter("a")
    (result,) = llm.generate(prompt, GREEDY, "mix")

    model = load_peft_model(zoo.base("llama"), parts["a"]).unload().requires_grad_(False)
    for name, folder in parts.items():
        for path, module in load_peft_model(
            zoo.base("llama"), folder
        ).base_model.model.named_modules():
            if hasattr(module, "lora_A"):
                model.get_submodule(path).weight += (
                    weights[name] * module.get_delta_weight("default").detach()
                )
    expected = (
        model(torch.tensor([prompt + result.token_ids])).logits[0, -9:-1].log_softmax(1).max(1)
    )
    assert result.token_ids == expected.indices.tolist()
    assert result.logprobs == pytest.approx(expected.values.tolist(), abs=TOLERANCE)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[5], []], {}, "prompt is empty"),
        ([[5], [300]], {}, "token 300, outside the vocabulary"),
        ([[5], [-1]], {}, "token -1, outside the vocabulary"),
        ([[5], [1.5]], {}, "list of token ids"),
        (b"Hello", {}, "text or a list of token ids"),
        ({"prompt_token_ids": [5]}, {}, "text or a list of token ids"),
        ([[5] * 510], {}, "maximum context length of 512"),
        ([[5]], dict(adapter=[None, None]), "adapter has 2 entries for 1 prompts"),
        ([torch.zeros(3, 64)], {}, r"not \[3 tokens, 128\]"),
    ],
)
def test_a_bad_prompt_is_named_and_leaves_nothing_behind(llm, prompts, options, message):
    with pytest.raises(RequestError, match=message):
        llm.generate(prompts, GREEDY, **options)
    status = llm._engine.status()
    assert (status.num_running, status.num_waiting) == (0, 0)


def test_unknown_names_suggest_the_nearest(llm):
    llm.load_adapter("support", cached_zoo()["rank_1"].adapter)
    with pytest.raises(AdapterError, match="did you mean 'support'"):
        llm.generate([5], GREEDY, "suport")
    with pytest.raises(RequestError, match="did you mean 'temperature'"):
        SamplingParams(temprature=1)
    with pytest.raises(SettingsError, match="did you mean 'pool_bytes'"):
        LLM("unused", pool_byte=1)


def test_a_closed_llm_says_so():
    llm = small_llm(cached_zoo().base("llama"), cuda_graphs=False)
    llm.close()
    with pytest.raises(LoramuxError, match="closed"):
        llm.generate([5])


def test_a_bad_adapter_at_the_start_frees_the_engine(monkeypatch, tmp_path):
    closed, close = [], Engine.close
    monkeypatch.setattr(Engine, "close", lambda engine: closed.append(close(engine)))
    with pytest.raises(AdapterError) as kept:
        small_llm(cached_zoo().base("llama"), adapters={"a": tmp_path}, cuda_graphs=False)
    assert closed and kept.traceback
