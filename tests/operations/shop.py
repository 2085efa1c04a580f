"""A server with an admin and two customers, on an engine that echoes."""

import json
from pathlib import Path

from typer.testing import CliRunner

from loramux_serve import cli
from tests.api.echo_engine import EchoEngine
from tests.api.server import Server
from tests.zoo import cached_zoo
from tests.zoo.edits import CONFIG

TENANTS = {
    "root": {"keys": ["root-key"], "admin": True},
    "alice": {"keys": ["alice-key"]},
    "bob": {"keys": ["bob-key"]},
}


def adapter_files(number):
    """Each number is another version."""
    files = {path.name: path.read_bytes() for path in cached_zoo()["rank_1"].adapter.iterdir()}
    return files | {CONFIG: json.dumps(json.loads(files[CONFIG]) | {"lora_alpha": number}).encode()}


def write_adapter(folder, number):
    folder.mkdir(parents=True)
    for name, content in adapter_files(number).items():
        (folder / name).write_bytes(content)


def read_log(state_dir, kind):
    paths = sorted(Path(state_dir).glob(f"logs/{kind}/*/*.jsonl"))
    lines = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    return sorted(lines, key=lambda line: line["time"])


class Shop(Server):
    """`who` is a tenant of `TENANTS`, or any key."""

    def __init__(self, state_dir, start_engine=EchoEngine, **settings):
        settings = {"tenants": TENANTS} | settings
        super().__init__(cached_zoo().base("llama"), state_dir, start_engine, **settings)

    def call(self, who, route, body=None, at="", headers=None, **options):
        method, path = route.split(" ", 1)
        key = f"{who}-key" if who in TENANTS else who
        headers = {"authorization": f"Bearer {key}", **(headers or {})}
        return self.http.request(method, at + path, json=body, headers=headers, **options)

    def get(self, who, route, body=None, **options):
        response = self.call(who, route, body, **options)
        assert response.is_success, response.text
        return response.json()

    def upload(self, who, name, number, query="", **fields):
        files = [("files", each) for each in adapter_files(number).items()]
        return self.call(
            who, f"POST /v1/adapters{query}", data={"name": name, **fields}, files=files
        )

    def add(self, who, name, number, query="", **fields):
        return self.upload(who, name, number, query, **fields).raise_for_status().json()["version"]

    def split(self, who, name, weights, **fields):
        split = [{"adapter": adapter, "weight": weight} for adapter, weight in weights.items()]
        return self.call(who, "POST /v1/adapters", {"name": name, "split": split, **fields})

    def ask(self, who, model="base", at="", headers=None, **fields):
        body = {"model": model, "prompt": [5, 6, 7], "max_tokens": 2, **fields}
        return self.call(who, "POST /v1/completions", body, at, headers)

    def version_of(self, who, model, **fields):
        return self.ask(who, model, **fields).raise_for_status().json()["adapter_version"]

    def new_tenant(self, name, **terms):
        """Returns its key."""
        self.get("root", f"PUT /v1/tenants/{name}", terms)
        return self.get("root", f"POST /v1/tenants/{name}/keys")["key"]

    def command(self, who, *words):
        arguments = [*map(str, words), "--url", self.url, "--api-key", f"{who}-key"]
        result = CliRunner().invoke(cli.app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    def restart_router(self):
        self.kill_router()
        self.start_router()
