"""Kept versions: listing, serving, restoring and exporting them."""

import json
import time
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from loramux.errors import LoramuxError
from tests.adapters.test_damage import flip
from tests.api.server import wait_for
from tests.operations.shop import adapter_files
from tests.zoo.edits import WEIGHTS


def list_history(shop, who, name):
    return [each["version"] for each in shop.get(who, f"GET /v1/adapters/{name}")["history"]]


def test_the_last_versions_are_kept_with_their_time_source_and_metadata(open_shop, root):
    started_at = time.time()
    with open_shop(root, keep_versions=3) as shop:
        notes = [json.dumps({"step": step, "run": {"by": "ünï"}}) for step in range(4)]
        versions = [shop.add("alice", "sql", 1 + i, metadata=note) for i, note in enumerate(notes)]
        shop.restart_router()
        history = shop.get("alice", "GET /v1/adapters/sql")["history"]
        assert [each["version"] for each in history] == versions[:0:-1]
        assert [each["metadata"] for each in history] == [json.loads(n) for n in notes[:0:-1]]
        assert {each["source"] for each in history} == {"upload"}
        times = [time.time(), *(each["created_at"] for each in history), started_at]
        assert times == sorted(set(times), reverse=True)
        for version in versions[1:]:
            assert shop.version_of("alice", f"sql@{version[:7]}") == version
        assert "not a kept version" in shop.ask("alice", f"sql@{versions[0]}").text


@pytest.mark.slow
def test_only_what_has_left_the_history_is_collected(open_shop, tmp_path):
    with open_shop(keep_versions=3, garbage_age_s=0.3) as shop:
        versions = [shop.add("alice", "sql", number) for number in range(1, 6)]
        folder = tmp_path / "state/versions"
        wait_for(lambda: {path.name for path in folder.iterdir()} == set(versions[2:]), 20)


def test_a_rollback_goes_to_any_kept_version_and_a_plain_one_undoes_it(shop):
    def roll_back(body=None):
        shop.get("alice", "POST /v1/adapters/back/rollback", body)
        return shop.version_of("alice", "back")

    first = shop.add("alice", "back", 1, metadata='{"good": true}')
    assert "no previous" in shop.call("alice", "POST /v1/adapters/back/rollback").text
    second, third = shop.add("alice", "back", 2), shop.add("alice", "back", 3)
    assert roll_back({"version": first[:8]}) == first
    assert shop.get("alice", "GET /v1/adapters/back")["metadata"] == {"good": True}
    assert roll_back({"version": first}) == first  # so a retry is harmless
    assert list_history(shop, "alice", "back") == [third, second, first]
    assert [roll_back(), roll_back()] == [third, first]
    # The oldest is what serves, so it outlasts a newer one.
    fourth = shop.add("alice", "back", 4)
    assert list_history(shop, "alice", "back") == [fourth, third, first]
    for digits, cause in ((second, "not a kept"), (first[:3], "too short"), ("", "too short")):
        refusal = shop.call("alice", "POST /v1/adapters/back/rollback", {"version": digits})
        assert refusal.status_code == 404 and cause in refusal.text
    assert shop.version_of("alice", "back") == fourth


def test_the_same_files_again_are_one_entry_that_keeps_its_metadata(shop):
    first, second = (
        shop.add("alice", "again", 1, metadata='{"a": 1}'),
        shop.add("alice", "again", 2),
    )
    shop.add("alice", "again", 1)
    history = shop.get("alice", "GET /v1/adapters/again")["history"]
    assert [(e["version"], e["metadata"]) for e in history] == [(first, {"a": 1}), (second, {})]


@pytest.mark.parametrize(
    "metadata",
    ["[1]", "a=1", '{"a": NaN}', json.dumps({"a": "x" * 5000}), '{"a":' * 20 + "1" + "}" * 20],
)
def test_bad_metadata_is_refused(shop, metadata):
    refusal = shop.upload("alice", "noted", 1, metadata=metadata)
    assert refusal.status_code == 400 and "metadata" in refusal.text


@pytest.mark.slow
def test_an_export_has_the_very_files_and_peft_loads_it(shop, zoo, tmp_path):
    old = shop.add("alice", "a/b", 3)
    shop.add("alice", "a/b", 4)
    assert old in shop.command("alice", "adapters", "export", f"a/b@{old[:7]}", tmp_path / "old")
    exported = {path.name: path.read_bytes() for path in (tmp_path / "old").iterdir()}
    assert WEIGHTS in exported and exported.items() <= adapter_files(3).items()
    with pytest.raises(LoramuxError, match="not empty"):
        shop.command("alice", "adapters", "export", "a/b", tmp_path / "old")

    def load_delta(folder):
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)
        layers = [each for each in model.modules() if hasattr(each, "get_delta_weight")]
        return torch.cat([each.get_delta_weight("default").flatten() for each in layers])

    base, twice = zoo.base("llama"), [{"adapter": f"a/b@{old}", "weight": 2}]
    shop.get("alice", "POST /v1/adapters", {"name": "twice", "compose": twice})
    shop.command("root", "adapters", "export", "twice", tmp_path / "twice", "--tenant", "alice")
    delta = load_delta(tmp_path / "old")
    assert delta.abs().max() > 0
    torch.testing.assert_close(load_delta(tmp_path / "twice"), 2 * delta)


def test_a_tenant_cannot_export_a_shared_adapters_weights(shop):
    shop.add("root", "common", 5)
    shop.get("bob", "POST /v1/adapters", {"name": "copy", "compose": [{"adapter": "common"}]})
    statuses = [shop.call("bob", f"GET /v1/exports/{n}").status_code for n in ("common", "copy")]
    assert statuses == [403, 403] and shop.call("root", "GET /v1/exports/common").is_success


def test_a_damaged_version_is_not_exported(shop):
    version = shop.add("alice", "hurt", 77)
    flip(Path(shop.settings.state_dir, "versions", version, WEIGHTS))
    refusal = shop.call("alice", "GET /v1/exports/hurt")
    assert refusal.status_code == 503 and WEIGHTS in refusal.text


@pytest.mark.slow
def test_history_from_the_command_line(shop, zoo):
    def adapters(*words):
        return shop.command("root", "adapters", *words, "--tenant", "bob")

    adapters("add", "typed", zoo["rank_1"].adapter, "--metadata", "run=[b]7=8")
    adapters("add", "typed", zoo["rank_3"].adapter)
    _, first = json.loads(adapters("history", "typed", "--json"))
    assert first["metadata"] == {"run": "[b]7=8"} and "[b]7=8" in adapters("history", "typed")
    adapters("rollback", "typed", "--version", first["version"][:12])
    assert shop.version_of("bob", "typed") == first["version"]
    assert "base 25%" in adapters("split", "typed", f"typed@{first['version']}=3", "base=1")
    assert "base 25%" in adapters("list")
