"""Tenants and keys that come, change and go while the server runs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from loramux.api.config_keys import ConfigKeys, digest_key
from loramux.config import Settings
from loramux.errors import SettingsError
from tests.adapters.test_damage import flip
from tests.api.server import wait_for
from tests.operations.shop import TENANTS, read_log, write_adapter


def test_a_customer_is_added_outlives_a_restart_and_loses_its_key(open_shop, root):
    with open_shop(root) as shop:
        elsewhere, _ = shop.add_ingress()
        key = shop.new_tenant("acme", weight=2, max_adapter_bytes="1GiB")
        assert shop.ask(key, at=elsewhere).is_success  # with no wait
        version = shop.add(key, "sql", 1)
        spare = shop.get("root", "POST /v1/tenants/acme/keys", {"label": "spare"})

    with open_shop(root) as shop:
        elsewhere, _ = shop.add_ingress()
        assert shop.version_of(key, "sql", at=elsewhere) == version
        assert shop.call(key, "GET /v1/status").status_code == 403
        acme = shop.get("root", "GET /v1/tenants/acme")
        assert (acme["weight"], acme["max_adapter_bytes"], acme["num_adapters"]) == (2, 2**30, 1)
        assert [each["label"] for each in acme["keys"]] == ["", "spare"]
        shop.get("root", f"DELETE /v1/tenants/acme/keys/{acme['keys'][0]['id']}")
        assert shop.ask(key).status_code == 401
        wait_for(lambda: shop.ask(key, at=elsewhere).status_code == 401, 20)
        assert shop.ask(spare["key"], "sql", at=elsewhere).is_success


def test_no_key_is_stored_or_shown_again(shop):
    key = shop.new_tenant("hushed")
    files = [path for path in Path(shop.settings.state_dir).rglob("*") if path.is_file()]
    assert not [path for path in files if key[3:].encode() in path.read_bytes()]
    shown = shop.call("root", "GET /v1/tenants").text
    assert "hushed" in shown and "alice" in shown
    assert not [each for each in (key, digest_key(key), "alice-key") if each in shown]


def test_changed_terms_apply_at_once_and_the_keys_stay(shop):
    key = shop.new_tenant("growing", tokens_per_minute=2)
    assert shop.ask(key).is_success and shop.ask(key).status_code == 429
    shop.get("root", "PUT /v1/tenants/growing", {"tokens_per_minute": 1000, "weight": 4})
    assert shop.ask(key).is_success and shop.router._policy.queue._weights["growing"] == 4
    for is_admin in (True, False):
        shop.get("root", "PUT /v1/tenants/growing", {"admin": is_admin})
        assert shop.call(key, "GET /v1/tenants").is_success == is_admin


def test_a_configured_tenant_takes_keys_but_no_other_change(shop):
    key = shop.get("root", "POST /v1/tenants/alice/keys")["key"]
    assert shop.add("alice", "hers", 1) == shop.version_of(key, "hers")
    for route in ("PUT /v1/tenants/alice", "DELETE /v1/tenants/alice"):
        assert "in the settings" in shop.call("root", route, {}).text


@pytest.mark.slow
def test_the_keys_of_a_tenant_that_left_the_settings_stay_dead(open_shop):
    with open_shop() as shop:
        key = shop.get("root", "POST /v1/tenants/alice/keys")["key"]
    with open_shop(tenants={"root": TENANTS["root"]}) as shop:
        assert shop.ask(key).status_code == 401
        shop.new_tenant("alice")
        assert shop.ask(key).status_code == 401


def test_deleting_a_tenant_says_what_becomes_of_its_adapters(shop):
    old_key = shop.new_tenant("leaving")
    version = shop.add(old_key, "sql", 1)
    shop.split(old_key, "the split", {"sql": 1}).raise_for_status()
    gone = shop.get("root", "DELETE /v1/tenants/leaving")
    assert (gone["kept_adapters"], gone["deleted_adapters"]) == (["sql", "the split"], [])
    assert shop.call("root", "GET /v1/exports/sql?tenant=leaving").is_success
    assert "no longer exists" in shop.upload("root", "more", 1, "?tenant=leaving").text
    assert shop.version_of(shop.new_tenant("leaving"), "sql") == version
    assert shop.ask(old_key).status_code == 401
    gone = shop.get("root", "DELETE /v1/tenants/leaving?adapters=delete")
    assert (gone["kept_adapters"], gone["deleted_adapters"]) == ([], ["sql", "the split"])
    assert shop.ask(shop.new_tenant("leaving"), "sql").status_code == 404


def test_an_admin_acts_for_a_tenant_within_its_quota(shop):
    key, query = shop.new_tenant("helped"), "?tenant=helped"
    first, _ = (shop.add("root", "fixed", number, query) for number in (1, 2))
    assert shop.get("root", f"GET /v1/adapters/fixed{query}")["shared"] is False
    shop.get("root", f"POST /v1/adapters/fixed/rollback{query}")
    assert shop.version_of(key, "fixed") == first
    assert [shop.ask(who, "fixed").status_code for who in ("root", "bob")] == [404, 404]
    shop.get("root", "PUT /v1/tenants/helped", {"max_adapter_bytes": 10})
    assert shop.upload("root", "large", 3, query).status_code == 413
    assert shop.call(
        "root", f"POST /v1/unload_lora_adapter{query}", {"lora_name": "fixed"}
    ).is_success
    assert shop.ask(key, "fixed").status_code == 404
    assert "is an admin" in shop.upload("root", "lost", 1, "?tenant=root").text


def test_a_tenants_folders_are_its_own(open_shop, tmp_path):
    for number, folder in enumerate(["shared/sql", "private/a/sql", "private/b/only"], 1):
        write_adapter(tmp_path / folder, number)
    tenants = TENANTS | {"alice": TENANTS["alice"] | {"adapter_dirs": [tmp_path / "private/a"]}}
    settings = {"adapter_dirs": [tmp_path / "shared"], "allowed_sources": [str(tmp_path)]}
    with open_shop(tenants=tenants, **settings) as shop:
        key = shop.new_tenant("acme", adapter_dirs=[str(tmp_path / "private/b")])
        rows = shop.get(key, "GET /v1/adapters")["data"]
        assert [(row["name"], row["shared"]) for row in rows] == [("only", False), ("sql", True)]
        assert shop.version_of("alice", "sql") != shop.version_of("bob", "sql")
        assert shop.version_of(key, "only") and shop.ask("alice", "only").status_code == 404
        body = {"name": "copy", "source": str(tmp_path / "private/b/only")}
        statuses = [shop.call(who, "POST /v1/adapters", body).status_code for who in (key, "alice")]
        assert statuses == [200, 403]
        for terms, cause in [
            ({"adapter_dirs": [str(tmp_path / "shared/sub")]}, "serves to every tenant"),
            ({"allowed_sources": [str(tmp_path)]}, "state_dir lies under"),
            ({"allowed_sources": [str(tmp_path / "..")]}, "server's own allowed_sources"),
            ({"allowed_sources": ["hf://acme"]}, "server's own allowed_sources"),
        ]:
            refusal = shop.call("root", "PUT /v1/tenants/acme", terms)
            assert refusal.is_client_error and cause in refusal.text


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("PUT /v1/tenants/new", {"keys": ["sk-mine"]}, "Keys are made by"),
        ("PUT /v1/tenants/new", {"wieght": 2}, "did you mean 'weight'"),
        ("PUT /v1/tenants/new", {"weight": 0}, "weight"),
        ("PUT /v1/tenants/new", {"admin": True, "adapter_dirs": ["x"]}, "the shared ones"),
        ("PUT /v1/tenants/new?dry_run=true", {}, "dry_run"),
        ("PUT /v1/tenants/new%0A", {}, "printable"),
        ("PUT /v1/tenants/default", {}, "shared adapters"),
        ("POST /v1/tenants/new/keys", {}, "No tenant"),
        ("POST /v1/tenants/alice/keys", {"key": "sk-mine"}, "Unknown name"),
        ("DELETE /v1/tenants/new", None, "No tenant"),
        ("DELETE /v1/tenants/alice/keys/sk-mine", None, "no key with that id"),
    ],
)
def test_a_mistake_is_refused_and_changes_nothing(shop, route, body, cause):
    before = shop.get("root", "GET /v1/tenants")
    refusal = shop.call("root", route, body)
    assert refusal.is_client_error and cause in refusal.text and "sk-mine" not in refusal.text
    assert shop.get("root", "GET /v1/tenants") == before


def test_stored_tenants_and_an_open_server_never_meet(open_shop, tmp_path):
    with open_shop(tenants={}) as shop:
        assert "no API keys" in shop.call("root", "PUT /v1/tenants/acme", {}).text
    with open_shop() as shop:
        shop.new_tenant("acme")
        shop.kill_router()
        shop.settings = shop.settings.model_copy(update={"tenants": {}})
        with pytest.raises(SettingsError, match="would let anyone in"):
            shop.start_router()


@pytest.mark.slow
def test_a_damaged_tenant_is_locked_out_and_no_other(open_shop, tmp_path, caplog):
    with open_shop() as shop:
        hurt = shop.new_tenant("hurt")
        (path,) = (tmp_path / "state/tenants").iterdir()
        sound = shop.new_tenant("sound")
    flip(path, 12)
    with open_shop() as shop:
        assert [shop.ask(key).status_code for key in (hurt, sound)] == [401, 200]
        assert path.name in caplog.text and shop.ask(shop.new_tenant("hurt")).is_success


def test_a_keys_file_is_read_again_by_a_running_server(open_shop, tmp_path):
    (path := tmp_path / "keys").write_text("sk-old\n")
    with open_shop(tenants={"acme": {"keys_file": path}}) as shop:
        path.write_text("sk-new\n")
        wait_for(lambda: shop.ask("sk-new").is_success, 20)
        assert shop.ask("sk-old").status_code == 401


def test_a_keys_file_counts_only_once_it_is_whole_and_sound(tmp_path, caplog):
    def in_force(num_polls=2):
        for _ in range(num_polls):
            keys.reread_changed()
        return [
            key for key in ("sk-1", "sk-2", "sk-", "b") if keys.tenants.get(digest_key(key)) == "a"
        ]

    (path := tmp_path / "keys").write_text("sk-1\n")
    keys = ConfigKeys(Settings.parse({"tenants": {"a": {"keys_file": path}, "b": {"keys": ["b"]}}}))
    path.write_text("sk-")
    assert in_force(1) == ["sk-1"]
    path.write_bytes(b"\xef\xbb\xbfsk-2  # Bob\r\n")
    assert in_force() == ["sk-2"]
    for text, cause in (("Keys:\nsk-1", "line 1"), ("sk-1\nb", "share a key")):
        path.write_text(text)
        assert in_force(4) == ["sk-2"] and caplog.text.count(cause) == 1
    path.unlink()
    assert in_force() == ["sk-2"]
    path.write_text("# nobody\n")
    assert in_force() == [] and list(keys.tenants.values()) == ["b"]


@pytest.mark.slow
def test_the_command_line_starts_without_torch():
    program = "import sys, loramux_serve.cli; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_tenants_from_the_command_line(shop):
    def tenants(*words):
        return shop.command("root", "tenants", *words)

    tenants("set", "typed", "--tokens-per-minute", 500, "--max-adapter-bytes", "2MiB")
    changed = json.loads(tenants("set", "typed", "--tokens-per-minute", "none", "--json"))
    assert (changed["tokens_per_minute"], changed["max_adapter_bytes"]) == (None, 2**21)
    key = tenants("add-key", "typed", "--label", "[ci]").strip()
    shop.add(key, "sql", 1)
    (made,) = json.loads(tenants("show", "typed", "--json"))["keys"]
    assert "[ci]" in tenants("show", "typed") and "typed" in tenants("list")
    tenants("revoke-key", "typed", made["id"])
    assert shop.ask(key).status_code == 401
    assert "1 adapter(s) stay" in tenants("remove", "typed")


def test_the_audit_log_has_each_change_and_who_made_it(open_shop, tmp_path):
    write_adapter(tmp_path / "folders/found", 9)
    with open_shop(adapter_dirs=[tmp_path / "folders"]) as shop:
        key = shop.new_tenant("acme")
        (made,) = shop.get("root", "GET /v1/tenants/acme")["keys"]
        first, second = shop.add(key, "sql", 1), shop.add("root", "sql", 2, "?tenant=acme")
        shop.restart_router()
        shop.get(key, "POST /v1/adapters/sql/rollback")
        shop.split(key, "sql", {"found": 1}).raise_for_status()
        assert shop.call(key, "DELETE /v1/adapters/found").status_code == 403
        shop.get("root", f"DELETE /v1/tenants/acme/keys/{made['id']}")
        shop.get("root", "DELETE /v1/tenants/acme?adapters=delete")
    lines = read_log(tmp_path / "state", "audit")
    assert [(line["action"], line["by"], line["key_id"], line["tenant"]) for line in lines] == [
        ("tenant.put", "root", None, "acme"),
        ("key.create", "root", None, "acme"),
        ("adapter.add", "acme", made["id"], "acme"),
        ("adapter.add", "root", None, "acme"),
        ("adapter.rollback", "acme", made["id"], "acme"),
        ("adapter.add", None, None, "default"),
        ("adapter.split", "acme", made["id"], "acme"),
        ("key.revoke", "root", None, "acme"),
        ("adapter.remove", "root", None, "acme"),
        ("tenant.delete", "root", None, "acme"),
    ]
    assert (lines[3]["before"]["version"], lines[3]["after"]["version"]) == (first, second)
