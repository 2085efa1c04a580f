"""`loramux batch`."""

import asyncio
import sys
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Annotated, Any

import typer
from tqdm import tqdm

from loramux.batch import BATCH_SETTINGS
from loramux.batch.files import BatchFiles, open_batch
from loramux.batch.sender import Send, answer_all, connect
from loramux.errors import SettingsError
from loramux_serve.cli.client import DEFAULT_URL, ApiKey, Client, Url
from loramux_serve.cli.flags import read_settings, with_flags_for


@with_flags_for(BATCH_SETTINGS)
def batch(
    context: typer.Context,
    requests: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="OpenAI's batch format")],
    answers: Annotated[Path, typer.Argument(metavar="OUT.jsonl", help="Continued, if it exists")],
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    concurrency: Annotated[int, typer.Option(min=1, max=4096, help="Requests at once")] = 512,
    **flags: Any,
) -> None:
    """Answer a file of requests: through a server, or with --model in this process."""
    url_source = context.get_parameter_source("url")
    if flags["model"] is None:
        if any(value not in (None, [], ()) for value in flags.values()):
            raise SettingsError("The flags for a model and its adapters need --model")
        client = Client(url, api_key)
        server = connect(client.url, client.headers)
    elif url_source and url_source.name == "COMMANDLINE":
        raise SettingsError("Give --url or --model, not both")
    else:
        from loramux.batch.local import serve_locally  # this imports torch

        server = serve_locally(read_settings(None, flags))
    with open_batch(requests.expanduser(), answers.expanduser()) as files:
        try:
            if files.num_answered < files.num_lines:
                asyncio.run(_run(server, files, concurrency))
        finally:
            rest = "" if files.num_answered == files.num_lines else "; run this again for the rest"
            print(
                f"{answers} answers {files.num_answered:,} of {files.num_lines:,} lines, "
                f"{files.num_failed:,} of them with an error{rest}",
                file=sys.stderr,
            )


async def _run(
    server: AbstractAsyncContextManager[Send], files: BatchFiles, concurrency: int
) -> None:
    def write(_: int, answer: bytes, has_failed: bool) -> None:
        files.write(answer, has_failed)
        bar.set_postfix_str(f"{files.num_failed} errors", refresh=False)
        bar.update()

    async with server as send:
        with tqdm(
            total=files.num_lines, initial=files.num_answered, unit="line", disable=None
        ) as bar:
            await answer_all(send, files.unanswered(), concurrency, write)
