"""A store follows its base to a quantised copy, and to no other model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from loramux import AdapterError, SettingsError
from loramux.adapters.sources.folder import FolderSource
from loramux.adapters.store.store import AdapterStore
from loramux.models.checkpoint import open_checkpoint
from loramux.models.description import ModelDescription
from tests.zoo import edits
from tests.zoo.quantized import TWIN, cached_quantized_zoo

NAME = "qwen3_moe-awq"


@pytest.fixture
def zoo():
    return cached_quantized_zoo(NAME)


@pytest.fixture
def open_on(tmp_path):
    def open_store(folder):
        base = open_checkpoint(ModelDescription.load(str(folder)))
        return AdapterStore(str(tmp_path / "state"), base, model=str(folder))

    return open_store


def forget_lineage(state):
    """Leaves the header as release 0.1.0 wrote it."""
    header = json.loads((state / "store.json").read_text())
    del header["base"]["lineage"]
    (state / "store.json").write_text(json.dumps(header))
    (state / "store.copy.json").unlink()


def test_adapters_survive_the_move_although_the_original_is_gone(zoo, open_on, tmp_path, caplog):
    original = shutil.copytree(zoo.base(NAME + TWIN), tmp_path / "original")
    adapter = shutil.copytree(next(iter(zoo)).adapter, tmp_path / "adapter")
    edits.set_config(base_model_name_or_path="original")(adapter)
    stored = open_on(original).put(FolderSource(adapter))
    shutil.rmtree(original)
    moved = open_on(zoo.base(NAME)).get(stored.version)
    assert "merged in" in caplog.text and "rescaled by AWQ" in caplog.text
    assert stored.summary.warnings == () and "rescaled by AWQ" in moved.summary.warnings[0]
    shutil.copytree(zoo.base(NAME + TWIN), original)
    assert open_on(original).get(stored.version) == stored


def test_a_store_may_move_from_the_copy_to_the_original(zoo, open_on):
    version = open_on(zoo.base(NAME)).put(FolderSource(next(iter(zoo)).adapter)).version
    assert open_on(zoo.base(NAME + TWIN)).list_versions() == [version]


def test_an_older_store_is_compared_with_its_model_if_that_is_still_there(zoo, open_on, tmp_path):
    original = shutil.copytree(zoo.base(NAME + TWIN), tmp_path / "original")
    open_on(original)
    forget_lineage(tmp_path / "state")
    original.rename(tmp_path / "away")
    with pytest.raises(SettingsError, match=r"could not be compared .*does not exist.*store\.json"):
        open_on(zoo.base(NAME))
    (tmp_path / "away").rename(original)
    open_on(zoo.base(NAME))
    shutil.rmtree(original)
    open_on(zoo.base(NAME))


def test_another_model_of_the_same_shape_is_refused(open_on, tmp_path):
    names = "llama-gptq_desc_act", "llama-nf4_dynamic"
    first, other = (cached_quantized_zoo(name).base(name) for name in names)
    open_on(first.with_name(first.name + TWIN))
    # The second has the same embedding, as a model with a LoRA merged in would.
    for folder in other, shutil.copytree(first.with_name(first.name + TWIN), tmp_path / "merged"):
        with pytest.raises(SettingsError, match="another base"):
            open_on(folder)


@pytest.mark.parametrize(
    ("trained_on", "warns"),
    [
        ("acme/Tiny", True),
        (None, True),
        ("acme/Tiny-AWQ", False),
        ("/cache/models--acme--tiny-awq/snapshots/0123", False),
        ("C:\\models\\Tiny-AWQ\\", False),
    ],
)
def test_only_an_adapter_of_another_base_is_warned_of_folded_scales(
    zoo, open_on, tmp_path, trained_on, warns
):
    adapter = shutil.copytree(next(iter(zoo)).adapter, tmp_path / "adapter")
    edits.set_config(base_model_name_or_path=trained_on)(adapter)
    store = open_on(shutil.copytree(zoo.base(NAME), tmp_path / "Tiny-AWQ"))
    assert bool(store.check(FolderSource(adapter)).summary.warnings) == warns


@pytest.mark.parametrize(
    ("step", "method"),
    [("SmoothQuantModifier", "SmoothQuant"), ("AWQModifier", "AWQ"), ("GPTQModifier", None)],
)
def test_the_recipe_tells_whether_scales_were_folded(step, method, tmp_path):
    name = "llama-ct_fp8_block"
    base = shutil.copytree(cached_quantized_zoo(name).base(name), tmp_path / "base")
    (base / "recipe.yaml").write_text(f"default_stage:\n  default_modifiers:\n    {step}: {{}}\n")
    assert ModelDescription.load(str(base)).folded_by == method


def test_another_models_norms_may_not_replace_folded_ones(zoo, open_on, tmp_path):
    adapter = shutil.copytree(next(iter(zoo)).adapter, tmp_path / "adapter")
    file, key = adapter / "adapter_model.safetensors", "base_model.model.model.layers.0"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | {f"{key}.input_layernorm.weight": torch.ones(256)}, file)
    store = open_on(zoo.base(NAME))
    edits.set_config(base_model_name_or_path="acme/Tiny")(adapter)
    with pytest.raises(AdapterError, match=r"input_layernorm would replace one that .* by AWQ"):
        store.check(FolderSource(adapter))
    edits.set_config(base_model_name_or_path=NAME)(adapter)
    assert store.check(FolderSource(adapter)).summary.warnings == ()
