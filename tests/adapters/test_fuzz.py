"""Whatever the config, the keys or the bytes, the reader refuses or returns sound weights."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from loramux import AdapterError
from loramux.adapters.peft.config import AdapterConfig
from loramux.models.spec import EMBEDDING
from tests.adapters.reference import open_base, read
from tests.zoo import cached_zoo, edits

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

ADAPTERS = st.sampled_from(
    [
        "rank_3",
        "dora_embeddings",
        "phi3_only_qkv",
        "bias_all",
        "resized_vocab_lora",
        "tied_trainable_tokens",
        "tied_embed_lora_ensured",
        "granitemoe_experts",
    ]
)
FIELDS = [*AdapterConfig.model_fields, "peft_type", "task_type", "init_lora_weights", "enable_lora"]
WORDS = st.sampled_from(["embed_tokens", "lm_head", "q_proj", ".*", "0.19.0", ""]) | st.text(
    r"()[]{}*+?|\^$.-<>=!:1aPé" + "\ud800", max_size=8
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 310) | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)
PATHS = st.sampled_from(
    [
        "lm_head",
        "model.embed_tokens",
        "model.norm",
        *(
            f"model.layers.{layer}.{module}"
            for layer in ("0", "01", "7")
            for module in (
                "self_attn.q_proj",
                "self_attn.qkv_proj",
                "self_attn.k_norm",
                "mlp.gate",
                "mlp.experts",
                "mlp.experts.1.w1",
                "block_sparse_moe.input_linear",
            )
        ),
    ]
)
ENDINGS = st.sampled_from(
    [
        "lora_A.weight",
        "lora_B.default.weight",
        "lora_B.bias",
        "lora_embedding_A",
        "lora_magnitude_vector",
        "token_adapter.trainable_tokens_delta",
        "base_layer.weight",
        "modules_to_save.weight",
        "weight",
        "bias",
    ]
) | st.text("ab._", max_size=4)
SHAPES = st.lists(st.sampled_from([1, 3, 8, 32, 128, 300, 309]), max_size=2)


def check(name, edit):
    entry = cached_zoo()[name]
    spec = open_base(entry.base).spec
    with tempfile.TemporaryDirectory() as folder:
        edit(shutil.copytree(entry.adapter, Path(folder, "adapter")))
        try:
            weights = read(entry.base, Path(folder, "adapter"))
        except AdapterError as error:
            error.message.encode()  # it can be sent to a client
            return
    for site, delta in weights.deltas.items():
        shape = spec.shape(site)[:: -1 if site == EMBEDDING else 1]
        assert (delta.b.shape, delta.a.shape) == (
            (shape[0], delta.lora_rank),
            (delta.lora_rank, shape[1]),
        )
        assert delta.a.isfinite().all() and delta.b.isfinite().all()
    for site, vector in (*(weights.gains | weights.magnitudes).items(), *weights.biases.items()):
        assert vector.shape == (spec.shape(site)[site == EMBEDDING],)
    for site, tensor in (weights.norms | weights.tables).items():
        assert tensor.shape == spec.shape(site)
    for entry in weights.token_rows.values():
        token_ids = entry.token_ids.tolist()
        assert entry.rows.shape == (len(token_ids), spec.hidden_size)
        assert set(range(spec.vocab_size, weights.vocab_size)) <= set(token_ids)
        assert max(token_ids) < weights.vocab_size
    assert weights.vocab_size == spec.vocab_size or len(weights.token_rows) == 2


@seeded
@given(ADAPTERS, st.dictionaries(st.sampled_from(FIELDS), VALUES, min_size=1, max_size=2))
def test_any_config(name, fields):
    check(name, edits.set_config(**fields))


@seeded
@given(st.dictionaries(WORDS, st.integers(1, 4), min_size=1, max_size=2))
def test_any_pattern(patterns):
    check("rank_3", edits.set_config(alpha_pattern=patterns))


@seeded
@given(ADAPTERS, st.lists(st.tuples(PATHS, ENDINGS, SHAPES), max_size=2), st.none() | ENDINGS)
def test_any_keys(name, additions, dropped):
    extra = {f"{path}.{ending}": torch.ones(shape) for path, ending, shape in additions}
    check(name, edits.in_turn(edits.drop(f"{dropped}$"), edits.add_tensors(extra)))


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch's, about damaged pickles
@seeded
@given(st.sampled_from(["rank_3", "file_bin"]), st.integers(-2000, 4000), st.binary(max_size=3))
def test_any_damage_to_the_weight_file(name, start, junk):
    def damage(content):
        return content[:start] + junk + content[start:][len(junk) :]

    check(name, edits.change_bytes(edits.PICKLE if name == "file_bin" else edits.WEIGHTS, damage))
