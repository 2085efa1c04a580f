import pytest

from tests.api.checks import answers_like, complete
from tests.api.server import Server, read_events


def test_vllms_adapter_routes(server, zoo):
    first, second = zoo.matching("llama")[0], zoo["rank_3"]

    def load(entry, **more):
        body = {"lora_name": "v", "lora_path": str(entry.adapter), **more}
        return server.http.post("/v1/load_lora_adapter", json=body)

    loaded = load(first, is_3d_lora_weight=False)
    assert loaded.text == "Success: LoRA adapter 'v' added successfully."
    assert load(second).status_code == 400 and answers_like(server.client, "v", first)
    assert load(second, load_inplace=True).is_success and answers_like(server.client, "v", second)
    unloads = [server.http.post("/v1/unload_lora_adapter", json={"lora_name": "v"}) for _ in "12"]
    assert [response.status_code for response in unloads] == [200, 404]


def test_sglangs_adapter_routes(server, zoo):
    path = str(zoo["rank_3"].adapter)
    loaded = server.http.post("/load_lora_adapter", json={"lora_name": "s", "lora_path": path})
    assert loaded.json()["success"] and loaded.json()["loaded_adapters"]["s"] == path
    assert answers_like(server.client, "base:s", zoo["rank_3"])
    gone, again = [server.http.post("/unload_lora_adapter", json={"lora_name": "s"}) for _ in "12"]
    assert gone.json()["success"] and "s" not in gone.json()["loaded_adapters"]
    assert (again.status_code, again.json()["success"]) == (400, False)
    assert "'s'" in again.json()["error_message"]


def test_tokenize_and_detokenize_are_inverses(server):
    reply = server.http.post("/tokenize", json={"prompt": "thé 🙂<|im_end|>"}).json()
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 512)
    text = server.http.post("/detokenize", json={"tokens": reply["tokens"]}).json()["prompt"]
    assert text == "thé 🙂<|im_end|>"
    assert server.http.post("/detokenize", json={"tokens": [300]}).status_code == 400


def test_loraxs_routes_are_greedy_by_default_and_stream_token_by_token(server, zoo):
    expected = complete(server.client, "rank_3", "hello", 10).choices[0]
    # An id that is no name is a source, loaded on first use.
    parameters = {"adapter_id": str(zoo["rank_3"].adapter), "adapter_source": "local"}
    parameters |= {"max_new_tokens": 10, "ignore_eos_token": True, "details": True, "seed": None}
    body = {"inputs": "hello", "parameters": parameters}

    whole = server.http.post("/generate", json=body).json()
    assert whole["generated_text"] == expected.text
    assert [token["id"] for token in whole["details"]["tokens"]] == expected.token_ids
    assert whole["details"]["finish_reason"] == "length"
    assert server.http.post("/", json=body).json()[0]["generated_text"] == expected.text

    events = read_events(server.http.post("/generate_stream", json=body))
    assert [event["token"]["id"] for event in events] == expected.token_ids
    text = "".join(event["token"]["text"] for event in events if not event["token"]["special"])
    assert text == events[-1]["generated_text"] == expected.text
    assert [event["details"] is None for event in events] == [True] * 9 + [False]


def test_loraxs_routes_refuse_in_loraxs_form(server):
    for parameters in ({"typical_p": 0.5}, {"max_new_tokens": 9999}, {"adapter_id": "/etc"}):
        response = server.http.post("/generate", json={"inputs": "a", "parameters": parameters})
        assert response.is_client_error and response.json()["error_type"] == "validation"


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        ("/v1/completions", "bad_words", ["sea"]),
        ("/v1/completions", "structured_outputs", {"regex": "a+"}),
        ("/generate", "typical_p", 0.5),
        ("/generate", "watermark", True),
        ("/generate", "best_of", 2),
        ("/generate", "api_token", "secret"),
        ("/generate", "merged_adapters", {"ids": ["rank_3"], "weights": [1]}),
    ],
)
def test_a_parameter_that_we_lack_is_refused_by_name(server, path, name, value):
    as_in_lorax = {"inputs": "a", "parameters": {name: value}}
    body = as_in_lorax if path == "/generate" else {"prompt": "a", name: value}
    response = server.http.post(path, json=body)
    assert response.status_code == 400 and name in response.text


def test_a_chats_prompt_logprobs_rank_only_the_alternatives(server):
    body = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 1}
    reply = server.http.post("/v1/chat/completions", json=body | {"prompt_logprobs": 2}).json()
    first, *rest = reply["choices"][0]["prompt_logprobs"]
    ranks = {frozenset(token["rank"] for token in position.values()) for position in rest}
    assert first is None and ranks - {frozenset({1, 2})} == {frozenset({1, 2, None})}


@pytest.mark.slow
def test_loraxs_stream_ends_with_its_text_when_the_pool_is_full(zoo, tmp_path):
    entry = zoo["rank_3"]
    parameters = {"adapter_id": "sql", "ignore_eos_token": True, "details": True}
    settings = {"adapters": {"sql": entry.adapter}, "pool_bytes": "128KiB"}
    with Server(entry.base, tmp_path, **settings) as server:
        body = {"inputs": "hello", "parameters": parameters}
        whole = server.http.post("/generate", json=body).json()
        events = read_events(server.http.post("/generate_stream", json=body))
    token_ids = [token["id"] for token in whole["details"]["tokens"]]
    assert [event["token"]["id"] for event in events] in (token_ids, [*token_ids, -1])
    assert events[-1]["generated_text"] == whole["generated_text"]
    assert events[-1]["details"]["finish_reason"] == "length"
