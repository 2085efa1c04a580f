"""What earlier releases stored opens whole. The fixtures are promises: never write one again."""

import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

from loramux.adapters.storage import FolderStorage, S3Storage, is_s3
from loramux.errors import UnavailableError
from tests.adapters.test_store import manifests_of, names_of, source
from tests.operations.shop import read_log

FIXTURES = Path(__file__).parent.parent / "adapters"
OLD, NEW = "a3fd6a86d4b9ef16256c761ebc83be28", "4a1c15b65f12c707ec627438dec9d9f7"


class Killed(BaseException):
    pass


@pytest.fixture
def copy_fixture(root, request):
    def copy(name, to=root):
        if is_s3(to):
            request.getfixturevalue("s3").put(f"{FIXTURES / name}/", to, recursive=True)
        else:
            shutil.copytree(FIXTURES / name, to)
        return to

    return copy


def test_a_kill_at_any_write_of_the_migration_loses_nothing(
    open_store, copy_fixture, root, monkeypatch
):
    kind = S3Storage if is_s3(root) else FolderStorage
    write = kind.write

    def migrate(place, num_writes):
        def write_or_die(*arguments):
            if next(count) == num_writes:
                raise Killed
            write(*arguments)

        count = itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(kind, "write", write_or_die)
            with (store := open_store(place)).lock():
                names = names_of(store)
                names.restore(names.get("acme", "support/v2"), OLD)

    for num_writes in itertools.count():
        place, has_ended = copy_fixture("state_format_1", f"{root}{num_writes}"), True
        try:
            migrate(place, num_writes)
        except Killed:
            has_ended = False
        with (store := open_store(place)).lock():
            swapped, other = manifests_of(store)
        assert [(each.version, each.source) for each in swapped.history] == [
            (NEW, "tensors"),
            (OLD, "tensors"),
        ]
        assert {swapped.version, swapped.previous} == {OLD, NEW} and swapped.pinned
        assert (other.name, other.version, other.previous) == ("sql", OLD, None)
        assert names_of(store).collect((), min_age_s=0) == []
        headers = store._storage.read(["store.json", "store.copy.json"])
        assert [json.loads(each)["format"] for each in headers] == [2, 2]
        if has_ended:
            break
    assert swapped.version == OLD and num_writes >= 5


def test_a_server_opens_a_store_of_format_2_whole(open_shop, zoo, tmp_path):
    header = shutil.copytree(FIXTURES / "state_format_2", tmp_path / "state") / "store.json"
    header.write_text(header.read_text().replace("zoo/llama", str(zoo.base("llama").resolve())))
    with open_shop() as shop:
        (used,) = shop.get("sk-fixture", "GET /v1/usage")["data"]
        assert list(used.values()) == ["acme", "sql", "2026-01-01", 3, 30, 16, 10]
        assert shop.get("root", "GET /v1/tenants/acme")["tokens_per_minute"] == 1000
        assert shop.get("root", "GET /v1/adapters/sql")["pinned"]
        history = shop.get("sk-fixture", "GET /v1/adapters/support")["history"]
        assert [(e["version"], e["metadata"]["run"]) for e in history] == [(NEW, 2), (OLD, 1)]
        sides = [shop.version_of("sk-fixture", "support", user=user) for user in "abcdefgh"]
        assert "".join("n" if each == NEW else "o" for each in sides) == "nnnonono"
        assert shop.get("sk-fixture", "POST /v1/adapters/support/rollback")["version"] == NEW
    assert len(read_log(tmp_path / "state", "audit")) == 5


def test_only_the_server_that_holds_a_store_changes_its_format(open_store, tmp_path):
    open_store(shutil.copytree(FIXTURES / "state_format_1", tmp_path / "old"))
    assert json.loads((tmp_path / "old/store.json").read_text())["format"] == 1


def test_a_full_disk_stops_no_removal_and_loses_no_audit_line(open_store, tmp_path, monkeypatch):
    def refuse(*_):
        raise UnavailableError(os.strerror(errno.ENOSPC))

    store = open_store()
    names, version = names_of(store), store.put(source("rank_1")).version
    names.point("acme", "a", version)
    with monkeypatch.context() as patch:
        for method in ("append", "write"):
            patch.setattr(FolderStorage, method, refuse)
        with pytest.raises(UnavailableError):
            names.point("acme", "b", version)
        names.remove("acme", "a")
    store.audit.flush()
    lines = read_log(tmp_path / "state", "audit")
    assert [(line["action"], line["name"], "failed" in line) for line in lines] == [
        ("adapter.add", "a", False),
        ("adapter.add", "b", False),
        ("adapter.add", "b", True),
        ("adapter.remove", "a", False),
    ]
