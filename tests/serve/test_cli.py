"""The commands against a server in this process, and what `serve` settles before Ray starts."""

import json
import os
import shutil
import socket

import pytest
from typer.testing import CliRunner

from loramux.config import Settings
from loramux.demo import DEMO_ADAPTERS
from loramux.errors import AdapterError, LoramuxError, SettingsError
from loramux_serve import placement
from loramux_serve.cli import app, serve
from loramux_serve.defaults import complete
from tests.api.checks import answers_like
from tests.api.scripted import saying
from tests.api.server import Server
from tests.api.test_chat import chat
from tests.api.test_profile import count_events, keeping_busy
from tests.serve.cluster import ROOT
from tests.zoo.edits import set_config


def run(*words, url=None, typed=None):
    arguments = [*map(str, words), *(["--url", url] if url else [])]
    result = CliRunner().invoke(app, arguments, input=typed, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_an_adapters_life_from_the_command_line(server, zoo):
    def adapters(*words):
        return run("adapters", *words, url=server.url)

    name, first, second = "[b]/..", zoo.matching("llama")[0], zoo["rank_3"]
    version = json.loads(adapters("add", name, first.adapter, "--json"))["version"]
    adapters("add", name, second.adapter, "--no-upload", "--pin")
    assert answers_like(server.client, name, second)
    assert version in adapters("rollback", name)
    assert json.loads(adapters("show", name, "--json"))["pinned"] is True
    assert name in adapters("list", "--search", "[b]")
    adapters("add", "sum", "--compose", f"{name}=0.5", "--compose", f"{name}@{version}=0.5")
    assert answers_like(server.client, "sum", first)
    adapters("remove", name)
    with pytest.raises(LoramuxError, match="No adapter is named"):
        adapters("show", name)


def test_check_needs_no_server(zoo):
    good, bad = zoo["rank_3"], next(entry for entry in zoo if entry.case.refusal)
    assert "served exactly" in run("adapters", "check", good.adapter, "--model", good.base)
    with pytest.raises(AdapterError, match=f"(?i){bad.case.refusal}"):
        run("adapters", "check", bad.adapter, "--model", bad.base)


def test_check_does_not_call_an_adapter_with_a_warning_exact(zoo, tmp_path):
    folder = shutil.copytree(zoo["rank_3"].adapter, tmp_path / "adapter")
    set_config(lora_alpha=0)(folder)
    verdict = run("adapters", "check", folder, "--model", zoo.base("llama")).splitlines()[0]
    assert "lora_alpha" in verdict and "exactly" not in verdict


def test_an_admin_lists_and_removes_a_tenants_adapter(zoo, tmp_path):
    tenants = {"ops": {"keys": ["ops-key"], "admin": True}, "acme": {"keys": ["acme-key"]}}
    with Server(zoo.base("llama"), tmp_path, tenants=tenants) as server:

        def adapters(*words, key="ops-key"):
            return run("adapters", *words, "--api-key", key, url=server.url)

        adapters("add", "sql", zoo["rank_1"].adapter, key="acme-key")
        assert "sql" in adapters("list", "--tenant", "acme") and "sql" not in adapters("list")
        adapters("remove", "sql", "--tenant", "acme")
        assert "sql" not in adapters("list", key="acme-key")


def test_chat_prints_what_the_api_answers(server):
    expected = chat(server.client, "rank_3").choices[0].message.content
    flags = ["-m", "rank_3", "--temperature", 0, "--max-tokens", 12]
    assert run("chat", *flags, url=server.url, typed="héllo\n") == f"{expected}\n"


def test_chat_shows_a_models_reasoning_apart_from_its_answer(scripted):
    saying(scripted, "<think>Hm.</think>Yes")
    result = CliRunner().invoke(app, ["chat", "Is it?", "-m", "qwen3", "--url", scripted.url])
    assert (result.stderr, result.stdout) == ("Hm.", "Yes\n")


def test_status_shows_the_replicas(server):
    assert "replica0" in run("status", url=server.url)


def test_profile_writes_a_trace_or_says_that_nothing_ran(server, tmp_path):
    with pytest.raises(LoramuxError, match="took no step"):
        run("profile", tmp_path / "idle.json", "--seconds", 0.1, url=server.url)
    with keeping_busy(server):
        run("profile", tmp_path / "trace.json", "--steps", 2, url=server.url)
    assert count_events((tmp_path / "trace.json").read_bytes())["Engine.step"] == 2
    assert not (tmp_path / "idle.json").exists()


def test_bench_counts_every_token_and_fails_on_a_failed_request(server):
    flags = ["-m", "rank_3", "--requests", 6, "--max-tokens", 8, "--rate", 200]
    result = json.loads(run("bench", *flags, "--vocab-size", 300, "--json", url=server.url))
    assert (result["output_tokens"], result["traffic"]) == (48, "uniform:1")
    assert 0 < result["first_token_s"]["p50"] <= result["first_token_s"]["p99"] < result["seconds"]
    with pytest.raises(LoramuxError, match="400"):
        run("bench", *flags, url=server.url)


@pytest.mark.parametrize(("workload", "num_tokens"), [("T", 12), ("R", 12), ("P", 12), ("C", 3)])
def test_bench_sends_a_named_workload(server, workload, num_tokens):
    flags = ["--workload", workload, "-m", "rank_3", "--requests", 3, "--max-tokens", 4]
    result = json.loads(run("bench", *flags, "--vocab-size", 300, "--json", url=server.url))
    assert (result["output_tokens"], result["traffic"]) == (num_tokens, workload)
    with pytest.raises(LoramuxError, match="has its own"):
        run("bench", *flags, "--rate", 5, url=server.url)


def test_flags_override_the_config(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(serve, "_start", lambda settings, _: seen.append(settings))
    config = tmp_path / "settings.yaml"
    config.write_bytes(b"\xef\xbb\xbfdtype: BF16\r\nreplicas: 2\r\nadapters: {a: x}\r\n")
    flags = ["--replicas", 3, "--pool-bytes", "8 GiB", "--no-prefix-cache", "--adapter", "b=y=z"]
    run("serve", "--config", config, *flags, "--adapter-dir", "/1", "--adapter-dir", "/2")
    (settings,) = seen
    assert (settings.dtype, settings.replicas, settings.pool_bytes) == ("bfloat16", 3, 8 * 2**30)
    assert (settings.prefix_cache, settings.adapters) == (False, {"a": "x", "b": "y=z"})
    assert list(map(str, settings.adapter_dirs)) == ["/1", "/2"]


def test_the_shipped_config_is_the_demo_and_a_model_of_ones_own_is_not():
    shipped = complete(serve.read_settings(ROOT / "serve_config.yaml", {}))
    own = complete(serve.read_settings(ROOT / "serve_config.yaml", {"model": "acme/model"}))
    assert (shipped.host, shipped.port) == ("127.0.0.1", 8000)
    assert shipped.adapters.keys() == DEMO_ADAPTERS.keys() and not own.adapters
    assert shipped.state_dir != own.state_dir


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("replica: 2", "did you mean 'replicas'"),
        ("{replicas: 3, max_replicas: 2}", "max_replicas"),
        ("host: 0.0.0.0", "allow-open-access"),
        ("[1]", "mapping"),
        ("a: [", "cannot be read"),
        ("applications: [{import_path: other:app}]", "import_path"),
        (
            "applications: [{import_path: 'loramux_serve:build_app', runtime_env: {}}]",
            "runtime_env",
        ),
    ],
)
def test_a_mistake_in_the_config_is_named_before_anything_starts(
    tmp_path, monkeypatch, text, cause
):
    monkeypatch.setattr(serve, "_connect", None)
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(SettingsError, match=cause):
        run("serve", "--config", tmp_path / "config.yaml")


def test_a_port_in_use_is_named(monkeypatch):
    monkeypatch.setattr(serve, "_connect", None)
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(SettingsError, match="listen"),
    ):
        run("serve", "--port", taken.getsockname()[1])


def plan(monkeypatch, num_gpus, **settings):
    monkeypatch.setattr(placement, "_count_gpus", lambda: num_gpus)
    return placement.plan_placement(Settings.parse({"tensor_parallel": 2, **settings}))


def test_each_shard_reserves_a_gpu_if_there_are_any(monkeypatch):
    def gpus(*arguments, **settings):
        return [each.get("GPU", 0) for each in plan(monkeypatch, *arguments, **settings).bundles]

    assert gpus(2) == gpus(0, device="cuda") == [0, 1, 1]
    assert gpus(0) == gpus(2, device="cpu") == gpus(1, device="cuda:0") == [0, 0, 0]
    with pytest.raises(SettingsError, match="needs 4 GPU"):
        gpus(3, replicas=2)


@pytest.mark.parametrize(
    ("own", "visible", "device"),
    [
        (("a", "5"), "5,2", "cuda:0"),
        (("a", "2"), "5,2", "cuda:1"),
        (("b", "GPU-8f"), "5,GPU-8f", "cuda:1"),
    ],
)
def test_a_shard_sees_its_replicas_gpus_on_its_node_and_uses_its_own(
    monkeypatch, own, visible, device
):
    gpus = [placement.Gpu(*each) for each in [("a", "5"), ("b", "5"), ("a", "2"), ("b", "GPU-8f")]]
    monkeypatch.setattr(placement, "assigned_gpu", lambda: placement.Gpu(*own))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", own[1])
    assert plan(monkeypatch, 8).claim_device(gpus) == device
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible


def test_a_key_or_a_url_that_cannot_work_is_named(server):
    with pytest.raises(LoramuxError, match="API key has characters"):
        run("status", "--api-key", "“key”", url=server.url)
    with pytest.raises(LoramuxError, match="not a model server's route"):
        run("status", url=f"{server.url}/?")
