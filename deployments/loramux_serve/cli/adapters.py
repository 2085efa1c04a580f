"""`loramux adapters ...`."""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from typing import Annotated, Any

import rich
import typer
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from loramux.adapters.files import list_adapter_files
from loramux.config import DEFAULT_MODEL, Settings
from loramux.errors import RequestError
from loramux_serve.cli import printing, versions
from loramux_serve.cli.client import DEFAULT_URL, ApiKey, AsJson, Client, Tenant, Url, in_path
from loramux_serve.cli.printing import print_adapter, print_json

app = typer.Typer(help="Add, inspect and remove adapters.", no_args_is_help=True)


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
    metadata: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Kept with the version")
    ] = None,
    tenant: Tenant = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Register an adapter, or swap the one that has this name."""
    client, notes = Client(url, api_key, tenant), _read_metadata(metadata) if metadata else None
    fields = {"name": name, "dry_run": dry_run} | ({} if pin is None else {"pinned": pin})
    folder = Path(os.path.expanduser(source)) if source and not compose else None  # noqa: PTH111
    if folder and (folder.is_dir() if upload is None else upload):
        with contextlib.ExitStack() as stack:
            files = [
                ("files", (file, stack.enter_context((folder / file).open("rb"))))
                for file in list_adapter_files(folder, str(folder))
            ]
            fields |= {"metadata": json.dumps(notes)} if notes else {}
            added = client.call("POST", "/v1/adapters", data=fields, files=files)
    else:
        terms = [versions.read_weighted(text, "--compose takes") for text in compose or []]
        body = {**fields, "source": source, "compose": terms, "metadata": notes}
        added = client.call("POST", "/v1/adapters", json=body)
    print_adapter(added, as_json)


@app.command("list")
def list_adapters(
    search: Annotated[str, typer.Option(help="Only names that contain this")] = "",
    tenant: Tenant = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """List the adapters."""
    client, has_more = Client(url, api_key, tenant), True
    adapters: list[dict[str, Any]] = []
    while has_more:
        query = {"search": search, "after": adapters[-1]["name"] if adapters else "", "limit": 1000}
        page = client.call("GET", "/v1/adapters", params=query)
        adapters += page["data"]
        has_more = page["has_more"]
    if as_json:
        print_json(adapters)
        return
    version = Column("version", no_wrap=True, min_width=12)  # whole, to be copied into name@version
    table = Table("name", version, "ranks", "size", "resident", "pinned", box=None)
    for adapter in adapters:
        name, summary = adapter["name"], adapter["summary"]
        table.add_row(
            Text(name if name == name.strip() else repr(name)),
            (adapter["version"] or "")[:12] or _explain_no_version(adapter),
            printing.show(summary["lora_ranks"]) if summary else "",
            decimal(summary["file_bytes"]) if summary else "",
            printing.show(sorted((adapter["resident"] or {}).values())),
            "yes" if adapter["pinned"] else "",
        )
    rich.print(table)
    for adapter in adapters:
        if adapter.get("split"):
            print(f"{adapter['name']}: {printing.show(printing.show_split(adapter['split']))}")
        if adapter.get("error"):
            print(f"{adapter['name']}: {printing.show(adapter['error'])}")


@app.command()
def show(
    name: str,
    tenant: Tenant = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Describe one adapter."""
    client = Client(url, api_key, tenant)
    print_adapter(client.call("GET", f"/v1/adapters/{in_path(name)}"), as_json)


@app.command()
def remove(
    name: str, tenant: Tenant = None, url: Url = DEFAULT_URL, api_key: ApiKey = None
) -> None:
    """Remove an adapter. Its running requests finish first."""
    Client(url, api_key, tenant).call("DELETE", f"/v1/adapters/{in_path(name)}")
    print(f"Removed {name}")


for command in (versions.history, versions.rollback, versions.split, versions.export):
    app.command()(command)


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
    print_adapter({"version": stored.version, "summary": summary}, as_json)


def _explain_no_version(adapter: dict[str, Any]) -> str:
    if adapter.get("split"):
        return "a split"
    return "failed" if adapter.get("error") else "not loaded yet"


def _read_metadata(entries: list[str]) -> dict[str, str]:
    pairs = [entry.partition("=") for entry in entries]
    if not all(key and sign for key, sign, _ in pairs):
        raise RequestError("--metadata takes KEY=VALUE")
    if len({key for key, _, _ in pairs}) < len(pairs):
        raise RequestError("--metadata gives one key twice")
    return {key: value for key, _, value in pairs}
