"""The settings as flags, and how those combine with a config file."""

import inspect
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from loramux.config import Settings
from loramux.errors import SettingsError
from loramux_serve.config_file import read_config

Command = Callable[..., None]

_REPEATED_FLAGS = {
    "adapters": ("--adapter", "NAME=SOURCE"),
    "adapter_dirs": ("--adapter-dir", "FOLDER"),
    "allowed_sources": ("--allowed-sources", "PREFIX"),
}


def with_flags_for(names: Iterable[str]) -> Callable[[Command], Command]:
    """Show typer these settings in place of a command's last parameter, which is `**flags`."""

    def add_flags(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        signature = inspect.Signature([*own, *map(_flag, names)])
        command.__signature__ = signature  # type: ignore[attr-defined]
        return command

    return add_flags


def read_settings(config: Path | None, flags: dict[str, Any]) -> Settings:
    values = read_config(config) if config else {}
    given = {name: value for name, value in flags.items() if value not in (None, [], ())}
    if "adapters" in given:
        pairs = [text.partition("=") for text in given["adapters"]]
        if not all(name and source for name, _, source in pairs):
            raise SettingsError("--adapter takes NAME=SOURCE")
        if len({name for name, _, _ in pairs}) < len(pairs):
            raise SettingsError("--adapter gives one name twice")
        configured = Settings.parse({"adapters": values.get("adapters", {})}).adapters
        given["adapters"] = configured | {name: source for name, _, source in pairs}
    if "tenants" in given:
        try:
            given["tenants"] = json.loads(given["tenants"])
        except ValueError:
            raise SettingsError("--tenants takes a JSON object") from None
    return Settings.parse(values | given)


def _flag(name: str) -> inspect.Parameter:
    """Values stay text, so that pydantic alone judges them."""
    field, flag = Settings.model_fields[name], f"--{name.replace('_', '-')}"
    kind: Any = str
    metavar: str | None = "VALUE"
    if name in _REPEATED_FLAGS:
        kind, (flag, metavar) = list[str], _REPEATED_FLAGS[name]
    elif field.annotation is bool:
        kind, flag, metavar = bool, f"{flag}/--no-{flag[2:]}", None
    default = str(field.default) if field.default else False
    option = typer.Option(flag, help=field.description, metavar=metavar, show_default=default)
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
