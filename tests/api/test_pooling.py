"""Embeddings, classifiers and scores over HTTP, against PEFT."""

import math
import shutil

import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from tests.engine.pooled import save_classifier, save_embedder

TEXTS = ["Why do cats purr?", "They are content.", "Rain is due."]


def near(expected):
    return pytest.approx(expected, abs=1e-3)


@pytest.fixture(scope="module")
def tokenizer(zoo):
    return AutoTokenizer.from_pretrained(zoo.base("llama"))


@pytest.fixture(scope="module")
def heads(zoo, shared_server, tmp_path_factory):
    base, folder = zoo.base("llama"), tmp_path_factory.mktemp("heads")
    made = {
        "topics": save_classifier(base, folder / "topics", 3),
        "reward": save_classifier(base, folder / "reward", 1),
        "search": save_embedder(base, folder / "search"),
    }
    for name, each in made.items():
        files = [("files", (path.name, path.read_bytes())) for path in each.folder.iterdir()]
        shared_server.http.post("/v1/adapters", data={"name": name}, files=files).raise_for_status()
    yield made
    for name in made:
        shared_server.http.delete(f"/v1/adapters/{name}")


def post(server, path, **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_the_official_client_gets_pefts_vectors(server, heads, tokenizer):
    token_ids = [tokenizer.encode(text) for text in TEXTS]
    expected = [heads["search"].answer(each, "lasttoken") for each in token_ids]
    reply = server.client_for("none", strict=False).embeddings.create(model="search", input=TEXTS)
    assert [each.embedding for each in reply.data] == list(map(near, expected))
    assert reply.usage.prompt_tokens == sum(map(len, token_ids))

    ask = dict(model="search", input=token_ids[0], pooling="mean", truncate_prompt_tokens=4)
    (short,) = post(server, "/v1/embeddings", **ask, dimensions=8)["data"]
    first = torch.tensor(heads["search"].answer(token_ids[0][:4], "mean")[:8])
    assert short["embedding"] == near((first / first.norm()).tolist())
    (of_base,) = post(server, "/v1/embeddings", input=TEXTS[0])["data"]
    assert math.hypot(*of_base["embedding"]) == near(1) and of_base["embedding"] != near(
        expected[0]
    )


def test_text_and_conversations_are_classified(server, heads, tokenizer):
    logits = torch.tensor(heads["topics"].answer(tokenizer.encode(TEXTS[1])))
    verdict = post(server, "/classify", model="topics", input=TEXTS)["data"][1]
    assert verdict["probs"] == near(logits.softmax(0).tolist())
    assert (verdict["label"], verdict["num_classes"]) == (f"LABEL_{logits.argmax()}", 3)

    chat = [{"role": "user", "content": TEXTS[0]}, {"role": "assistant", "content": TEXTS[1]}]
    reply = post(server, "/classify", model="reward", messages=chat, use_activation=False)
    token_ids = tokenizer.apply_chat_template(chat)["input_ids"]
    assert reply["data"][0]["probs"] == near(heads["reward"].answer(token_ids))


@pytest.mark.parametrize("model", ["reward", "search"])
def test_pairs_are_scored_and_ranked(server, heads, tokenizer, model):
    def score(document):
        if model == "reward":
            (logit,) = heads[model].answer(tokenizer(TEXTS[0], document).input_ids)
            return 1 / (1 + math.exp(-logit))
        vectors = (
            heads[model].answer(tokenizer.encode(t), "lasttoken") for t in (TEXTS[0], document)
        )
        return float(torch.dot(*map(torch.tensor, vectors)))

    expected = list(map(score, TEXTS))
    scored = post(server, "/v1/score", model=model, text_1=TEXTS[0], text_2=TEXTS)["data"]
    assert [each["score"] for each in scored] == near(expected)
    ranked = post(server, "/rerank", model=model, query=TEXTS[0], documents=TEXTS, top_n=2)[
        "results"
    ]
    assert [each["relevance_score"] for each in ranked] == near(sorted(expected)[:0:-1])
    assert ranked[0]["document"] == {"text": TEXTS[expected.index(max(expected))]}


def test_truncation_keeps_the_end_token_and_both_texts_of_a_pair(zoo, server, heads, tmp_path):
    ending = AutoTokenizer.from_pretrained(zoo.base("llama"))
    ending.backend_tokenizer.post_processor = TemplateProcessing(
        "$A <|im_end|>", "$A <|im_start|> $B <|im_end|>", [("<|im_start|>", 1), ("<|im_end|>", 2)]
    )
    for name in ("search", "reward"):
        ending.save_pretrained(folder := shutil.copytree(heads[name].folder, tmp_path / name))
        files = [("files", (path.name, path.read_bytes())) for path in folder.iterdir()]
        server.http.post("/v1/adapters", data={"name": "ending"}, files=files).raise_for_status()
        ask = dict(model="ending", truncate_prompt_tokens=11)
        if name == "search":
            token_ids = ending(TEXTS[0], truncation=True, max_length=11).input_ids
            (reply,) = post(server, "/v1/embeddings", input=TEXTS[0], **ask)["data"]
            assert token_ids[-1] == 2
            assert reply["embedding"] == near(heads[name].answer(token_ids, "lasttoken"))
    queries, documents = [*TEXTS, "a", TEXTS[0]], [*[TEXTS[1]] * 4, "a"]
    pairs = ending(queries, documents, truncation=True, max_length=11).input_ids
    reply = post(server, "/score", text_1=queries, text_2=documents, use_activation=False, **ask)
    server.http.delete("/v1/adapters/ending")
    expected = [heads["reward"].answer(each)[0] for each in pairs]
    assert [each["score"] for each in reply["data"]] == near(expected)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/completions", dict(model="topics", prompt="a"), "at /classify"),
        ("/classify", dict(model="search", input="a"), "at /v1/embeddings"),
        ("/classify", dict(input="a"), "at /v1/completions"),
        ("/v1/embeddings", dict(model="reward", input="a"), "at /classify"),
        ("/score", dict(model="topics", queries="a", documents="b"), "needs one label"),
        ("/score", dict(queries=["a", "b"], documents=["c"] * 3), "one for each of the 3"),
        ("/v1/embeddings", dict(input=[]), "Give 1 to 2048 inputs"),
        ("/v1/embeddings", dict(input=[[]]), "empty"),
        ("/v1/embeddings", dict(input=[10**7]), "outside the vocabulary"),
        ("/v1/embeddings", dict(input="a", dimensions=10**4), "vectors have"),
        ("/v1/embeddings", dict(input="a " * 10**5), "maximum context length"),
    ],
)
def test_a_mistake_is_named(server, heads, path, body, cause):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
