"""No reader takes a stored file that has changed, and storing the adapter again mends it."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from loramux import SettingsError
from loramux.adapters.files import ADAPTER_FILES, TOOL_TEMPLATE
from loramux.adapters.packing import pack_adapter
from loramux.adapters.registry.name_index import NameIndex
from loramux.adapters.sources.folder import FolderSource
from loramux.adapters.store.store import AdapterStore
from loramux.adapters.stored_files import local_folder
from loramux.errors import DamagedAdapterError, UnavailableError
from loramux.models.layout import ShardLayout
from loramux.models.parallel import TensorParallel
from tests.adapters.reference import open_base
from tests.zoo import cached_zoo
from tests.zoo.edits import CONFIG, WEIGHTS

FORMAT_1 = Path(__file__).with_name("state_format_1")
SQL = "a3fd6a86d4b9ef16256c761ebc83be28"


def flip(path, index=-3):
    content = bytearray(path.read_bytes())
    content[index] ^= 1
    path.write_bytes(content)


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


HARMS = [flip, cut, Path.unlink]


def pack(location):
    base = open_base(cached_zoo().base("llama"))
    layout = ShardLayout(base.spec, TensorParallel(), False)
    return pack_adapter(location, base, layout, torch.float32).lines.tobytes()


def read_all(location):
    with local_folder(location) as folder:
        paths = {name: folder / name for name in ADAPTER_FILES}
        return {name: path.read_bytes() for name, path in paths.items() if path.exists()}


def lose_format(path):
    path.write_bytes(re.sub(rb'("format": ?)\d', rb"\g<1>0", path.read_bytes()))


def load_names(store):
    names = NameIndex(store)
    names.load()
    return names


@pytest.fixture
def source(copy_of):
    folder = copy_of("trainer_checkpoint")
    (folder / TOOL_TEMPLATE).parent.mkdir()
    (folder / TOOL_TEMPLATE).write_text("{{ tools }}")
    return FolderSource(folder)


@pytest.mark.parametrize("harm", HARMS)
def test_each_damaged_file_is_named_and_then_mended(open_store, source, harm):
    store = open_store()
    location = store.ref(store.put(source).version).location
    sound = read_all(location)
    assert {CONFIG, WEIGHTS, "tokenizer.json", TOOL_TEMPLATE} < sound.keys()
    for name in sound:
        harm(Path(location, name))
        with pytest.raises(DamagedAdapterError, match=f"{location}: {name}"):
            read_all(location)
        store.put(source)
        assert read_all(location) == sound


def test_a_file_that_was_never_part_of_a_version_is_damage(open_store, source):
    store = open_store()
    location = store.ref(store.put(source).version).location
    Path(location, "generation_config.json").write_text('{"eos_token_id": 5}')
    with pytest.raises(DamagedAdapterError, match="has been added"):
        pack(location)
    store.put(source)
    assert "generation_config.json" not in read_all(location)


@pytest.mark.parametrize("index", [3, 30, -3], ids=["length", "header", "tensor"])
@pytest.mark.parametrize("case", ["rank_3", "rank_256"], ids=["read", "mapped"])
def test_packing_and_composing_blame_the_store_whatever_byte_changed(open_store, case, index):
    store = open_store()
    version = store.put(FolderSource(cached_zoo()[case].adapter)).version
    location = store.ref(version).location
    flip(Path(location, WEIGHTS), index)
    with pytest.raises(DamagedAdapterError, match=WEIGHTS):
        pack(location)
    with pytest.raises(DamagedAdapterError, match=WEIGHTS):
        store.put(store.composition([(version, 1.0)]))


def test_a_composition_takes_no_damaged_tokenizer(open_store, source):
    store = open_store()
    version = store.put(source).version
    flip(Path(store.ref(version).location, "chat_template.jinja"))
    with pytest.raises(DamagedAdapterError, match="chat_template"):
        store.put(store.composition([(version, 1.0)]))


@pytest.mark.parametrize("harm", [*HARMS, lambda path: flip(path, path.stat().st_size // 2)])
@pytest.mark.parametrize("record", ["version.json", "checksums.json"])
def test_a_versions_records_are_rebuilt_from_its_files(open_store, source, record, harm):
    store = open_store()
    stored = store.put(source)
    location = store.ref(stored.version).location
    packed, content = pack(location), json.loads(Path(location, record).read_text())
    harm(Path(location, record))
    assert pack(location) == packed and store.get(stored.version) == stored
    rebuilt = json.loads(Path(location, record).read_text())
    assert rebuilt | {"checksum": ""} == content | {"checksum": ""}


def test_an_object_changed_in_s3_is_found_and_mended(open_store, source, s3, bucket):
    store = open_store(f"{bucket}/state")
    version = store.put(source).version
    location = store.ref(version).location
    sound = read_all(location)
    assert sound[TOOL_TEMPLATE] == b"{{ tools }}"
    s3.pipe_file(f"{location}/{WEIGHTS}", sound[WEIGHTS][:-1] + b"!")
    with pytest.raises(DamagedAdapterError, match=WEIGHTS):
        pack(location)
    store.put(source)
    assert read_all(location) == sound
    store.delete(version)
    assert s3.find(f"{bucket}/state/versions") == []


@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
def test_a_store_of_format_1_is_checked_too(open_store, tmp_path, name, harm, was_read):
    store = open_store(shutil.copytree(FORMAT_1, tmp_path / "old"))
    location, original = store.ref(SQL).location, FORMAT_1 / "versions" / SQL
    if was_read:
        pack(location)
    harm(Path(location, name))
    with pytest.raises(DamagedAdapterError, match=name if was_read else "one of its files"):
        pack(location)
    store.put(FolderSource(shutil.copytree(original, tmp_path / "upload")))
    assert pack(location) == pack(str(tmp_path / "upload"))


def test_no_changed_byte_of_a_manifest_goes_unnoticed(open_store, tmp_path):
    store = open_store()
    version = store.put(FolderSource(cached_zoo()["rank_1"].adapter)).version
    load_names(store).point("acme", "sql", version)
    (path,) = (tmp_path / "state/names").iterdir()
    for index in range(path.stat().st_size):
        flip(path, index)
        with pytest.raises(UnavailableError, match=path.name):
            load_names(open_store()).find("acme", "sql")
        flip(path, index)


def test_a_manifest_of_format_1_cannot_turn_into_another_tenants(open_store, tmp_path):
    root = shutil.copytree(FORMAT_1, tmp_path / "old")
    for path in (root / "names").iterdir():
        path.write_text(path.read_text().replace('"acme"', '"acne"'))
    names = load_names(open_store(root))
    assert names.find("acne", "support/v2") is None
    with pytest.raises(UnavailableError, match="changed or cut short"):
        names.find("acme", "support/v2")


@pytest.mark.parametrize("harm", [*HARMS, lambda path: flip(path, 50), lose_format])
@pytest.mark.parametrize("file", ["store.json", "store.copy.json"])
def test_a_damaged_header_is_restored_and_still_keeps_another_base_out(
    open_store, tmp_path, file, harm
):
    open_store()
    path = tmp_path / "state" / file
    sound = path.read_bytes()
    harm(path)
    with pytest.raises(SettingsError, match="another base"):
        open_store(base="mistral")
    open_store()
    assert path.read_bytes() == sound


def test_editing_the_header_moves_a_store_to_the_same_weights_elsewhere(open_store, tmp_path):
    open_store()
    header = tmp_path / "state/store.json"
    header.write_text(header.read_text().replace("zoo/llama", "moved/llama"))
    AdapterStore(str(header.parent), open_base(cached_zoo().base("llama")), model="moved/llama")
    with pytest.raises(SettingsError, match="another base"):
        open_store()
