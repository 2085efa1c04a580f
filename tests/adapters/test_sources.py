import hashlib
import importlib
import io
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save

from loramux import AdapterError, progress
from loramux.adapters import files, storage
from loramux.adapters.files import TOOL_TEMPLATE, list_adapter_files
from loramux.adapters.sources import hub as hub_source
from loramux.adapters.sources.folder import FolderSource
from loramux.adapters.sources.hub import HubSource
from loramux.adapters.sources.parse import parse_source
from loramux.adapters.sources.tensors import TensorSource
from loramux.adapters.sources.upload import UploadSource
from loramux.errors import UnavailableError
from tests.adapters.reference import assert_same_deltas, read
from tests.zoo import cached_zoo, edits, load_peft_model


def contents(name, prefix=""):
    folder = cached_zoo()[name].adapter
    return {prefix + path.name: path.read_bytes() for path in folder.iterdir()}


def version_of(store, name):
    return store.check(FolderSource(cached_zoo()[name].adapter)).version


def test_text_is_read_as_a_folder_unless_it_can_only_be_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "adapters").mkdir()
    for text in ("adapters/typo", "./acme/sql", "sql", "a/b/c"):
        assert parse_source(text) == FolderSource(tmp_path / text)
    assert parse_source("~/sql") == FolderSource(Path.home() / "sql")
    assert parse_source("acme/sql").label == "hf://acme/sql"
    url = "hf://acme/sql@refs/pr/3/runs/7"
    assert parse_source(url) == HubSource(url, "acme/sql", "refs/pr/3", PurePosixPath("runs/7"))
    for text in (
        "",
        "a\0",
        "ftp://acme/sql",
        "hf://acme",
        "hf://acme/sql/../other",
        "s3://",
        "hf://acme/sql@a%2F..%2Fb",
    ):
        with pytest.raises(AdapterError, match="is not"):
            parse_source(text)


def test_a_path_that_is_no_adapter_folder_is_explained(open_store, tmp_path):
    weights = cached_zoo()["rank_3"].adapter / edits.WEIGHTS
    for path, cause in (
        (tmp_path / "typo", "no such folder"),
        (weights, "it is a file"),
        (tmp_path / ("x" * 300), "cannot be read|no such folder"),
        (cached_zoo().base("llama"), "a whole model"),
    ):
        with pytest.raises(AdapterError, match=cause):
            open_store().put(parse_source(path))


def test_a_folder_that_changes_during_the_copy_is_refused(copy_of):
    source = FolderSource(copy_of("rank_3"))
    before = source.stamp_files()
    (source.folder / "trainer_state.json").write_text("{}")
    assert source.stamp_files() == before
    with pytest.raises(AdapterError, match="changed while they were copied"):
        for _, blocks in source.read_files():
            list(blocks)
            edits.set_config(lora_alpha=1234)(source.folder)
    assert source.stamp_files() != before


@pytest.mark.parametrize("prefix", ["", "sql/", "../../", "/etc/", "C:\\runs\\sql\\"])
def test_uploaded_files_are_the_same_version_as_their_folder(prefix, open_store):
    upload = contents("trainer_checkpoint", prefix) | contents("rank_1", f"{prefix}checkpoint-1/")
    upload[prefix + edits.WEIGHTS] = io.BytesIO(upload[prefix + edits.WEIGHTS])
    store = open_store()
    assert store.put(UploadSource(upload)).version == version_of(store, "trainer_checkpoint")


def test_an_upload_with_two_spellings_of_one_path_is_refused(open_store):
    with pytest.raises(AdapterError, match="the same path"):
        open_store().put(UploadSource(contents("rank_1") | contents("rank_3", "./")))


def test_an_upload_of_several_checkpoints_lists_them(open_store):
    upload = contents("rank_1", "run/step-10/") | contents("rank_3", "run/step-9/")
    with pytest.raises(AdapterError, match="run/step-9, run/step-10"):
        open_store().put(UploadSource(upload))


def test_tensors_from_a_trainer_are_served_like_its_files(open_store):
    from peft import get_peft_model_state_dict

    entry, store = cached_zoo()["patterns"], open_store()
    model = load_peft_model(entry.base, entry.adapter)
    trained = get_peft_model_state_dict(model, save_embedding_layers=False)
    stored = store.put(TensorSource(model.peft_config["default"], trained))
    location = store.ref(stored.version).location
    assert_same_deltas(read(entry.base, location), read(entry.base, entry.adapter))
    for config, state_dict in ((None, {}), ({"r": object()}, {}), ({}, {"key": [1.0]}), ({}, {})):
        with pytest.raises(AdapterError, match=r"is not a|no tensors"):
            store.put(TensorSource(config, state_dict))


def test_tensors_become_the_file_that_safetensors_writes():
    square, dtypes = torch.randn(6, 6), (torch.half, torch.double, torch.bfloat16, torch.float)
    tensors = {f"é{number}": square[number:].to(dtype) for number, dtype in enumerate(dtypes)}
    tensors |= {"b": square.T, "a": square[:, 0], "B": square[0, 0], "c": square[:1, :1].T}
    copies = {key: each.contiguous().clone() for key, each in tensors.items()}
    files = dict(TensorSource({}, tensors).read_files())
    assert b"".join(files[edits.WEIGHTS]) == save(copies, metadata={"format": "pt"})


def test_large_tensors_cross_blocks_whole_and_the_trainer_can_still_resize_them():
    tensors = {f"key{i}": torch.randn(size) for i, size in enumerate([3, 2**20 + 5, 2**19, 2**20])}
    files = dict(TensorSource({}, tensors).read_files())
    assert b"".join(files[edits.WEIGHTS]) == save(tensors, metadata={"format": "pt"})
    assert all(tensor.untyped_storage().resizable() for tensor in tensors.values())


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (torch.eye(2).to_sparse(), "whole, dense"),
        (torch.eye(2, device="meta"), "whole, dense"),
        (torch.eye(2).char(), "key is torch.int8"),
        (torch.ones(0, 4), "key is empty"),
    ],
)
def test_a_tensor_without_float_values_is_refused(open_store, tensor, cause):
    with pytest.raises(AdapterError, match=cause):
        open_store().put(TensorSource({"r": 2}, {"key": tensor}))


def test_tensors_keep_the_order_of_their_patterns(open_store):
    entry, store = cached_zoo()["only_v_proj"], open_store()
    config = {"r": 8, "alpha_pattern": {"v_proj": 24, ".*": 8}}
    stored = store.put(TensorSource(config, load_file(entry.adapter / edits.WEIGHTS)))
    deltas = read(entry.base, store.ref(stored.version).location).deltas
    assert {delta.scale for delta in deltas.values()} == {3.0}


def test_an_adapter_over_the_size_limit_is_refused(open_store, monkeypatch):
    monkeypatch.setattr(files, "MAX_WEIGHT_FILE_BYTES", 1000)
    folder = FolderSource(cached_zoo()["rank_3"].adapter)
    tensors = TensorSource({}, {"key": torch.ones(1000)})
    for source in (folder, UploadSource(contents("rank_3")), tensors):
        with pytest.raises(AdapterError, match="over the limit of 1,000 bytes"):
            open_store().put(source)


def test_s3_source(open_store, s3, bucket, monkeypatch):
    monkeypatch.setattr(storage, "_S3_BLOCK_BYTES", 30_000)
    s3.pipe(contents("trainer_checkpoint", f"{bucket}/run/checkpoint-5/"))
    store = open_store()
    stored = store.put(parse_source(f"{bucket}/run/checkpoint-5/"))
    assert stored.version == version_of(store, "trainer_checkpoint")
    with pytest.raises(AdapterError, match="have one: checkpoint-5"):
        store.put(parse_source(f"{bucket}/run"))
    for url in (f"{bucket}/run/check", f"{bucket}-missing/run"):
        with pytest.raises(AdapterError, match="nothing is stored there"):
            store.put(parse_source(url))


@pytest.mark.slow
def test_s3_source_finds_its_files_past_the_first_page(open_store, s3, bucket):
    s3.pipe({f"{bucket}/run/{index}.log": b"" for index in range(1000)})
    s3.pipe(contents("rank_3", f"{bucket}/run/"))
    store = open_store()
    assert store.put(parse_source(f"{bucket}/run")).version == version_of(store, "rank_3")


def test_an_s3_object_replaced_between_two_blocks_is_refused(s3, bucket, monkeypatch):
    monkeypatch.setattr(storage, "_S3_BLOCK_BYTES", 100)
    s3.pipe(contents("rank_3", f"{bucket}/"))
    _, blocks = next(parse_source(bucket).read_files())
    next(blocks)
    s3.pipe(contents("rank_1", f"{bucket}/"))
    with pytest.raises(AdapterError, match="changed while they were copied"):
        next(blocks)


@pytest.mark.parametrize(
    ("operation", "code", "kind", "cause"),
    [
        ("list_objects_v2", "InvalidAccessKeyId", AdapterError, "S3 denies access"),
        ("get_object", "AccessDenied", AdapterError, "S3 denies access"),
        ("list_objects_v2", "InvalidBucketName", AdapterError, "S3 refuses it"),
        ("get_object", "InternalError", UnavailableError, "cannot be read"),
    ],
)
def test_only_an_s3_failure_that_may_pass_is_a_503(
    open_store, s3, bucket, monkeypatch, operation, code, kind, cause
):
    from aiobotocore.client import AioBaseClient
    from botocore import exceptions, xform_name

    async def fail_one(client, name, parameters):
        if xform_name(name) == operation:
            raise exceptions.ClientError({"Error": {"Code": code, "Message": code}}, name)
        return await call(client, name, parameters)

    s3.pipe(contents("rank_3", f"{bucket}/"))
    call = AioBaseClient._make_api_call
    monkeypatch.setattr(AioBaseClient, "_make_api_call", fail_one)
    with pytest.raises(kind, match=f"{cause}.*{code}"):
        open_store().put(parse_source(bucket))


def test_s3_client_asks_the_metadata_address_only_when_told_to(s3, monkeypatch):
    def providers():  # read off a client that never connects
        session = storage.S3Storage("s3://unused")._s3.session
        return [
            provider.METHOD for provider in session.get_component("credential_provider").providers
        ]

    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    assert "iam-role" not in providers()
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    assert "iam-role" in providers()


class Hub(BaseHTTPRequestHandler):
    """The two routes of the hub that a download uses, for the repository acme/sql."""

    def do_GET(self):
        commits = self.server.commits
        parts = [unquote(part) for part in urlsplit(self.path).path.split("/")[1:]]
        self.server.requests.append((self.command, parts[-1]))
        if self.server.failures.pop((self.command, parts[-1]), None):
            return self.answer(503)
        if parts[:4] == ["api", "models", "acme", "sql"]:
            commit = self.server.branches.get(parts[5] if parts[4:] else "main")
            if commit is None:
                return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
            siblings = [{"rfilename": name} for name in self.server.listing or commits[commit]]
            info = {"id": "acme/sql", "sha": commit, "siblings": siblings}
            return self.answer(200, body=json.dumps(info).encode())
        if parts[:3] == ["acme", "sql", "resolve"]:
            if self.server.gated:
                return self.answer(403, {"X-Error-Code": "GatedRepo"})
            body = commits[parts[3]].get("/".join(parts[4:]))
            if body is None:
                return self.answer(404, {"X-Error-Code": "EntryNotFound"})
            headers = {"X-Repo-Commit": parts[3], "ETag": hashlib.sha256(body).hexdigest()}
            return self.answer(200, headers, body)
        return self.answer(404, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.branches = {"main": "a" * 40, "team/v1": "b" * 40}
        server.commits = {
            "a" * 40: contents("trainer_checkpoint"),
            "b" * 40: contents("rank_3", "runs/7/"),
        }
        server.requests, server.failures, server.listing, server.gated = [], {}, None, False
        constants, endpoint = huggingface_hub.constants, f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_hub_source_fetches_only_the_adapter_at_its_revision(hub, open_store):
    store = open_store()
    assert store.put(parse_source("acme/sql")).version == version_of(store, "trainer_checkpoint")
    assert {"optimizer.pt", edits.PICKLE}.isdisjoint(name for _, name in hub.requests)
    stored = store.put(parse_source("hf://acme/sql@team%2Fv1/runs/7"))
    assert stored.version == version_of(store, "rank_3")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("hf://acme/other", "no such repository"),
        ("hf://acme/sql@typo", "no revision 'typo'"),
        ("hf://acme/sql@team%2Fv1", "have one: runs/7"),
    ],
)
def test_hub_source_explains_what_is_missing(hub, open_store, url, cause):
    with pytest.raises(AdapterError, match=cause):
        open_store().put(parse_source(url))


def test_a_gated_repository_is_called_one(hub, open_store):
    hub.gated = True
    with pytest.raises(AdapterError, match="is gated"):
        open_store().put(parse_source("acme/sql"))


def test_a_listing_that_is_cut_short_loses_none_of_the_adapters_files(hub, open_store):
    files = hub.commits["a" * 40] = contents("rank_3") | {"chat_template.jinja": b"{{ 1 }}"}
    hub.listing = [*contents("rank_3"), *(f"checkpoint-{step}/log" for step in range(1000))]
    store = open_store()
    assert store.put(parse_source("acme/sql")).version == store.check(UploadSource(files)).version


def test_hub_source_retries_and_then_gives_up(hub, open_store, monkeypatch):
    monkeypatch.setattr(hub_source, "_RETRY_DELAYS_S", (0, 0))
    store = open_store()
    hub.failures = {("GET", "sql"): True}
    assert store.put(parse_source("acme/sql")).version == version_of(store, "trainer_checkpoint")
    assert not hub.failures
    monkeypatch.setattr(hub_source, "_RETRY_DELAYS_S", ())
    hub.failures = {("GET", "sql"): True}
    with pytest.raises(UnavailableError, match="cannot be downloaded"):
        store.put(parse_source("acme/sql"))


def test_hub_file_over_the_limit_is_not_downloaded(hub, open_store, monkeypatch):
    monkeypatch.setattr(files, "MAX_WEIGHT_FILE_BYTES", 1000)
    with pytest.raises(AdapterError, match="over the limit"):
        open_store().put(parse_source("acme/sql"))
    assert ("GET", edits.WEIGHTS) not in hub.requests


def test_hub_source_uses_the_cache_when_offline(hub, open_store, monkeypatch, tmp_path):
    repository = tmp_path / "cache/models--acme--sql"
    shutil.copytree(cached_zoo()["rank_1"].adapter, repository / "snapshots" / ("c" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("c" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    store = open_store()
    assert store.put(parse_source("acme/sql")).version == version_of(store, "rank_1")
    with pytest.raises(AdapterError, match="HF_HUB_OFFLINE is set"):
        store.put(parse_source("acme/sql@v2"))
    assert not hub.requests


def test_a_download_shows_a_bar_only_once_it_has_lasted(monkeypatch):
    def drawn():
        with progress.LateBar(total=1, file=(screen := io.StringIO()), disable=False) as bar:
            bar.set_description("Fetching")
        return screen.getvalue()

    # The hub's bars can be off for the whole process, by a call or by the environment.
    hub_bars = importlib.import_module("huggingface_hub.utils.tqdm")
    monkeypatch.setattr(hub_bars, "are_progress_bars_disabled", lambda name=None: False)
    monkeypatch.setattr(progress, "BAR_DELAY_S", 3600)
    assert drawn() == ""
    monkeypatch.setattr(progress, "BAR_DELAY_S", 0)
    assert "Fetching" in drawn()


def test_every_source_brings_the_template_for_tools(open_store, copy_of, s3, bucket):
    folder, store = copy_of("rank_3"), open_store()
    without = store.check(FolderSource(folder)).version
    (folder / TOOL_TEMPLATE).parent.mkdir()
    (folder / TOOL_TEMPLATE).write_text("{{ tools }}")
    files = {name: (folder / name).read_bytes() for name in list_adapter_files(folder, "")}
    for name, content in files.items():
        s3.pipe_file(f"{bucket}/{name}", content)
    upload = UploadSource({f"run/{name}": content for name, content in files.items()})
    sources = [FolderSource(folder), parse_source(bucket), upload]
    (version,) = {store.put(source).version for source in sources}
    assert version != without
    composed = store.put(store.composition([(version, 2.0)])).version
    assert Path(store.ref(composed).location, TOOL_TEMPLATE).read_text() == "{{ tools }}"
