"""The `loramux` command."""

import io
import sys

import typer

from loramux.errors import LoramuxError
from loramux_serve.cli import adapters, batch, bench, chat, profile, serve, status, tenants, usage

app = typer.Typer(
    help="Serve one base model and any number of LoRA adapters.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve.serve)
app.add_typer(adapters.app, name="adapters")
app.add_typer(tenants.app, name="tenants")
app.command()(chat.chat)
app.command()(status.status)
app.command()(usage.usage)
app.command()(batch.batch)
app.command()(bench.bench)
app.command()(profile.profile)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model can write what the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except LoramuxError as error:
        sys.exit(f"Error: {error.message}")
    except PermissionError as error:
        sys.exit(f"Error: {error}")
