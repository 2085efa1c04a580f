import pytest
import torch

from loramux import AdapterError
from loramux.adapters.registry.name_index import NameIndex
from loramux.adapters.sources.folder import FolderSource
from tests.adapters.reference import dense, read
from tests.zoo import cached_zoo, edits


def put(store, name):
    return store.put(FolderSource(cached_zoo()[name].adapter)).version


@pytest.mark.parametrize(
    "parts",
    [
        {"patterns": 0.5, "rank_64": -1.25, "file_bf16": 0.3, "embed_and_head_lora": 2.0},
        {"phi3_all_linear": 1.0, "phi3_only_qkv": 0.7},
        {"tied_embed_lora": 1.0, "tied_embed_lora_ensured": 0.7},
        {"qwen3_moe_all_linear": 0.6, "experts_older_layout": 0.4, "qwen3_moe_per_expert": 1.0},
    ],
)
def test_composition_is_the_weighted_sum_and_outlives_its_parts(parts, open_store):
    zoo = cached_zoo()
    first = zoo[next(iter(parts))]
    store = open_store(base=first.case.base)
    composed = store.put(store.composition([(put(store, name), parts[name]) for name in parts]))
    assert len(NameIndex(store).collect({composed.version}, min_age_s=0)) == len(parts)

    expected = {}
    for name, weight in parts.items():
        for site, delta in read(first.base, zoo[name].adapter).deltas.items():
            expected[site] = expected.get(site, 0) + weight * dense(delta)
    deltas = read(first.base, store.ref(composed.version).location).deltas
    ours = {site: dense(delta) for site, delta in deltas.items()}
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)


def test_experts_of_different_ranks_add_up(open_store, copy_of):
    store, entry = open_store(base="mixtral"), cached_zoo()["mixtral_per_expert"]
    some = store.put(FolderSource(copy_of(entry.name, edits.drop(r"experts\.[02]")))).version
    composed = store.put(store.composition([(put(store, entry.name), 1.0), (some, 2.0)]))
    deltas = read(entry.base, store.ref(composed.version).location).deltas
    for site, delta in read(entry.base, entry.adapter).deltas.items():
        factor = 1.0 if site.expert in (0, 2) else 3.0
        torch.testing.assert_close(dense(deltas[site]), factor * dense(delta), atol=1e-5, rtol=0)


def test_composition_keeps_each_modules_rank_and_the_first_tokenizer(open_store):
    store = open_store()
    parts = [(put(store, "rank_3"), 1.0), (put(store, "trainer_checkpoint"), 1.0)]
    summary = store.check(store.composition(parts)).summary
    assert (summary.lora_ranks, summary.has_chat_template) == ((3, 11), True)


@pytest.mark.parametrize(
    ("names", "weight", "cause"),
    [
        (["rank_3", "dora_embeddings"], 1.0, r"Part 2 .* not a plain low-rank delta \(dora\)"),
        (["alora"], 1.0, "activated"),
        (["trainable_tokens"], 1.0, "token_rows"),
        (["rank_256"] * 5, 1.0, "add up to 1280"),
        (["rank_3"], float("nan"), "weight is nan"),
        (["rank_3"], 1e300, "NaN or infinity"),
        ([], 1.0, "0 parts"),
    ],
)
def test_what_does_not_add_up_exactly_is_refused(names, weight, cause, open_store):
    store = open_store()
    with pytest.raises(AdapterError, match=cause):
        store.put(store.composition([(put(store, name), weight) for name in names]))
