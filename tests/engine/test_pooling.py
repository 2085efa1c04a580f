"""Classifiers and embeddings give PEFT's answers, in the same steps as generation."""

import random

import pytest
import torch

from loramux import RequestError
from loramux.engine.messages import NO_TOKENS, Readout, Request
from loramux.errors import LoramuxError
from tests.engine.checks import GREEDY, TOLERANCE, run_to_end, small_llm
from tests.engine.padding import pad_as_graphs_do
from tests.engine.pooled import save_classifier, save_embedder
from tests.kernels.fixtures import gpu
from tests.zoo import cached_zoo, edits
from tests.zoo.bases import VOCAB
from tests.zoo.families import cached_family_zoo

PROMPTS = [random.Random(length).choices(range(10, VOCAB), k=length) for length in (1, 19, 37)]
slow = pytest.mark.slow


def near(expected):
    return pytest.approx(expected, abs=TOLERANCE)


@pytest.fixture(scope="module")
def talker():
    return cached_zoo()["rank_3"]


@pytest.fixture(scope="module")
def heads(talker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    many = save_classifier(talker.base, folder / "many", 21)
    many.model.config.id2label = {number: f"topic {number}" for number in range(21)}
    many.model.config.save_pretrained(many.folder)
    return {
        "many": many,
        "reward": save_classifier(talker.base, folder / "reward", 1, use_dora=True),
        "search": save_embedder(talker.base, folder / "search"),
    }


def start(talker, heads, **settings):
    adapters = {name: each.folder for name, each in heads.items()}
    return small_llm(talker.base, adapters=adapters | {"talker": talker.adapter}, **settings)


@pytest.fixture(scope="module")
def llm(talker, heads):
    with start(talker, heads) as llm:
        yield llm


def assert_one_batch_matches_peft(llm, talker, heads, prompts=PROMPTS):
    """Returns how many of the longest prompt's tokens were cached, by reader."""
    engine, ref = llm._engine, llm._catalogue.find
    jobs = [("many", "score"), ("reward", "score"), ("search", "lasttoken"), ("search", "mean")]
    for index, prompt in enumerate(prompts):
        talk = dict(prompt_token_ids=talker.prompts[index].token_ids, adapter=ref("talker"))
        engine.add(Request(id=str(index), params=GREEDY, **talk))
        for name, kind in jobs:
            fields = dict(prompt_token_ids=prompt, adapter=ref(name), readout=Readout(kind))
            engine.add(Request(id=f"{name} {kind} {index}", params=NO_TOKENS, **fields))
    outputs, cached = run_to_end(engine), {}
    for index, prompt in enumerate(prompts):
        talked = [output.token_id for output in outputs[str(index)]]
        assert talked == talker.prompts[index].reference.token_ids
        for name, kind in jobs:
            (output,) = outputs[f"{name} {kind} {index}"]
            assert output.vector == near(heads[name].answer(prompt, kind)), (name, kind)
            cached[kind] = output.num_cached_tokens
    assert engine.status().kv_pages == 0
    return cached


@pytest.mark.parametrize(
    "settings",
    [
        dict(max_batch_tokens=7),
        dict(tensor_parallel=2),
        pytest.param(dict(tensor_parallel=2, lora_sharding="full"), marks=slow),
        pytest.param(dict(speculation="always"), marks=slow),
    ],
    ids=str,
)
def test_one_batch_generates_classifies_and_embeds(talker, heads, settings, shards_in_threads):
    with start(talker, heads, **settings) as llm:
        llm._engine.overlaps = True  # as on a GPU
        assert_one_batch_matches_peft(llm, talker, heads)
        cached = assert_one_batch_matches_peft(llm, talker, heads)
    assert cached == {"score": 32, "lasttoken": 32, "mean": 0}


@slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_so_do_the_triton_kernels(talker, heads, monkeypatch):
    monkeypatch.setattr("loramux.engine.worker.shard.select_kernels", lambda *_: gpu)
    pad_as_graphs_do(monkeypatch)
    with start(talker, heads) as llm:
        results = llm.classify([PROMPTS[0]] * 2, ["many", "reward"])
    for result, name in zip(results, ["many", "reward"], strict=True):
        assert result.logits == near(heads[name].answer(PROMPTS[0]))


def test_a_mean_starts_again_after_preemption(talker, heads):
    with start(talker, heads, max_batch_tokens=8) as llm:
        engine, fields = llm._engine, dict(params=NO_TOKENS, readout=Readout("mean"))
        ref = llm._catalogue.find("search")
        engine.add(Request(id="a", prompt_token_ids=PROMPTS[2], adapter=ref, **fields))
        while engine.status().counters.steps < 3:
            engine.step()
        engine._scheduler._preempt(*engine._scheduler.running)
        (output,) = run_to_end(engine)["a"]
    assert output.vector == near(heads["search"].answer(PROMPTS[2], "mean"))


def test_a_verdict_has_probabilities_and_a_label(llm, heads):
    many, reward = llm.classify([PROMPTS[1]] * 2, ["many", "reward"])
    logits = torch.tensor(heads["many"].answer(PROMPTS[1]))
    assert many.probs == near(logits.softmax(0).tolist())
    assert many.label == f"topic {logits.argmax()}"
    assert reward.probs == near(torch.tensor(heads["reward"].answer(PROMPTS[1])).sigmoid().tolist())
    assert (reward.label, reward.adapter_version) == ("LABEL_0", llm.adapters["reward"])


def test_a_classifier_reads_the_last_token_that_is_not_padding(llm, heads):
    padded = [*PROMPTS[1], 0, 0]
    assert llm.classify(padded, "reward")[0].logits == near(heads["reward"].answer(padded))
    assert llm.classify([0, 0], "reward")[0].logits == near(heads["reward"].answer([0, 0]))


def test_text_embeds_with_an_adapter_or_without(llm, heads):
    search, token_ids = heads["search"], llm._tokenizer.encode("the rain")
    adapted, bare = llm.embed(["the rain"] * 2, ["search", None])
    assert adapted.vector == near(search.answer(token_ids, "lasttoken"))
    assert llm.embed("the rain", "search", "mean")[0].vector == near(
        search.answer(token_ids, "mean")
    )
    with search.model.disable_adapter():
        assert bare.vector == near(search.answer(token_ids, "lasttoken")) != adapted.vector


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate("a", GREEDY, "reward"), "cannot generate.*use classify"),
        (lambda llm: llm.generate("a", GREEDY, "search"), "cannot generate.*use embed"),
        (lambda llm: llm.embed("a", "reward"), "cannot embed.*use classify"),
        (lambda llm: llm.classify("a", "talker"), "cannot classify.*use generate"),
        (lambda llm: llm.classify("a", None), "cannot classify"),
        (lambda llm: llm.embed("a", pooling="cls"), "pooling is 'cls'"),
        (lambda llm: llm.embed("a", "search", prompt_name="query"), "no prompt named 'query'"),
        (lambda llm: llm.embed(["a", ""]), "empty"),
        (lambda llm: llm.classify([VOCAB], "reward"), "outside the vocabulary"),
    ],
)
def test_a_wrong_request_is_told_why_and_leaves_nothing_behind(llm, call, cause):
    with pytest.raises(RequestError, match=cause):
        call(llm)
    assert llm._engine.status().num_waiting == 0


def test_a_prompt_may_fill_the_whole_context(llm):
    limit = llm._engine.limits.max_model_len
    assert llm.embed([11] * limit)[0].num_prompt_tokens == limit
    with pytest.raises(RequestError, match="maximum context length"):
        llm.embed([11] * (limit + 1))


def test_a_classifier_may_add_a_token_to_the_embedding_alone(llm, talker, tmp_path):
    grown = save_classifier(talker.base, tmp_path, 2, VOCAB + 1, modules_to_save=["embed_tokens"])
    llm.load_adapter("grown", tmp_path)
    assert llm.classify([11, VOCAB], "grown")[0].logits == near(grown.answer([11, VOCAB]))


def test_a_head_may_be_all_that_was_trained(llm, talker, tmp_path):
    probe = save_classifier(talker.base, tmp_path, 3)
    edits.drop("lora_")(tmp_path)
    for key, weight in probe.model.named_parameters():
        weight.data *= "lora_B" not in key
    llm.load_adapter("probe", tmp_path)
    assert llm.classify(PROMPTS[1], "probe")[0].logits == near(probe.answer(PROMPTS[1]))


def test_logits_that_overflow_are_an_error(llm, talker, tmp_path):
    save_classifier(talker.base, tmp_path, 2)
    edits.add_tensors({"score.weight": torch.full((2, 128), 3e38)})(tmp_path)
    llm.load_adapter("wild", tmp_path)
    with pytest.raises(LoramuxError, match="not finite"):
        llm.classify(PROMPTS[1], "wild")


@slow
@pytest.mark.parametrize("name", ["gemma2", "gemma3", "qwen3_next", "gpt_oss"])
def test_other_families_classify_and_embed_too(name, tmp_path):
    base, options = cached_family_zoo(name).base(name), dict(target_modules=["q_proj", "o_proj"])
    classifier = save_classifier(base, tmp_path / "c", 2, **options)
    embedder = save_embedder(base, tmp_path / "e", **options)
    adapters = {"c": classifier.folder, "e": embedder.folder}
    with small_llm(base, adapters=adapters, max_batch_tokens=16) as llm:
        assert llm.classify(PROMPTS[2], "c")[0].logits == near(classifier.answer(PROMPTS[2]))
        (result,) = llm.embed(PROMPTS[2], "e", "mean")
    assert result.vector == near(embedder.answer(PROMPTS[2], "mean"))
