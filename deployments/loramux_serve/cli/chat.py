"""`loramux chat`."""

import json
import sys
from typing import Annotated, Any

import typer

from loramux.errors import LoramuxError
from loramux_serve.cli.client import DEFAULT_URL, ApiKey, Client, Url


def chat(
    message: Annotated[str | None, typer.Argument(help="Ask this and exit")] = None,
    model: Annotated[
        list[str] | None,
        typer.Option("--model", "-m", help="An adapter; repeat it to compare. Default: the base"),
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message")] = None,
    temperature: float | None = None,
    max_tokens: int = 512,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Talk to the base model or to adapters. Each keeps its own side of the conversation.

    Any reasoning goes to the standard error.
    """
    client = Client(url, api_key)
    opening = [{"role": "system", "content": system}] if system else []
    conversations = {name: list(opening) for name in model or [""]}
    while (question := message or _ask()) is not None:
        for name, messages in conversations.items():
            if len(conversations) > 1:
                typer.secho(f"{name}: ", bold=True, nl=False)
            messages.append({"role": "user", "content": question})
            body = {"model": name or None, "messages": messages, "temperature": temperature}
            reply = _stream_reply(client, {**body, "max_tokens": max_tokens, "stream": True})
            messages.append({"role": "assistant", "content": reply})
        if message:
            return


def _ask() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "")
    except EOFError:
        return None


def _stream_reply(client: Client, body: dict[str, Any]) -> str:
    reply = ""
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        rest = b""
        for data in response.iter_bytes():  # not iter_lines, which also splits at U+2028
            *lines, rest = (rest + data).split(b"\n")
            for chunk in (json.loads(line[6:]) for line in lines if line.startswith(b"data: {")):
                if "error" in chunk:
                    raise LoramuxError(chunk["error"]["message"])
                delta = chunk["choices"][0]["delta"]
                if thought := delta.get("reasoning_content"):
                    typer.secho(thought, dim=True, nl=False, err=True)
                print(delta["content"], end="", flush=True)
                reply += delta["content"]
    print()
    return reply
