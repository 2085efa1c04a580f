import shutil
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import openai
import pytest
from safetensors.torch import load_file, save_file

from loramux.adapters.registry import folders
from loramux.adapters.store.store import AdapterStore
from tests.api.checks import Stream, answers_like, complete
from tests.api.server import Server, wait_for

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def pair(zoo):
    return zoo.matching("llama")[0], zoo["rank_3"]


def add(server, name, entry, **fields):
    body = {"name": name, "source": str(entry.adapter), **fields}
    return server.http.post("/v1/adapters", json=body).raise_for_status().json()


def test_a_swap_spares_running_requests_and_can_be_rolled_back(server, pair):
    old, new = pair
    first = add(server, "team/sql", old)["version"]
    prompt, client = old.prompts[2], server.client_for("none", strict=False)
    server.allow_steps(3)
    running = Stream(client, "team/sql", prompt.token_ids, 8).read(3)
    second = add(server, "team/sql", new)
    server.allow_steps()

    assert running.read().token_ids == prompt.reference.token_ids
    assert running.versions == {first} == {second["previous_version"]}
    assert answers_like(server.client, "team/sql", new)
    assert answers_like(server.client, "base:team/sql", new)
    assert answers_like(server.client, f"team/sql@{first}", old)
    after_swap = complete(server.client, "team/sql", prompt.token_ids)
    assert after_swap.usage.prompt_tokens_details.cached_tokens == 0

    assert server.http.post("/v1/adapters/team/sql/rollback").json()["version"] == first
    assert answers_like(server.client, "team/sql", old)


def test_a_refused_swap_and_a_dry_run_leave_the_name_alone(server, zoo, pair):
    version = add(server, "steady", pair[0])["version"]
    bad = next(entry for entry in zoo if entry.case.refusal)
    body = {"name": "steady", "source": str(bad.adapter)}
    assert server.http.post("/v1/adapters", json=body).status_code == 400
    assert add(server, "steady", pair[1], dry_run=True)["summary"]["lora_ranks"] == [3]
    assert server.http.get("/v1/adapters/steady").json()["version"] == version


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("added_tokens.json", '{"<new>": 300}', "lack a tokenizer.json"),
        ("tokenizer_config.json", '{"chat_template": [3]}', "tokenizer files"),
        ("generation_config.json", '{"eos_token_id": 300}', "stop token 300"),
        ("generation_config.json", '{"eos_token_id": 3,}', "generation_config.json: "),
        ("chat_template.jinja", "\n", "chat_template.jinja: it is empty"),
    ],
)
def test_side_files_that_would_fail_every_request_do_not_move_the_name(
    server, pair, dry_run, file, text, cause
):
    add(server, "steady", pair[0])
    files = [("files", (path.name, path.read_bytes())) for path in pair[1].adapter.iterdir()]
    files.append(("files", (file, text.encode())))
    fields = {"name": "steady", "dry_run": dry_run}
    refusal = server.http.post("/v1/adapters", data=fields, files=files)
    assert refusal.status_code == 400 and cause in refusal.text
    assert answers_like(server.client, "steady", pair[0])


@pytest.mark.parametrize("name", ["<b>é 🙂</b>", "a%20b?c#d", "base:rank_3", "x/rollback"])
def test_any_printable_name_is_listed_selected_and_removed(server, pair, name):
    add(server, name, pair[0])
    assert name in [model.id for model in server.client.models.list()]
    assert server.client.models.retrieve(name).id == name
    assert answers_like(server.client, name, pair[0])
    path = f"/v1/adapters/{quote(name, safe='')}"
    assert server.http.delete(path).json() == {"name": name, "deleted": True}
    assert server.http.get(path).status_code == server.http.delete(path).status_code == 404


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"name": "a@b", "source": "rank_3"}, 400),
        ({"name": "base", "source": "rank_3"}, 400),
        ({"name": "base", "source": "rank_3", "dry_run": True}, 400),
        ({"name": "a"}, 400),
        ({"name": "a", "source": "/etc"}, 403),
        ({"name": "a", "source": "s3://bucket/a"}, 403),
        ({"name": "a", "compose": [{"adapter": "nobody"}]}, 404),
    ],
)
def test_a_bad_registration_gets_its_status(server, body, status):
    assert server.http.post("/v1/adapters", json=body).status_code == status


def test_a_composition_is_the_weighted_sum(server, pair):
    terms = [(pair[0].name, 0.25), (pair[1].name, 0.0), (pair[0].name, 0.75)]
    body = {"name": "sum", "compose": [{"adapter": a, "weight": w} for a, w in terms]}
    server.http.post("/v1/adapters", json=body).raise_for_status()
    assert answers_like(server.client, "sum", pair[0])


def test_pages_cover_every_name_once(server):
    names, page = [], {"has_more": True}
    while page["has_more"]:
        query = {"limit": 7, "after": names[-1] if names else ""}
        page = server.http.get("/v1/adapters", params=query).json()
        names += [adapter["name"] for adapter in page["data"]]
    assert ["base", *names] == [model.id for model in server.client.models.list()]
    found = server.http.get("/v1/adapters", params={"search": "RANK_3"}).json()["data"]
    assert [adapter["name"] for adapter in found] == ["rank_3"]


def test_a_vanished_version_does_not_hide_the_other_names(zoo, pair, tmp_path):
    with Server(pair[0].base, tmp_path, allowed_sources=[str(zoo.folder)]) as server:
        add(server, "sound", pair[0])
        shutil.rmtree(tmp_path / "versions" / add(server, "vanished", pair[1])["version"])
        listed = server.http.get("/v1/adapters").raise_for_status().json()["data"]
        assert {each["name"]: bool(each["summary"]) for each in listed} == {
            "sound": True,
            "vanished": False,
        }


def test_removal_lets_requests_finish_and_then_frees_pool_ram_and_disk(zoo, pair, tmp_path):
    entry, dirs = pair[0], [zoo.folder / "adapters"]
    with Server(
        entry.base, tmp_path, garbage_age_s=0.6, allowed_sources=list(map(str, dirs))
    ) as server:
        folder = tmp_path / "versions" / add(server, "brief", entry)["version"]
        decoy = tmp_path / "versions" / add(server, "decoy", pair[1])["version"]
        server.allow_steps(2)
        client = server.client_for("none", strict=False)
        running = Stream(client, "brief", entry.prompts[2].token_ids, 8).read(2)
        for name in ("brief", "decoy"):
            server.http.delete(f"/v1/adapters/{name}").raise_for_status()
        with pytest.raises(openai.NotFoundError):
            complete(server.client, "brief", [5])
        wait_for(lambda: not decoy.exists())
        assert (folder / WEIGHTS).exists()

        server.allow_steps()
        assert running.read().token_ids == entry.prompts[2].reference.token_ids
        wait_for(lambda: not folder.exists())

        def replica():
            return server.status()["replicas"][0]

        wait_for(lambda: replica()["pages"]["free"] == replica()["num_pages"])
        wait_for(lambda: replica()["host_cache_bytes"] == 0)


def test_a_pin_makes_an_adapter_resident_within_a_budget(zoo, pair, tmp_path):
    small, sources = pair[1], [str(zoo.folder)]
    large = max(
        zoo.matching("llama"), key=lambda e: sum(f.stat().st_size for f in e.adapter.iterdir())
    )
    with Server(small.base, tmp_path, pool_bytes="600KiB", allowed_sources=sources) as server:
        add(server, "small", small, pinned=True)
        wait_for(
            lambda: server.http.get("/v1/adapters/small").json()["resident"] == {"replica0": "pool"}
        )
        body = {"name": "large", "source": str(large.adapter), "pinned": True}
        refusal = server.http.post("/v1/adapters", json=body)
        assert refusal.status_code == 400 and "half of the pool" in refusal.text


def test_a_folder_is_stored_once_and_followed_through_a_rewrite(
    pair, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(folders, "POLL_S", 0.05)
    monkeypatch.setattr(folders, "PATIENCE_S", 0.5)
    puts, put = [], AdapterStore.put
    monkeypatch.setattr(AdapterStore, "put", lambda *a: puts.append(a) or put(*a))
    old, new = pair
    folder = shutil.copytree(old.adapter, tmp_path / "adapters" / "runs" / "a")
    with Server(old.base, tmp_path / "state", adapter_dirs=[tmp_path / "adapters"]) as server:
        with ThreadPoolExecutor(16) as pool:
            assert all(pool.map(lambda _: answers_like(server.client, "runs/a", old), range(16)))
        assert len(puts) == 1
        wait_for(lambda: server.status()["replicas"][0]["counters"]["adapter_reads"] == 1)

        (folder / WEIGHTS).write_bytes((new.adapter / WEIGHTS).read_bytes()[:2000])
        wait_for(lambda: "last good version" in caplog.text)
        assert answers_like(server.client, "runs/a", old)
        shutil.copytree(new.adapter, folder, dirs_exist_ok=True)
        wait_for(lambda: answers_like(server.client, "runs/a", new))

        # A change while nobody watches is noticed before the first answer.
        server.kill_router()
        shutil.copytree(old.adapter, folder, dirs_exist_ok=True)
        server.start_router()
        assert answers_like(server.client, "runs/a", old)


def test_a_restart_keeps_a_swap_until_the_configured_source_changes(zoo, pair, tmp_path):
    old, new = pair
    source = shutil.copytree(old.adapter, tmp_path / "source")
    settings = {"adapters": {"sql": source}, "allowed_sources": [str(zoo.folder)]}
    with Server(old.base, tmp_path / "state", **settings) as server:

        def restart():
            server.kill_router()
            server.start_router()
            return server.http.get("/v1/adapters/sql").json()["version"]

        assert answers_like(server.client, "sql", old)
        swapped = add(server, "sql", new)["version"]
        assert restart() == swapped
        save_file({k: 2 * v for k, v in load_file(source / WEIGHTS).items()}, source / WEIGHTS)
        assert (changed := restart()) != swapped
        shutil.rmtree(source)
        assert restart() == changed
