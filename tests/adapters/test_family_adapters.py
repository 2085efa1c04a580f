"""What the reader skips or refuses on today's families, and that compositions reach all of them."""

import shutil

import pytest
import torch

from loramux import AdapterError
from loramux.adapters.peft.summary import summarize
from loramux.adapters.ref import AdapterRef
from loramux.adapters.sources.composition import CompositionSource
from tests.adapters.reference import dense, open_base, read
from tests.zoo import edits
from tests.zoo.families import ONE_OF_EACH, cached_family_zoo

DEAD = "model.language_model.layers.4.self_attn.k_proj"


def edited(name, folder, *changes):
    """The base `name`, and a copy of its all-linear adapter with `changes`."""
    (entry,) = cached_family_zoo(name)
    adapter = shutil.copytree(entry.adapter, folder / "adapter")
    edits.in_turn(*changes)(adapter)
    return entry.base, adapter


def warnings_of(base, adapter):
    return summarize(adapter, read(base, adapter), open_base(base).spec).warnings


def test_pairs_on_towers_are_skipped_with_a_note(tmp_path):
    (note,) = warnings_of(*edited("gemma3", tmp_path))
    assert "12 tensors of the towers" in note


@pytest.mark.parametrize("is_trained", [False, True])
def test_pairs_that_never_run_are_noted_only_if_they_were_trained(is_trained, tmp_path):
    pair = {
        f"{DEAD}.lora_A.weight": torch.ones(8, 128),
        f"{DEAD}.lora_B.weight": torch.full((64, 8), float(is_trained)),
    }
    changes = edits.drop("tower|embed_(vision|audio)"), edits.add_tensors(pair)
    notes = warnings_of(*edited("gemma4_e", tmp_path, *changes))
    assert [DEAD in note for note in notes] == [True] * is_trained


CONV = "model.layers.0.conv.conv"
TABLES = {"model.language_model.embed_tokens.weight": torch.ones(309, 128)}
TRAINED_ROWS = {
    "model.language_model.embed_tokens.token_adapter.trainable_tokens_delta": torch.ones(1, 128)
}


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("gemma3", edits.drop("language_model"), "only the towers"),
        ("lfm2", edits.add_tensors({f"{CONV}.weight": torch.ones(128, 1, 3)}), "differs from the"),
        (
            "lfm2",
            edits.add_tensors({f"{CONV}.lora_A.weight": torch.ones(8, 128, 3)}),
            "cannot be adapted",
        ),
        (
            "gpt_oss_mxfp4",
            edits.add_tensors({"model.layers.0.self_attn.sinks": torch.ones(8)}),
            "sinks",
        ),
        (
            "gpt_oss_mxfp4",
            edits.add_tensors({"model.layers.0.mlp.experts.down_proj_bias": torch.ones(4, 128)}),
            "experts are saved whole",
        ),
        ("gemma4_e", edits.add_tensors(TABLES), "adds tokens"),
        (
            "muse_glimmer",
            edits.in_turn(
                edits.add_tensors(TRAINED_ROWS), edits.set_config(trainable_token_indices=[7])
            ),
            "leaves out this embedding's norm",
        ),
    ],
)
def test_what_would_not_give_pefts_answer_is_refused(name, change, cause, tmp_path):
    with pytest.raises(AdapterError, match=cause):
        read(*edited(name, tmp_path, change))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_composition_names_every_module_so_that_it_is_read_back(name, tmp_path):
    (entry,) = cached_family_zoo(name)
    part = AdapterRef("part", str(entry.adapter))
    for file, blocks in CompositionSource([(part, 2.0)], open_base(entry.base)).read_files():
        (tmp_path / file).write_bytes(b"".join(blocks))
    whole, doubled = read(entry.base, entry.adapter), read(entry.base, tmp_path)
    assert doubled.deltas.keys() == whole.deltas.keys()
    for site, delta in whole.deltas.items():
        assert torch.allclose(dense(doubled.deltas[site]), 2 * dense(delta), atol=1e-6), site
