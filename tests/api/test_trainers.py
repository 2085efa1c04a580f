"""The routes that trainers call on vLLM, and the Ray handle's batches."""

from types import SimpleNamespace

import peft
import pytest

from loramux import RequestError
from loramux.api.handle import HandleRequests
from loramux_serve.ingress import Ingress
from tests.api.checks import complete
from tests.api.echo_engine import EchoEngine
from tests.api.server import Server

PROMPT = list(range(40, 80))


def generate(server, **sampling):
    body = {"model": "rank_3", "token_ids": PROMPT, "sampling_params": sampling}
    return server.http.post("/inference/v1/generate", json=body | {"request_id": "mine"})


def test_token_ids_come_back_with_the_tokens_and_logprobs_of_completions(server):
    sampling = {"temperature": 0.7, "seed": 3, "n": 2, "logprobs": 1}
    reply = generate(server, **sampling, max_tokens=4, ignore_eos=True, prompt_logprobs=0).json()
    expected = complete(server.client, "rank_3", PROMPT, 4, **sampling)
    assert (reply["request_id"], reply["adapter_version"]) == ("mine", expected.adapter_version)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (40, 8)
    assert [[*each] for each in reply["prompt_logprobs"][1:]] == [[str(i)] for i in PROMPT[1:]]
    for choice, same in zip(reply["choices"], expected.choices, strict=True):
        content = choice["logprobs"]["content"]
        assert choice["token_ids"] == same.token_ids == [each["token_id"] for each in content]
        assert [each["token"] for each in content] == [f"token_id:{i}" for i in same.token_ids]
        logprobs = [each["logprob"] for each in content]
        assert logprobs == pytest.approx(same.logprobs.token_logprobs, abs=1e-4)


def test_skyrls_sampling_parameters_are_taken_and_unknown_ones_are_named(server):
    sampling = {"min_tokens": 1, "include_stop_str_in_output": True, "top_k": -1, "stop": None}
    (choice,) = generate(server, **sampling, max_tokens=1, logprobs=None).json()["choices"]
    assert (len(choice["token_ids"]), choice["logprobs"]) == (1, None)
    refusal = generate(server, bad_words=["a"])
    assert refusal.status_code == 400 and "bad_words" in refusal.text


def test_prime_rls_sampling_parameters_change_nothing(server):
    sampling = {"seed": 1, "max_tokens": 4, "logprobs": 1, "top_k": -1, "min_p": 0.0}
    extras = {"return_token_ids": True, "routed_experts_prompt_start": 30}
    plain, reply = (generate(server, **sampling, **each).json() for each in ({}, extras))
    assert reply["choices"][0]["token_ids"] == plain["choices"][0]["token_ids"]
    assert server.http.post("/finish_session", params={"session_id": "rollout-1"}).is_success


def test_whole_weights_are_refused_with_the_way_that_works(server):
    for refusal in (server.http.get("/get_world_size"), server.http.post("/update_weights")):
        assert refusal.status_code == 400 and "/v1/load_lora_adapter" in refusal.text


@pytest.mark.parametrize(
    ("replace_on_load", "paths"),
    [
        (True, ["/v1/load_lora_adapter", "/load_lora_adapter?weight_version=7"]),
        (False, ["/skyrl/v1/load_lora_adapter"] * 2),
    ],
)
def test_a_trainer_loads_one_name_again_and_again(zoo, tmp_path, replace_on_load, paths):
    settings = {"replace_on_load": replace_on_load, "allowed_sources": [str(zoo.folder)]}
    name = "Qwen/Qwen3-0.6B"  # prime-rl gives its adapter the name of the base's repository
    with Server(zoo.base("llama"), tmp_path, EchoEngine, **settings) as server:
        versions = []
        for path, entry in zip(paths, [zoo["rank_3"], zoo.matching("llama")[0]], strict=True):
            body = {"lora_name": name, "lora_path": str(entry.adapter)}
            for _ in range(2):
                assert server.http.post(path, json=body).is_success
            versions.append(complete(server.client, name, PROMPT).adapter_version)
        assert versions[0] != versions[1]


def test_the_handle_takes_n_lists_of_prompts_and_a_salt(server):
    handle = type(
        "WithoutRay", (Ingress,), dict.fromkeys(["__init__", "__del__"], lambda _: None)
    )()
    handle._requests = HandleRequests(server.gateway)

    def generate(prompt, seed=5, **options):
        sampling = {"max_tokens": 3, "temperature": 1, "ignore_eos": True, "seed": seed}
        return server.run(handle.generate(prompt, "rank_3", **sampling, **options))

    prompts = [PROMPT, "Hello"]
    singles = [generate(prompt, seed).token_ids for prompt in prompts for seed in (5, 6)]
    assert [each.token_ids for each in generate(prompts, n=2)] == singles
    assert [each.token_ids for each in generate(prompts)] == singles[::2]
    cached = [generate(PROMPT, cache_salt=salt).num_cached_tokens for salt in "aab"]
    assert cached == [0, 32, 0]
    hello = [{"role": "user", "content": "Hello"}]
    assert len(server.run(handle.chat(hello, n=3, max_tokens=1))) == 3
    for options, cause in [({"n": 0}, "n: "), ({"n": 100}, "prompts times n")]:
        with pytest.raises(RequestError, match=cause):
            generate(["a"] * 100, **options)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_trls_own_clients_push_an_adapter_and_sample_from_it(server, zoo, monkeypatch):
    from accelerate import PartialState
    from transformers import AutoModelForCausalLM
    from trl.generation.async_vllm_client import AsyncVLLMClient
    from trl.generation.vllm_client import VLLMClient
    from trl.trainer.async_grpo_trainer import select_adapter_sync

    PartialState(cpu=True)  # as a trainer has done, before its clients log
    entry, client = zoo["rank_3"], AsyncVLLMClient(server.url)
    client.wait_for_server_ready()
    model = peft.PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(entry.base), entry.adapter
    )
    assert client.get_dtype() == "torch.float32"
    assert select_adapter_sync(client.get_server_info(), model, SimpleNamespace(max_staleness=4))
    client.pause()
    client.load_lora_adapter("trl-policy-v1", str(entry.adapter))
    client.resume()

    # It insists on the package, which it uses only to send whole weights.
    monkeypatch.setattr("trl.generation.vllm_client.is_vllm_available", lambda: True)
    sampler, prompt = VLLMClient(base_url=server.url), entry.prompts[1]
    sampler.model = "trl-policy-v1"
    options = {"n": 2, "temperature": 0, "max_tokens": 8, "generation_kwargs": {"ignore_eos": True}}
    for features in (None, [None]):  # with the second it takes /inference/v1/generate
        reply = sampler.generate([prompt.token_ids], features=features, **options)
        assert reply["completion_ids"] == [prompt.reference.token_ids] * 2
        assert [ids[0] for ids in reply["logprob_token_ids"][0]] == prompt.reference.token_ids
    with pytest.raises(Exception, match="takes no whole or merged weights"):
        sampler.init_communicator(device="cpu")
    client.unload_lora_adapter("trl-policy-v1")
