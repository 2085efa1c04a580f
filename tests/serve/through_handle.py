"""Run by test_on_ray.py as a second process: every handle method, and 100 pushes under load."""

import json
import threading

import pytest
import ray
from ray import serve
from safetensors.torch import load_file

from loramux import LLM, AdapterError, Completion, RequestError, SamplingParams
from loramux.errors import UnavailableError
from tests.zoo import cached_zoo

entry = cached_zoo()["rank_3"]
prompt = entry.prompts[1]
GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}

ray.init(address="auto", log_to_driver=False)
handle = serve.get_app_handle("loramux")

version = handle.load_adapter.remote("sql", entry.adapter).result()
result = handle.generate.remote(prompt.token_ids, adapter="sql", **GREEDY).result()
assert isinstance(result, Completion)
assert (result.token_ids, result.adapter_version) == (prompt.reference.token_ids, version)
chunks = handle.options(stream=True).stream.remote(prompt.token_ids, adapter="sql", **GREEDY)
assert "".join(chunk.text for chunk in chunks) == result.text
reply = handle.chat.remote([{"role": "user", "content": "hi"}], adapter="sql", **GREEDY).result()
text = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
assert reply.token_ids == handle.generate.remote(text, "sql", **GREEDY).result().token_ids
group = handle.generate.remote([prompt.token_ids, text], "sql", n=2, **GREEDY).result()
assert [each.token_ids for each in group] == [result.token_ids] * 2 + [reply.token_ids] * 2
embedded = handle.embed.remote([prompt.token_ids, "hi"], "sql", "mean").result()
with pytest.raises(RequestError, match="cannot classify"):
    handle.classify.remote("hi", "sql").result()
handle.sleep.remote().result()
with pytest.raises(UnavailableError, match="asleep"):
    handle.generate.remote("a").result()
handle.wake_up.remote().result()
(again,) = handle.embed.remote(prompt.token_ids, "sql", "mean").result()
assert again.vector == pytest.approx(embedded[0].vector, abs=1e-5) != embedded[1].vector
handle.unload_adapter.remote("sql").result()
with pytest.raises(AdapterError, match="does not exist"):
    handle.generate.remote("a", adapter="sql").result()
for bad in (
    {"prompt": "a", "temprature": 1},
    {"prompt": [["a"]]},
    {"prompt": [1.5]},
    {"prompt": 3},
):
    with pytest.raises(RequestError):
        handle.generate.remote(**bad).result()

config = json.loads((entry.adapter / "adapter_config.json").read_text())
weights = load_file(entry.adapter / "adapter_model.safetensors")
scales, answers, pushed = {}, [], threading.Event()
SCORED = {"max_tokens": 2, "temperature": 0, "logprobs": 0, "ignore_eos": True}


def scaled(scale):
    return {name: each * scale if "lora_B" in name else each for name, each in weights.items()}


def push(scale):
    scales[handle.load_adapter_tensors.remote("policy", config, scaled(scale)).result()] = scale


def sample():
    while not pushed.is_set():
        answers.append(handle.generate.remote(prompt.token_ids, "policy", **SCORED).result())


push(0.01)
sampler = threading.Thread(target=sample)
sampler.start()
for step in range(2, 101):
    push(step / 100)
pushed.set()
sampler.join()

assert len(scales) == 100 and len({answer.adapter_version for answer in answers}) > 5
llm = LLM(entry.base, device="cpu", pool_bytes="16MiB")
for answer in answers:
    llm.load_adapter_tensors("policy", config, scaled(scales[answer.adapter_version]))
    (expected,) = llm.generate([prompt.token_ids], SamplingParams(**SCORED), adapter="policy")
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
