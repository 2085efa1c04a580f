import asyncio
import errno
import itertools
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from loramux import AdapterError, SettingsError
from loramux.adapters.files import TOKENIZER_FILES
from loramux.adapters.peft.reader import read_adapter
from loramux.adapters.registry.name_index import NameIndex
from loramux.adapters.sources.folder import FolderSource
from loramux.adapters.store.store import AdapterStore
from loramux.adapters.stored_files import local_folder
from loramux.errors import DamagedAdapterError, UnavailableError, UnknownAdapterError
from loramux.models.spec import Site
from tests.adapters.reference import assert_same_deltas, dense, open_base, read
from tests.zoo import cached_zoo, edits


def source(name):
    return FolderSource(cached_zoo()[name].adapter)


def names_of(store):
    names = NameIndex(store)
    names.load()
    return names


def manifests_of(store):
    names = names_of(store)
    return [m for owner in sorted(names.owners()) for _, m in sorted(names.owned_by(owner).items())]


def assert_serves(store, version, name):
    entry = cached_zoo()[name]
    stored = read_adapter(store.ref(version).location, open_base(entry.base))
    assert_same_deltas(stored, read(entry.base, entry.adapter))


def test_store_keeps_its_own_copy_across_a_restart(open_store, root, copy_of):
    store, folder = open_store(root), copy_of("trainer_checkpoint")
    names = names_of(store)
    stored = store.put(FolderSource(folder))
    names.point("acme", "sql", stored.version, source="there", pinned=True)
    template = (folder / "chat_template.jinja").read_text()
    shutil.rmtree(folder)

    reopened = open_store(root)
    manifest = names_of(reopened).get("acme", "sql")
    assert (manifest.version, manifest.pinned, manifest.source) == (stored.version, True, "there")
    assert names_of(reopened).get("default", "sql") is None
    assert reopened.get(stored.version) == stored
    assert_serves(reopened, stored.version, "trainer_checkpoint")
    with local_folder(reopened.ref(stored.version).location, TOKENIZER_FILES) as files:
        assert (files / "chat_template.jinja").read_text() == template
        assert not (files / "optimizer.pt").exists()


def test_version_follows_the_content_and_nothing_else(open_store, copy_of):
    store = open_store()

    def version(*changes):
        return store.check(FolderSource(copy_of("trainer_checkpoint", *changes))).version

    def write(name, text):
        return lambda folder: (folder / name).write_text(text)

    assert version() == version(write("trainer_state.json", "{}"), write(edits.PICKLE, "stale"))
    changes = [
        edits.set_config(lora_alpha=3),
        edits.change_each(torch.neg),
        edits.remove_file("tokenizer.json"),
        write("chat_template.jinja", "{{ messages }}"),
        write("generation_config.json", '{"eos_token_id": 5}'),
    ]
    assert len({version(), *map(version, changes)}) == len(changes) + 1


def test_refused_and_checked_adapters_leave_nothing(open_store, tmp_path):
    store = open_store()
    names = names_of(store)
    with pytest.raises(AdapterError, match="NaN"):
        store.put(source("bad_nan"))
    checked = store.check(source("rank_3"))
    with pytest.raises(DamagedAdapterError, match="missing"):
        names.point("default", "a", checked.version)
    files = {path.name for path in tmp_path.rglob("*") if path.is_file()}
    assert files == {"store.json", "store.copy.json"}


def test_swap_keeps_the_previous_version_for_rollback(open_store, root):
    store = open_store(root)
    names = names_of(store)
    first, second = (store.put(source(name)).version for name in ("rank_1", "rank_3"))
    names.point("default", "a", first, source="one", pinned=True)
    names.point("default", "a", second, source="two")
    again = names.point("default", "a", second, source="two")
    assert (again.version, again.previous, again.pinned) == (second, first, True)

    back = names.restore(again, again.previous)
    assert (back.version, back.source, back.previous) == (first, "one", second)
    assert manifests_of(open_store(root)) == [back]
    names.remove("default", "a")
    assert manifests_of(open_store(root)) == manifests_of(store) == []
    with pytest.raises(UnknownAdapterError):
        names.remove("default", "a")


def test_collection_takes_only_what_is_unnamed_unused_and_old(open_store, root):
    store = open_store(root)
    names = names_of(store)
    cases = ("rank_1", "rank_3", "rank_7", "only_v_proj")
    oldest, previous, current, running = (store.put(source(name)).version for name in cases)
    for version in (oldest, previous, current):
        names.point("default", "a", version)
    names.point("other", "b", current)

    assert names.collect(in_use=()) == []
    assert names.collect({running}, min_age_s=0) == [oldest]
    with pytest.raises(DamagedAdapterError, match="missing"):
        store.get(oldest)
    assert names_of(open_store(root)).collect((), min_age_s=0) == [running]
    names.remove("default", "a")
    assert names.collect((), min_age_s=0) == [previous]
    assert_serves(store, current, "rank_7")


def test_collection_spares_what_a_second_server_has_named(open_store, root):
    first, second = names_of(open_store(root)), open_store(root)
    version = second.put(source("rank_1")).version
    names_of(second).point("default", "a", version)
    assert first.collect((), min_age_s=0) == []
    assert_serves(second, version, "rank_1")


def age(folder, seconds):
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - seconds,) * 2)


def test_putting_old_content_again_shields_it_from_collection(open_store, tmp_path):
    store = open_store()
    names = names_of(store)
    old, _ = (store.put(source(name)).version for name in ("rank_1", "rank_3"))
    age(tmp_path, 120)
    store.put(source("rank_3"))
    assert names.collect(()) == [old]


def test_putting_content_again_mends_a_damaged_version(open_store):
    store = open_store()
    names = names_of(store)
    version = store.put(source("rank_3")).version
    Path(store.ref(version).location, edits.WEIGHTS).write_bytes(b"cut")
    with pytest.raises(DamagedAdapterError):
        names.point("default", "a", version)
    store.put(source("rank_3"))
    assert_serves(store, version, "rank_3")


def test_names_are_any_printable_text_without_an_at_sign(open_store, tmp_path):
    store = open_store()
    names = names_of(store)
    version = store.put(source("rank_1")).version
    cases = ["../../escape", "a/b", "A", "a", " ", "模型 🦜", "é" * 256, "con:*?"]
    for name in cases:
        names.point("../tenant", name, version)
    assert [manifest.name for manifest in manifests_of(open_store())] == sorted(cases)
    assert [path.name for path in tmp_path.iterdir()] == ["state"]
    for name in ("", "a@b", "a\n", "\0", "\ud800", "x" * 257):
        with pytest.raises(AdapterError, match="cannot name an adapter"):
            names.point("default", name, version)
        assert names_of(open_store()).get("default", name) is None
    for method in (store.get, store.ref):
        with pytest.raises(UnknownAdapterError):
            method(f"../versions/{version}")


def test_store_refuses_another_base_or_a_later_format(open_store, tmp_path):
    open_store()
    with pytest.raises(SettingsError, match="'zoo/llama', not 'zoo/mistral'"):
        open_store(base="mistral")
    with pytest.raises(SettingsError, match="num_layers is 3, not 2"):
        base = open_base(cached_zoo().base("llama_tied"))
        AdapterStore(str(tmp_path / "state"), base, model="zoo/llama")
    (tmp_path / "state/store.json").write_text('{"format": 3}')
    with pytest.raises(SettingsError, match="format 3"):
        open_store()


def test_damaged_manifest_fails_its_own_name_and_loses_no_version(open_store, tmp_path):
    store = open_store()
    names = names_of(store)
    lost, kept = (store.put(source(name)).version for name in ("rank_1", "rank_3"))
    names.point("default", "damaged", lost)
    (path,) = (tmp_path / "state/names").iterdir()
    names.point("default", "whole", kept)
    path.write_text("{")

    store = open_store()
    names = names_of(store)
    assert [manifest.name for manifest in manifests_of(store)] == ["whole"]
    with pytest.raises(UnavailableError, match=path.name):
        names.find("default", "damaged")
    assert names.collect((), min_age_s=0) == []
    names.point("default", "damaged", kept)
    assert names.collect((), min_age_s=0) == [lost]


def test_threads_can_put_point_and_collect_at_once(open_store):
    store, cases = open_store(), ["rank_1", "rank_3", "rank_7"]
    names = names_of(store)

    async def register(index):
        stored = await asyncio.to_thread(store.put, source(cases[index % 3]))
        await names.change(lambda: names.collect(()))
        await names.change(lambda: names.point("default", str(index), stored.version))

    async def register_all():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(12))
        await asyncio.gather(*map(register, range(24)))

    asyncio.run(register_all())
    manifests = manifests_of(open_store())
    assert len(manifests) == 24
    for manifest in manifests:
        assert_serves(store, manifest.version, cases[int(manifest.name) % 3])


def test_a_kill_at_any_step_of_a_swap_leaves_the_old_state_or_the_new(
    open_store, tmp_path, monkeypatch
):
    """What a kill would leave is a copy of the folder, taken around each call that changes it."""
    store = open_store()
    names = names_of(store)
    cases = {store.put(source(name)).version: name for name in ("rank_1", "rank_3")}
    for version in cases:
        names.point("default", "a", version)
    moments, is_copying = [], False

    def spy(call):
        def copy_then_call(*arguments, **options):
            nonlocal is_copying
            if not is_copying:
                is_copying = True
                moments.append(shutil.copytree(tmp_path / "state", tmp_path / str(len(moments))))
                is_copying = False
            return call(*arguments, **options)

        return copy_then_call

    with monkeypatch.context() as patch:
        for name in ("fsync", "mkdir", "rename", "replace", "rmdir", "unlink"):
            patch.setattr(os, name, spy(getattr(os, name)))
        newest = store.put(source("rank_7")).version
        names.point("default", "a", newest)
        assert len(names.collect((), min_age_s=0)) == 1
    cases[newest] = "rank_7"

    states = set()
    for moment in moments:
        survivor = open_store(moment)
        (manifest,) = manifests_of(survivor)
        states.add((cases[manifest.version], cases[manifest.previous]))
        age(moment, 7200)
        names_of(survivor).collect(())
        assert not any((moment / "scratch").iterdir())
        assert sorted(path.name for path in moment.glob("versions/*")) == sorted(manifest.versions)
        for version in manifest.versions:
            assert_serves(survivor, version, cases[version])
    assert states == {("rank_3", "rank_1"), ("rank_7", "rank_3")}


def test_an_upload_to_s3_that_breaks_off_is_never_named(open_store, bucket, monkeypatch):
    store = open_store(f"{bucket}/state")
    names = names_of(store)
    version = store.check(source("rank_3")).version
    client = store._storage._s3
    put_file, calls = client.put_file, itertools.count()

    def fail_second(*paths):
        if next(calls) == 1:
            raise ConnectionError("gone")
        put_file(*paths)

    monkeypatch.setattr(client, "put_file", fail_second)
    with pytest.raises(UnavailableError, match="gone"):
        store.put(source("rank_3"))
    with pytest.raises(DamagedAdapterError):
        names.point("default", "a", version)
    store.put(source("rank_3"))
    assert_serves(store, version, "rank_3")


def test_a_full_disk_is_reported_and_changes_nothing(open_store, tmp_path, monkeypatch):
    store = open_store()
    names = names_of(store)
    first, second = (store.put(source(name)).version for name in ("rank_1", "rank_3"))
    names.point("default", "a", first)

    def refuse(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(UnavailableError, match="No space left"):
        store.put(source("rank_7"))
    with pytest.raises(UnavailableError, match="No space left"):
        names.point("default", "a", second)
    assert names.get("default", "a").version == first
    assert not any((tmp_path / "state/scratch").iterdir())


def test_a_store_of_format_1_still_opens(open_store, tmp_path):
    """The fixture is a promise to users: never write it again."""
    root = shutil.copytree(Path(__file__).with_name("state_format_1"), tmp_path / "old")
    store = open_store(root)
    names = names_of(store)
    swapped, other = manifests_of(store)
    assert (swapped.tenant, swapped.name, swapped.pinned) == ("acme", "support/v2", True)
    assert (other.tenant, other.name, other.previous) == ("default", "sql", None)
    assert names.get("acme", "support/v2") == names_of(open_store(root)).get("acme", "support/v2")
    assert names.collect((), min_age_s=0) == []
    for version, value in ((swapped.version, 4.0), (swapped.previous, 2.0), (other.version, 2.0)):
        location = store.ref(version).location
        assert store.get(version).summary.targets == ("v_proj",)
        assert store.check(FolderSource(Path(location))).version == version
        delta = read(cached_zoo().base("llama"), location).deltas[Site("v_proj", 0)]
        assert dense(delta).unique().tolist() == [value]
