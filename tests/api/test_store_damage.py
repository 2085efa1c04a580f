"""What clients see of a damaged store: a 503 for its own names, until they are mended."""

import shutil
from pathlib import Path

import pytest

from tests.adapters.test_damage import cut, flip
from tests.api.checks import answers_like
from tests.api.server import Server, wait_for
from tests.zoo.edits import CONFIG, WEIGHTS

CASES = {"uploaded": "rank_1", "folder": "rank_3", "configured": "rank_7", "sound": "only_v_proj"}


def upload(server, name, entry, **options):
    files = [("files", (path.name, path.read_bytes())) for path in entry.adapter.iterdir()]
    reply = server.http.post("/v1/adapters", data={"name": name}, files=files, **options)
    return reply.raise_for_status().json()


def ask(server, name, fields=None, **options):
    body = {"model": name, "prompt": [5], "max_tokens": 1, **(fields or {})}
    return server.http.post("/v1/completions", json=body, **options)


def errors(server):
    return {row["name"]: row["error"] for row in server.http.get("/v1/adapters").json()["data"]}


def manifest_of(state_dir, name):
    (path,) = (path for path in state_dir.glob("names/*") if f'"name":"{name}"' in path.read_text())
    return path


def restart_router(server):
    server.kill_router()
    server.start_router()


@pytest.fixture
def stocked(zoo, tmp_path):
    """A server with one name of each kind, none of which an engine has read yet."""
    shutil.copytree(zoo[CASES["folder"]].adapter, tmp_path / "adapters/folder")
    settings = {
        "adapter_dirs": [tmp_path / "adapters"],
        "adapters": {"configured": zoo[CASES["configured"]].adapter},
    }
    with Server(zoo.base("llama"), tmp_path / "state", **settings) as server:
        for name in ("uploaded", "sound"):
            upload(server, name, zoo[CASES[name]])
        server.http.get("/v1/adapters/folder").raise_for_status()
        yield server


def assert_only_the_upload_fails(server, zoo, cause):
    for name in ("folder", "configured", "sound"):
        assert answers_like(server.client, name, zoo[CASES[name]])
    for stream in (False, True):
        refusal = ask(server, "uploaded", {"stream": stream})
        assert refusal.status_code == 503 and "store is damaged" in refusal.text
        assert cause in refusal.text
    assert [name for name, error in errors(server).items() if error] == ["uploaded"]
    upload(server, "uploaded", zoo[CASES["uploaded"]])
    assert answers_like(server.client, "uploaded", zoo[CASES["uploaded"]])
    assert not any(errors(server).values())


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda folder: flip(folder / WEIGHTS), WEIGHTS),
        (lambda folder: flip(folder / CONFIG, (folder / CONFIG).read_text().index("16")), CONFIG),
        (shutil.rmtree, "missing"),
    ],
    ids=["weights", "config", "folder"],
)
def test_a_damaged_version_heals_from_its_source_or_waits_for_an_upload(
    stocked, zoo, tmp_path, harm, cause
):
    for name in ("uploaded", "folder", "configured"):
        harm(
            tmp_path / "state/versions" / stocked.http.get(f"/v1/adapters/{name}").json()["version"]
        )
    assert_only_the_upload_fails(stocked, zoo, cause)


@pytest.mark.parametrize("harm", [cut, lambda path: flip(path, 70), Path.unlink])
def test_a_damaged_manifest_heals_from_its_source_or_waits_for_an_upload(
    stocked, zoo, tmp_path, harm
):
    upload(stocked, "unwanted", zoo["rank_1"])
    names = ("uploaded", "folder", "configured", "unwanted")
    for path in [manifest_of(tmp_path / "state", name) for name in names]:
        harm(path)
    restart_router(stocked)
    stocked.http.delete("/v1/adapters/unwanted").raise_for_status()
    assert ask(stocked, "unwanted").status_code == 404
    assert_only_the_upload_fails(stocked, zoo, "manifest")


def test_neither_the_ingress_nor_a_grammar_reads_a_damaged_tokenizer(stocked, zoo, tmp_path):
    entry, constrained = zoo["trainer_checkpoint"], {"response_format": {"type": "json_object"}}
    folder = tmp_path / "state/versions" / upload(stocked, "chat", entry)["version"]
    for fields in ({}, constrained):  # by the second, the ingress has read the sound file
        flip(folder / "tokenizer.json")
        refusal = ask(stocked, "chat", fields)
        assert refusal.status_code == 503 and "tokenizer.json has changed" in refusal.text
        upload(stocked, "chat", entry)
        assert ask(stocked, "chat", fields).status_code == 200


def test_a_tenants_damage_neither_falls_to_the_shared_name_nor_blocks_its_uploads(zoo, tmp_path):
    tenants = {"acme": {"keys": ["acme-key"], "max_adapter_bytes": "10MB"}}
    key = {"headers": {"authorization": "Bearer acme-key"}}
    with Server(
        zoo.base("llama"), tmp_path, tenants=tenants, adapters={"sql": zoo["rank_1"].adapter}
    ) as server:
        shared = manifest_of(tmp_path, "sql")
        upload(server, "sql", zoo["rank_3"], **key)
        (own,) = set(tmp_path.glob("names/*")) - {shared}
        own.unlink()
        shutil.rmtree(
            tmp_path / "versions" / upload(server, "lost", zoo["rank_7"], **key)["version"]
        )
        restart_router(server)
        assert ask(server, "sql", **key).status_code == 503
        upload(server, "sql", zoo["rank_3"], **key)
        assert answers_like(server.client_for("acme-key"), "sql", zoo["rank_3"])


def test_a_name_stored_without_a_marker_gets_one_so_that_its_loss_shows(zoo, tmp_path):
    with Server(zoo.base("llama"), tmp_path) as server:
        upload(server, "sql", zoo["rank_1"])
        shutil.rmtree(tmp_path / "markers")
        restart_router(server)
        wait_for(lambda: [*tmp_path.glob("markers/*")])
        manifest_of(tmp_path, "sql").unlink()
        restart_router(server)
        assert "is missing" in ask(server, "sql").text
