"""Medusa heads as files: where they may come from, and what is refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from loramux import AdapterError
from loramux.adapters.sources.access import AdapterDirs
from loramux.adapters.sources.folder import FolderSource
from loramux.adapters.sources.upload import UploadSource
from loramux.adapters.store.store import AdapterStore
from loramux.models.checkpoint import open_checkpoint
from loramux.models.description import ModelDescription
from tests.zoo import cached_zoo, load_base
from tests.zoo.medusa import save_heads

WEIGHTS = "medusa_lm_head.safetensors"


@pytest.fixture(scope="module")
def model():
    return load_base(cached_zoo().base("llama"))


@pytest.fixture
def store(tmp_path):
    base = open_checkpoint(ModelDescription.load(str(cached_zoo().base("llama"))))
    return AdapterStore(str(tmp_path / "store"), base, model="base", durable=False)


def test_heads_alone_are_found_uploaded_and_versioned(store, model, tmp_path):
    tensors = save_heads(folder := tmp_path / "fast", model, version=1)
    stored = store.put(AdapterDirs([tmp_path]).find("fast"))
    assert stored.summary.features == ("medusa",) and stored.summary.lora_ranks == ()
    assert stored.summary.num_parameters == sum(each.numel() for each in tensors.values())
    sent = {f"fast/{path.name}": path.read_bytes() for path in folder.iterdir()}
    assert store.put(UploadSource(sent)).version == stored.version
    with pytest.raises(AdapterError, match="medusa"):
        store.put(store.composition([(stored.version, 1.0)]))


def test_a_config_json_counts_only_beside_heads(store, model, tmp_path):
    folder = shutil.copytree(cached_zoo().matching("llama")[0].adapter, tmp_path / "both")
    source = FolderSource(folder)
    alone, stamps = store.put(source).version, source.stamp_files()
    (folder / "config.json").write_text("{}")
    assert (store.put(source).version, source.stamp_files()) == (alone, stamps)
    save_heads(folder, model)
    assert "medusa" in store.put(source).summary.features
    (folder / "adapter_config.json").unlink()
    with pytest.raises(AdapterError, match=r"there is no adapter_config\.json"):
        store.put(source)


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        ({"1.0.linear.weight": (8, 8)}, {}, r"1.0.linear.weight is \[8, 8\], not .* width of"),
        ({"0.1.weight": (5, 8)}, {}, "0.1.weight is .* vocabulary of"),
        ({}, {"medusa_num_layers": 2}, "medusa_num_layers is 2, but the heads' depth is 1"),
        ({"0.4.linear.bias": (8,)}, {}, "5 blocks deep, over the limit of 4"),
        ({"8.0.linear.bias": (8,)}, {}, "9 heads, over the limit of 8"),
        ({}, {"version": 2}, "version is 2, but the tensors are of version 1"),
        ({"2.0.linear.bias": None}, {}, "2.0.linear.bias is missing"),
        ({"0.3.weight": (8, 8)}, {}, "0.3.weight fits no head"),
        ({"lm_head.weight": (8, 8)}, {}, "lm_head.weight is no part of a Medusa head"),
    ],
)
def test_heads_that_do_not_fit_are_refused_by_name(store, model, tmp_path, tensors, config, cause):
    saved = save_heads(folder := tmp_path / "heads", model, version=1)
    saved |= {key: shape and torch.ones(shape) for key, shape in tensors.items()}
    save_file({key: each for key, each in saved.items() if each is not None}, folder / WEIGHTS)
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(AdapterError, match=cause):
        store.put(FolderSource(folder))
