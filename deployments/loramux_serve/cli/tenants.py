"""`loramux tenants ...`, all of which need an admin key."""

from typing import Annotated, Any

import typer

from loramux.config import TenantTerms
from loramux.errors import RequestError
from loramux_serve.cli.client import DEFAULT_URL, ApiKey, AsJson, Client, Url, in_path
from loramux_serve.cli.printing import format_time, print_fields, print_json, print_table

app = typer.Typer(help="Add, change and remove tenants and their keys.", no_args_is_help=True)

_LISTED = ("weight", "max_concurrent_requests", "tokens_per_minute")

Limit = Annotated[str | None, typer.Option(metavar="VALUE", help="`none` lifts the limit")]
Places = Annotated[list[str] | None, typer.Option(help="Repeatable; `none` empties the list")]


@app.command("list")
def list_tenants(url: Url = DEFAULT_URL, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """List the tenants."""
    tenants = Client(url, api_key).call("GET", "/v1/tenants")["data"]
    if as_json:
        print_json(tenants)
        return
    rows = [
        [
            each["name"],
            [word for word in ("admin", "configured") if each[word]],
            each["num_adapters"],
            *(each[name] for name in _LISTED),
        ]
        for each in tenants
    ]
    print_table(["name", "", "adapters", "weight", "at once", "tokens a minute"], rows)


@app.command()
def show(
    name: str, url: Url = DEFAULT_URL, api_key: ApiKey = None, as_json: AsJson = False
) -> None:
    """Describe one tenant, with the ids of its keys."""
    _print_tenant(Client(url, api_key).call("GET", _path(name)), as_json)


@app.command("set")
def set_tenant(
    name: str,
    admin: Annotated[bool | None, typer.Option(help="Its keys may do everything")] = None,
    weight: Annotated[float | None, typer.Option(help="Its share under contention")] = None,
    max_concurrent_requests: Limit = None,
    tokens_per_minute: Limit = None,
    max_adapter_bytes: Limit = None,
    allowed_sources: Places = None,
    adapter_dir: Places = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Create a tenant, or change those of its settings that are given."""
    given = {
        "admin": admin,
        "weight": weight,
        "max_concurrent_requests": max_concurrent_requests,
        "tokens_per_minute": tokens_per_minute,
        "max_adapter_bytes": max_adapter_bytes,
        "allowed_sources": allowed_sources or None,
        "adapter_dirs": adapter_dir or None,
    }
    client = Client(url, api_key)
    tenants = client.call("GET", "/v1/tenants")["data"]
    old: dict[str, Any] = next((each for each in tenants if each["name"] == name), {})
    body = {field: old.get(field) for field in TenantTerms.model_fields}
    for field, value in given.items():
        if value is not None:
            body[field] = None if value in ("none", ["none"]) else value
    _print_tenant(client.call("PUT", _path(name), json=body), as_json)


@app.command()
def remove(
    name: str,
    delete_adapters: Annotated[
        bool, typer.Option("--delete-adapters", help="Its own adapters go too")
    ] = False,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Remove a tenant and its keys. Its usage stays."""
    query = {"adapters": "delete" if delete_adapters else "keep"}
    removed = Client(url, api_key).call("DELETE", _path(name), params=query)
    print(f"Removed {name}, its keys and {len(removed['deleted_adapters'])} adapter(s)")
    if kept := removed["kept_adapters"]:
        print(
            f"{len(kept)} adapter(s) stay in the store, and serve again if a tenant gets this "
            "name. `loramux adapters list`, `export` and `remove` reach them by --tenant"
        )


@app.command()
def add_key(
    name: str,
    label: Annotated[str, typer.Option(help="To tell the tenant's keys apart")] = "",
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Make a key and print it, which happens only this once."""
    made = Client(url, api_key).call("POST", f"{_path(name)}/keys", json={"label": label})
    if as_json:
        print_json(made)
        return
    typer.echo(f"The key with the id {made['id']}, which cannot be shown again:", err=True)
    print(made["key"])


@app.command()
def revoke_key(name: str, key_id: str, url: Url = DEFAULT_URL, api_key: ApiKey = None) -> None:
    """Revoke a key, by the id that `show` lists."""
    if not key_id.startswith("key-"):  # a key must not get into a URL, and so into a log
        raise RequestError("Give the key's id, which begins with key-, and not the key")
    Client(url, api_key).call("DELETE", f"{_path(name)}/keys/{in_path(key_id)}")
    print(f"Revoked {key_id}")


def _path(name: str) -> str:
    return f"/v1/tenants/{in_path(name)}"


def _print_tenant(tenant: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(tenant)
        return
    keys = tenant.pop("keys")
    print_fields({"name": tenant["name"]} | tenant)
    if keys:
        rows = [[key["id"], format_time(key["created_at"]), key["label"]] for key in keys]
        print_table(["key", "made (UTC)", "label"], rows)
