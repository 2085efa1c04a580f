"""How the commands talk to a running server."""

import contextlib
import json
from collections.abc import Iterator
from typing import Annotated, Any
from urllib.parse import quote

import httpx
import typer

from loramux.errors import LoramuxError

DEFAULT_URL = "http://127.0.0.1:8000"

Url = Annotated[str, typer.Option(envvar="LORAMUX_URL", help="The server")]
ApiKey = Annotated[str | None, typer.Option(envvar="LORAMUX_API_KEY", help="If it has tenants")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON")]
Tenant = Annotated[str | None, typer.Option(help="With an admin key: the tenant to act for")]


def in_path(name: str) -> str:
    return quote(name, safe="").replace(".", "%2E")  # a name may be ".."


class Client:
    def __init__(self, url: str, api_key: str | None, tenant: str | None = None) -> None:
        self._query = {} if tenant is None else {"tenant": tenant}
        self.url = url.rstrip("/").removesuffix("/v1")
        if api_key and not (api_key.isascii() and api_key.strip().isprintable()):
            raise LoramuxError("The API key has characters that an HTTP header cannot carry")
        self.headers = {"authorization": f"Bearer {api_key.strip()}"} if api_key else {}

    def call(self, method: str, path: str, **options: Any) -> Any:
        with self.stream(method, path, **options) as response:
            try:
                return json.loads(response.read())
            except ValueError:
                raise LoramuxError(f"{self.url}{path} is not a model server's route") from None

    @contextlib.contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """Raises `LoramuxError` with the server's own message."""
        timeout = httpx.Timeout(None, connect=10)  # the server bounds its own downloads
        options["params"] = self._query | options.get("params", {}) or None
        try:
            with httpx.stream(
                method, self.url + path, headers=self.headers, timeout=timeout, **options
            ) as response:
                if not response.is_success:
                    response.read()
                    raise LoramuxError(_explain(response))
                yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise LoramuxError(f"The server at {self.url} did not answer: {error}") from None


def _explain(response: httpx.Response) -> str:
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return f"{response.status_code} {response.text[:500]}"
