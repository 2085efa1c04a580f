"""The files of classifiers and embedding adapters: what is read, stored and refused."""

import json
import shutil

import pytest
import torch

from loramux import AdapterError
from loramux.adapters.peft.reader import read_adapter
from loramux.adapters.sources.folder import FolderSource
from loramux.adapters.store.store import AdapterStore
from loramux.adapters.tasks import Classifier, Embedder
from tests.adapters.reference import open_base
from tests.engine.pooled import save_embedder
from tests.zoo import cached_zoo, edits

MODULES, POOLING, SENTENCE = (
    "modules.json",
    "1_Pooling/config.json",
    "config_sentence_transformers.json",
)
STEPS = [
    {"type": "sentence_transformers.models.Transformer", "path": ""},
    {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"},
]


def write(name, content):
    def edit(folder):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))

    return edit


def score(*shape, key="score.weight"):
    return edits.add_tensors({key: torch.ones(shape)})


CLASSIFIER = edits.in_turn(edits.set_config(task_type="SEQ_CLS"), score(2, 128))
EMBEDDER = edits.in_turn(
    edits.rename(r"model\.layers", "layers"),
    write(MODULES, STEPS),
    write(POOLING, {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}),
)


@pytest.fixture
def store(tmp_path):
    base = open_base(cached_zoo()["rank_3"].base)
    return AdapterStore(str(tmp_path / "store"), base, model="base", durable=False)


@pytest.fixture
def source(tmp_path):
    return FolderSource(shutil.copytree(cached_zoo()["rank_3"].adapter, tmp_path / "adapter"))


def put(store, source, *changes):
    edits.in_turn(*changes)(source.folder)
    return store.get(store.put(source).version)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, (("LABEL_0", "LABEL_1"), "softmax", 0)),
        ({"id2label": {"1": "ja", "0": "nö"}, "pad_token_id": 2}, (("nö", "ja"), "softmax", 2)),
        ({"problem_type": "multi_label_classification"}, (("LABEL_0", "LABEL_1"), "sigmoid", 0)),
        ({"problem_type": "regression", "id2label": None}, (("LABEL_0", "LABEL_1"), "none", 0)),
    ],
)
def test_a_config_beside_a_classifier_names_its_labels(store, source, config, expected):
    fields = dict(zip(("labels", "activation", "pad_token_id"), expected, strict=True))
    stored = put(store, source, CLASSIFIER, write("config.json", config))
    assert stored.summary.classifier == Classifier(**fields)


@pytest.mark.parametrize("is_classifier", [False, True])
def test_that_config_is_part_of_a_classifiers_version_and_of_no_others(
    store, source, is_classifier
):
    before = put(store, source, *[CLASSIFIER] * is_classifier).version, source.stamp_files()
    after = put(store, source, write("config.json", {})).version, source.stamp_files()
    assert [old != new for old, new in zip(before, after, strict=True)] == [is_classifier] * 2


def test_older_sentence_transformers_files_are_read_and_stored(store, source):
    stored = put(
        store,
        source,
        EMBEDDER,
        write("sentence_bert_config.json", {"max_seq_length": 64, "do_lower_case": True}),
        write(SENTENCE, {"prompts": {"query": "Q: "}, "default_prompt_name": None}),
    )
    expected = Embedder(prefixes={"query": "Q: "}, lowercases=True, max_tokens=64)
    assert stored.summary.embedder == expected
    changed = put(store, source, write(POOLING, {"pooling_mode": ["mean"]}))
    assert changed.summary.embedder.pooling == "mean" and changed.version != stored.version


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        (CLASSIFIER, edits.drop("score"), "score.weight, was not saved"),
        (CLASSIFIER, score(2, 64), r"not \[labels, 128\]"),
        (CLASSIFIER, score(4097, 128), "4,097 labels"),
        (CLASSIFIER, score(2, key="score.bias"), "score.bias"),
        (CLASSIFIER, score(4, 128, key="score.lora_A.weight"), "out of target_modules"),
        (CLASSIFIER, score(3, 128, key="score.modules_to_save.default.weight"), "two different"),
        (CLASSIFIER, write("config.json", {"id2label": {"0": "a"}}), "the head's 2 labels"),
        (CLASSIFIER, write("config.json", {"problem_type": "ranking"}), "problem_type"),
        (CLASSIFIER, write("config.json", "{"), "config.json: it is not valid JSON"),
        (CLASSIFIER, write(MODULES, STEPS), "steps after the classifier"),
        (CLASSIFIER, edits.set_config(task_type="TOKEN_CLS"), "TOKEN_CLS"),
        (CLASSIFIER, edits.set_config(task_type=None), "set task_type to SEQ_CLS"),
        (EMBEDDER, write(MODULES, [*STEPS, {"type": "a.Dense", "path": "2_Dense"}]), "Dense"),
        (EMBEDDER, write(MODULES, {}), "modules.json: .*list"),
        (EMBEDDER, lambda folder: (folder / POOLING).unlink(), "pooling is unknown"),
        (EMBEDDER, write(POOLING, "["), "1_Pooling/config.json: it is not valid JSON"),
        (EMBEDDER, write(POOLING, {"pooling_mode_cls_token": True}), "by cls_token"),
        (EMBEDDER, write(POOLING, {"pooling_mode": ["mean", "max"]}), "by mean and max"),
        (EMBEDDER, write(SENTENCE, {"default_prompt_name": "q"}), "default_prompt_name"),
        (EMBEDDER, write("sentence_bert_config.json", {"query_length": 8}), "query_length"),
    ],
)
def test_what_would_not_give_its_own_answer_is_refused(store, source, kind, change, cause):
    with pytest.raises(AdapterError, match=cause):
        put(store, source, kind, change)


def test_a_classifier_is_no_part_of_a_composition(store, source):
    with pytest.raises(AdapterError, match=r"not a plain low-rank delta \(classifier\)"):
        store.put(store.composition([(put(store, source, CLASSIFIER).version, 1.0)]))


@pytest.mark.parametrize("pattern", [r"^layers\.0\..*", r"model\.layers\.0\..*"])
def test_an_embedders_patterns_see_the_paths_of_the_bare_decoder(tmp_path, pattern):
    base = cached_zoo().base("llama")
    tuned = save_embedder(base, tmp_path, alpha_pattern={pattern: 40}).model
    deltas = read_adapter(str(tmp_path), open_base(base)).deltas
    ours = {site.layer: delta.scale for site, delta in deltas.items() if site.name == "q_proj"}
    assert ours == {n: e.self_attn.q_proj.scaling["default"] for n, e in enumerate(tuned.layers)}
