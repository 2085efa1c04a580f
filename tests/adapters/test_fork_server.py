"""The helper process that reads adapters for a GPU's shard."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from loramux import AdapterError
from loramux.adapters.packing import pack_adapter
from loramux.adapters.registry.catalogue import Catalogue
from loramux.adapters.sources.parse import parse_source
from loramux.concurrency.fork_server import ForkServer
from loramux.models.checkpoint import open_checkpoint
from loramux.models.description import ModelDescription
from loramux.models.layout import ShardLayout
from loramux.models.parallel import TensorParallel
from tests.zoo import cached_zoo

NAMES = ["rank_256", "dora_embeddings", "resized_vocab_lora", "alora"]


@pytest.fixture(scope="module")
def forks():
    server = ForkServer(preload=["loramux.adapters.packing"])
    yield server
    server.close()


@pytest.fixture(scope="module")
def base():
    return open_checkpoint(ModelDescription.load(str(cached_zoo().base("llama"))))


def test_other_processes_pack_the_same_bytes(forks, base):
    layout = ShardLayout(base.spec, TensorParallel(1, 2), full_lora_sharding=True)
    pack = partial(pack_adapter, base=base, layout=layout, dtype=torch.bfloat16)
    folders = [str(cached_zoo()[name].adapter) for name in NAMES]
    here = list(map(pack, folders))
    with ThreadPoolExecutor(4) as threads:
        there = list(threads.map(partial(forks.call, pack), folders))
    for packed, expected in zip(there, here, strict=True):
        assert packed.lines.flags.writeable
        assert np.array_equal(packed.lines, expected.lines)
        assert np.array_equal(packed.descriptor, expected.descriptor)
        assert repr(packed.profile) == repr(expected.profile)


def test_other_processes_store_the_same_versions_or_name_the_cause(forks, base, tmp_path):
    sources = {name: parse_source(cached_zoo()[name].adapter) for name in NAMES}
    here, there = (
        Catalogue(str(tmp_path / str(bool(f))), base, "base", f, lambda *_: None)
        for f in (None, forks)
    )
    with pytest.raises(AdapterError, match=r"'bad'.*git-lfs"):
        there.put(sources | {"bad": parse_source(cached_zoo()["bad_lfs_pointer"].adapter)})
    assert there.versions == {}
    here.put(sources)
    there.put(sources)
    assert there.versions == here.versions
