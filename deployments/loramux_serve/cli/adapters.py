"""`loramux adapters ...`."""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import rich
import typer
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from loramux.adapters.files import list_adapter_files
from loramux.config import DEFAULT_MODEL, Settings
from loramux.errors import RequestError
from loramux_serve.cli.client import DEFAULT_URL, ApiKey, AsJson, Client, Url

app = typer.Typer(help="Add, inspect and remove adapters.", no_args_is_help=True)

Tenant = Annotated[
    str | None, typer.Option(help="With an admin key: whose adapters, even a removed tenant's")
]


@app.command()
def add(
    name: str,
    source: Annotated[
        str | None, typer.Argument(help="A folder, hf://org/repo@revision/subfolder or s3://...")
    ] = None,
    upload: Annotated[
        bool | None,
        typer.Option(help="Send the files, not the path; default: if the folder exists here"),
    ] = None,
    compose: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ADAPTER=WEIGHT", help="Instead of a source: a term of a weighted sum"
        ),
    ] = None,
    pin: Annotated[bool | None, typer.Option(help="Keep it in every replica's pool")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check it and keep nothing")] = False,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Register an adapter, or swap the one that has this name."""
    client = Client(url, api_key)
    fields = {"name": name, "dry_run": dry_run} | ({} if pin is None else {"pinned": pin})
    folder = Path(os.path.expanduser(source)) if source and not compose else None  # noqa: PTH111
    if folder and (folder.is_dir() if upload is None else upload):
        with contextlib.ExitStack() as stack:
            files = [
                ("files", (file, stack.enter_context((folder / file).open("rb"))))
                for file in list_adapter_files(folder, str(folder))
            ]
            added = client.call("POST", "/v1/adapters", data=fields, files=files)
    else:
        body = {**fields, "source": source, "compose": [_term(text) for text in compose or []]}
        added = client.call("POST", "/v1/adapters", json=body)
    _print_adapter(added, as_json)


@app.command("list")
def list_adapters(
    search: Annotated[str, typer.Option(help="Only names that contain this")] = "",
    tenant: Tenant = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """List the adapters."""
    client, has_more = Client(url, api_key), True
    adapters: list[dict[str, Any]] = []
    while has_more:
        query = {"search": search, "after": adapters[-1]["name"] if adapters else "", "limit": 1000}
        page = client.call("GET", "/v1/adapters", params=query | _naming(tenant))
        adapters += page["data"]
        has_more = page["has_more"]
    if as_json:
        print(json.dumps(adapters, indent=2))
        return
    version = Column("version", no_wrap=True, min_width=12)  # whole, to be copied into name@version
    table = Table("name", version, "ranks", "size", "resident", "pinned", box=None)
    for adapter in adapters:
        name, summary = adapter["name"], adapter["summary"]
        table.add_row(
            Text(name if name == name.strip() else repr(name)),
            (adapter["version"] or "")[:12]
            or ("failed" if adapter.get("error") else "not loaded yet"),
            _show(summary["lora_ranks"]) if summary else "",
            decimal(summary["file_bytes"]) if summary else "",
            _show(sorted((adapter["resident"] or {}).values())),
            "yes" if adapter["pinned"] else "",
        )
    rich.print(table)
    for adapter in adapters:
        if adapter.get("error"):
            print(f"{adapter['name']}: {adapter['error']}")


@app.command()
def show(
    name: str, url: Url = DEFAULT_URL, api_key: ApiKey = None, as_json: AsJson = False
) -> None:
    """Describe one adapter."""
    _print_adapter(Client(url, api_key).call("GET", _path(name)), as_json)


@app.command()
def remove(
    name: str, tenant: Tenant = None, url: Url = DEFAULT_URL, api_key: ApiKey = None
) -> None:
    """Remove an adapter. Its running requests finish first."""
    Client(url, api_key).call("DELETE", _path(name), params=_naming(tenant))
    print(f"Removed {name}")


@app.command()
def rollback(
    name: str, url: Url = DEFAULT_URL, api_key: ApiKey = None, as_json: AsJson = False
) -> None:
    """Go back to an adapter's previous version."""
    _print_adapter(Client(url, api_key).call("POST", f"{_path(name)}/rollback"), as_json)


@app.command()
def check(
    source: Annotated[str, typer.Argument(help="A folder, hf://... or s3://...")],
    model: Annotated[str, typer.Option(help="The base model")] = DEFAULT_MODEL,
    revision: Annotated[str | None, typer.Option(help="The base model's revision")] = None,
    as_json: AsJson = False,
) -> None:
    """Say whether an adapter would be served exactly. This needs no server."""
    from loramux.adapters.sources.parse import parse_source  # these import torch
    from loramux.gateway.state import open_store
    from loramux.models.description import ModelDescription

    description = ModelDescription.load(model, revision)
    with tempfile.TemporaryDirectory(prefix="loramux-") as scratch:
        settings = Settings.parse({"model": model, "state_dir": scratch})
        stored = open_store(settings, description, durable=False).check(parse_source(source))
    if not as_json and stored.summary.warnings:
        print(f"{source} will be served on {model}, but note: {'; '.join(stored.summary.warnings)}")
    elif not as_json:
        print(f"{source} will be served exactly on {model}")
    summary = stored.summary.model_dump(mode="json")
    _print_adapter({"version": stored.version, "summary": summary}, as_json)


def _term(text: str) -> dict[str, Any]:
    adapter, _, weight = text.rpartition("=")
    if not adapter:
        raise RequestError("--compose takes ADAPTER=WEIGHT")
    return {"adapter": adapter, "weight": weight}


def _naming(tenant: str | None) -> dict[str, str]:
    return {} if tenant is None else {"tenant": tenant}


def _path(name: str) -> str:
    return "/v1/adapters/" + quote(name, safe="").replace(".", "%2E")  # a name may be ".."


def _print_adapter(adapter: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(adapter, indent=2))
        return
    summary = adapter.pop("summary") or {}
    for name, value in (adapter | summary).items():
        if value not in (None, [], {}):
            print(f"{name:<18}{_show(value)}")


def _show(value: object) -> str:
    if isinstance(value, dict):
        value = [f"{key}: {item}" for key, item in value.items()]
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
