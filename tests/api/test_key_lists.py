"""Lists of keys as people write them: exactly the keys that were meant, or the line that is not."""

import pytest

from loramux.api.config_keys import ConfigKeys, digest_key
from loramux.api.key_lists import read_keys
from loramux.config import Settings, TenantSettings
from loramux.errors import SettingsError


@pytest.fixture(params=["keys_file", "keys_env"])
def tenant_with(request, tmp_path, monkeypatch):
    def make(text):
        (tmp_path / "keys").write_bytes(text.encode())
        monkeypatch.setenv("SEARCH_KEYS", text)
        sources = {"keys_file": tmp_path / "keys", "keys_env": "SEARCH_KEYS"}
        return TenantSettings(**{request.param: sources[request.param]})

    return make


def test_a_comment_lets_nobody_in(tenant_with):
    tenant = tenant_with("# search team\n#sk-revoked\nsk-one  # bob\n")
    keys = ConfigKeys(Settings.parse({"tenants": {"search": tenant}}))
    assert keys.tenants == {digest_key("sk-one"): "search"}


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("sk-1\r\n\r\n  sk-2\t\r\n", ["sk-1", "sk-2"]),
        ("  # it's Bob's, since May\nsk-1\t#bob, \"eve\"", ["sk-1"]),
        ("\"sk-1\"\n'sk-2'  # bob", ["sk-1", "sk-2"]),
        ('"two words"\n"#1"', ["two words", "#1"]),
        (
            "a+/b9==\np@ss#w0rd!\nid:secret\nit's\\",
            ["a+/b9==", "p@ss#w0rd!", "id:secret", "it's\\"],
        ),
    ],
)
def test_keys_are_read_as_meant(tenant_with, text, keys):
    assert list(read_keys("search", tenant_with(text))) == keys


@pytest.mark.parametrize(
    "line",
    [
        "Keys of sk-2's team",
        "sk-2 bob",
        "sk-2\tbob",
        "sk-2;bob",
        "bob: sk-2",
        "- sk-2",
        "Bearer sk-2",
        "API_KEY=sk-2",
        "; sk-2",
        "//sk-2",
        '"sk-2',
        "sk-2'",
        '["sk-2"]',
        "“sk-2”",
        "\ufeffsk-2",
        "[search]",
        "keys:",
        "api_key",
        "---",
    ],
)
def test_a_line_that_may_not_be_a_key_is_refused_by_its_number(tenant_with, tmp_path, line):
    with pytest.raises(SettingsError, match="'search': line 2 of") as raised:
        list(read_keys("search", tenant_with(f"sk-1\n{line}\n")))
    assert "sk-2" not in str(raised.value).replace(str(tmp_path), "")


@pytest.mark.parametrize("text", ["a,b", " a , b ,", '"a,b"', "'a', \"b\"  # two", "a,\nb"])
def test_commas_part_the_keys_of_a_variable(monkeypatch, text):
    monkeypatch.setenv("SEARCH_KEYS", text)
    assert list(read_keys("search", TenantSettings(keys_env="SEARCH_KEYS"))) == ["a", "b"]


@pytest.mark.parametrize("text", ["sk-1,bob", "sk-1,", '"sk-1","bob"'])
def test_a_comma_in_a_file_is_refused_since_a_name_may_follow_it(tmp_path, text):
    (tmp_path / "keys").write_text(text)
    with pytest.raises(SettingsError, match=r"line 1 of .* is not one key"):
        list(read_keys("search", TenantSettings(keys_file=tmp_path / "keys")))
