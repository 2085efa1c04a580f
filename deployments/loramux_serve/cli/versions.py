"""The commands of `loramux adapters` that deal in a name's versions."""

import json
import tarfile
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from loramux.adapters.files import ADAPTER_FILES
from loramux.errors import LoramuxError, RequestError
from loramux_serve.cli.client import DEFAULT_URL, ApiKey, AsJson, Client, Tenant, Url, in_path
from loramux_serve.cli.printing import format_time, print_adapter, print_json, print_table


def history(
    name: str,
    tenant: Tenant = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """List an adapter's kept versions, newest first."""
    adapter = Client(url, api_key, tenant).call("GET", f"/v1/adapters/{in_path(name)}")
    if as_json:
        print_json(adapter["history"])
        return
    roles = {adapter["version"]: "current", adapter["previous_version"]: "previous"}
    rows = [
        [
            each["version"][:12],
            roles.get(each["version"], ""),
            format_time(each["created_at"]),
            each["source"],
            json.dumps(each["metadata"], ensure_ascii=False) if each["metadata"] else "",
        ]
        for each in adapter["history"]
    ]
    print_table(["version", "", "added (UTC)", "source", "metadata"], rows)


def rollback(
    name: str,
    version: Annotated[
        str | None, typer.Option(help="Any kept version, by its first 7 or more digits")
    ] = None,
    tenant: Tenant = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Go back to what an adapter served before, or to any kept version."""
    path, client = f"/v1/adapters/{in_path(name)}/rollback", Client(url, api_key, tenant)
    print_adapter(client.call("POST", path, json={"version": version}), as_json)


def split(
    name: str,
    sides: Annotated[list[str], typer.Argument(metavar="ADAPTER=WEIGHT...")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check it and keep nothing")] = False,
    tenant: Tenant = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Divide a name's requests among adapters, each a name or name@version."""
    shares = [read_weighted(text, "Each side is") for text in sides]
    body = {"name": name, "split": shares, "dry_run": dry_run}
    print_adapter(Client(url, api_key, tenant).call("POST", "/v1/adapters", json=body), as_json)


def export(
    name: Annotated[str, typer.Argument(help="A name, or name@version")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder")],
    tenant: Tenant = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Write a version as a folder that PEFT loads."""
    client, folder = Client(url, api_key, tenant), folder.expanduser()
    try:
        if folder.exists() and any(folder.iterdir()):  # old files would mix with the new
            raise RequestError(f"{folder} is not empty")
        with tempfile.TemporaryFile() as file:
            with client.stream("GET", f"/v1/exports/{in_path(name)}") as response:
                file.writelines(response.iter_bytes())
            file.seek(0)
            with tarfile.open(fileobj=file, mode="r:") as archive:
                members = [each for each in archive if each.isfile() and each.name in ADAPTER_FILES]
                archive.extractall(folder, members, filter="data")
    except (OSError, tarfile.TarError) as error:
        raise LoramuxError(f"{folder} could not be written: {error}") from None
    print(f"Wrote version {response.headers['x-adapter-version']} to {folder}")


def read_weighted(text: str, subject: str) -> dict[str, str]:
    adapter, _, weight = text.rpartition("=")
    if not adapter:
        raise RequestError(f"{subject} ADAPTER=WEIGHT")
    return {"adapter": adapter, "weight": weight}
