"""`loramux profile`."""

import gzip
from pathlib import Path
from typing import Annotated

import typer

from loramux.errors import LoramuxError
from loramux_serve.cli.client import DEFAULT_URL, ApiKey, Client, Url


def profile(
    output: Annotated[Path, typer.Argument(help="The file to write; gzipped if it ends in .gz")],
    steps: Annotated[int, typer.Option(help="Stop after this many engine steps")] = 10,
    seconds: Annotated[float, typer.Option(help="Or after this long")] = 10.0,
    replica: Annotated[str | None, typer.Option(help="Default: the busiest")] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Record a torch profile of a running replica, as a Chrome trace."""
    body = {"steps": steps, "seconds": seconds, "replica": replica}
    with Client(url, api_key).stream("POST", "/v1/profile", json=body) as response:
        trace, name = response.read(), response.headers["x-replica"]
    if not (num_steps := int(response.headers["x-num-steps"])):
        raise LoramuxError(
            f"Replica {name} took no step in {seconds:g} s; send it requests meanwhile"
        )
    try:
        output.expanduser().write_bytes(trace if output.suffix == ".gz" else gzip.decompress(trace))
    except OSError as error:
        raise LoramuxError(f"{output} cannot be written: {error.strerror}") from None
    print(f"Wrote {num_steps} step(s) of replica {name} to {output}. Open it in Perfetto")
