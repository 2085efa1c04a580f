"""Settings as people write them: they mean what they say, or the error names the cause."""

import traceback
from pathlib import Path

import pytest

from loramux.api.config_keys import ConfigKeys
from loramux.config import Settings
from loramux.errors import SettingsError
from loramux_serve.config_file import read_config

TEXT = """\
dtype: BF16  # as on the model's card
pool_bytes: 8 GiB
served_name: modèle
state_dir: ~/state
adapter_dirs:
  - ~/adapters
adapters:
  sql: ~/sql
  json: s3://bucket//json/
"""


def read(tmp_path, content):
    (tmp_path / "config.yaml").write_bytes(content)
    return Settings.parse(read_config(tmp_path / "config.yaml"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_is_read_however_it_was_saved(tmp_path, encoding, newline):
    settings, home = read(tmp_path, TEXT.replace("\n", newline).encode(encoding)), Path.home()
    assert (settings.dtype, settings.pool_bytes) == ("bfloat16", 8 * 2**30)
    assert (settings.served_name, settings.state_dir) == ("modèle", f"{home}/state")
    assert settings.adapter_dirs == [home / "adapters"]
    assert settings.adapters == {"sql": f"{home}/sql", "json": "s3://bucket//json/"}


@pytest.mark.parametrize(
    ("size", "num_bytes"),
    [
        ("1.5GiB", 3 * 2**29),
        ("8 gb", 8 * 10**9),
        ("512M", 512 * 10**6),
        (4096, 4096),
        (1e9, 10**9),
        ("64Mi", 64 * 2**20),
        ("1.5Gi", 3 * 2**29),
        ("2 Ti", 2**41),
        ("512Ki", 2**19),
        ("+1Gi", 2**30),
        (".5Gi", 2**29),
        ("5.Mi", 5 * 2**20),
        ("129e6", 129 * 10**6),
        ("1.5E+9", 15 * 10**8),
        ("100k", 10**5),
        ("1E", 10**18),
        ("1Ei", 2**60),
    ],
)
def test_a_size_is_read_in_its_unit(size, num_bytes):
    assert Settings.parse({"pool_bytes": size}).pool_bytes == num_bytes


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"# model: acme/base\n", "is empty"),
        (b"replicas: 2\nport: 1\nreplicas: 3", "line 3 sets 'replicas' again"),
        (b"tenants:\n  a: {keys: [x]}\n  a: {keys: [y]}", "line 3 sets 'a' again"),
        (b"tenants:\n  # a: {keys: [x]}", "tenants: it has no entries"),
        (b"tenants: {a: {key: [x]}}", "did you mean 'keys'"),
        (b"served_name: mod\xe8le", "utf-8|invalid continuation byte"),
        (b"port: 1\nrevision: 2024-13-45", "line 2 .* timestamp.*quotes"),
        (b"pool_bytes: 1,024 MiB", "'1,024 MiB' is not a size"),
        (b"pool_bytes: 1,5 GiB", "is not a size"),
        (b"pool_bytes: 8 000 MiB", "is not a size"),
        (b"pool_bytes: 80%", "is not a size"),
        (b"pool_bytes: 0.9", "is not a size"),
        (b"pool_bytes: '1.5'", "is not a size"),
        (b"pool_bytes: true", "is not a size"),
        (b"pool_bytes: 8 gigs", "gigs"),
        (b"drain_timeout_s: .inf", "drain_timeout_s.*finite"),
        (b"adapter_dirs: ['']", "adapter_dirs.*blank"),
        (b"allowed_sources: ['']", "allowed_sources.*blank"),
        (b"adapter_dirs: [~adapters]", "adapter_dirs.*unknown user"),
        (b"state_dir: ~state", "state_dir.*unknown user"),
        (b"model: ~models/llama", "model.*unknown user"),
    ],
)
def test_a_mistake_is_named_and_never_guessed_at(tmp_path, content, cause):
    with pytest.raises(SettingsError, match=cause):
        read(tmp_path, content)


def test_a_list_or_mapping_whose_entries_are_commented_out_is_empty(tmp_path):
    text = b"""
logging_config:
  # log_level: DEBUG
applications:
  - import_path: loramux_serve:build_app
    runtime_env:
      # pip: [s3fs]
    args:
      adapters:
        # sql: ~/sql
      adapter_dirs:
        # - ~/adapters
      allowed_sources:
      tenants:
        search:
          keys_env: SEARCH_KEYS
          keys:
            # - old
          allowed_sources:
"""
    assert read(tmp_path, text) == Settings.parse(
        {"tenants": {"search": {"keys_env": "SEARCH_KEYS"}}}
    )


SECRET = "sk-Zq81xW"


@pytest.mark.parametrize(
    ("tenant", "cause"),
    [
        ("keys: [KEY", "line 3"),
        ("keys: ['KEY]", "line 3"),
        ("keys: KEY: x", "line 3"),
        ("keys: [KEY]]", "line 3"),
        ("keys:\t[KEY]", "line 3"),
        ("keys: [@KEY]", "line 3"),
        ("keys: [*KEY]", "alias.*line 3"),
        ("keys: [!KEY ]", "tag.*line 3"),
        ("keys: [!KEY!x ]", "tag.*line 3"),
        ("keys: [&KEY a, &KEY b]", "anchor.*line 3"),
        ('keys: ["KEY\\q"]', "escape.*line 3"),
        ("keys: [!!int KEY]", "line 3"),
        ("keys: [!!bool KEY]", "line 3"),
        ("keys: [!!python/name:KEY ]", "line 3"),
        ("keys: {KEY, KEY}", "line 3"),
        ("keys: KEY", "keys.*list"),
        ("keys: {KEY}", "keys.*list"),
        ("keys: [{KEY: bob}]", "keys.0"),
        ("keys: [“KEY”]", "key 1"),
        ("{keys: [a], KEY}", "'a' has an unknown setting"),
        ("{keys:KEY}", "'a' has an unknown setting"),
        ("KEY: bob", "'a' has an unknown setting"),
        ("keys: [a]\n  KEY: bob", "entry 2"),
        ("keys_env: KEY", "'a'.*keys_env"),
        ("keys_file: KEY", "'a'.*keys_file"),
        ("keys_file: ~KEY", "keys_file"),
    ],
)
def test_no_mistake_in_a_config_prints_a_key(tmp_path, tenant, cause):
    text = f"tenants:\n  a:\n    {tenant}\n".replace("KEY", SECRET)
    with pytest.raises(SettingsError, match=cause) as raised:
        ConfigKeys(read(tmp_path, text.encode()))
    printed = "".join(traceback.format_exception(raised.value)) + str(raised.value.param)
    assert SECRET[3:].lower() not in printed.lower()
