"""The server's answers, for people. Whatever users wrote in them stays plain text."""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import rich
from rich.table import Column, Table
from rich.text import Text


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A cell that does not fit is folded and never cut, since it may be a version or a count."""
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None)
    for row in rows:
        table.add_row(*map(_make_cell, row))
    rich.print(table)


def print_fields(fields: Mapping[str, Any]) -> None:
    width = max([16, *map(len, fields)]) + 2
    for name, value in fields.items():
        if value not in (None, [], {}):
            print(f"{name:<{width}}{show(value)}")


def print_adapter(adapter: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(adapter)
        return
    summary = adapter.pop("summary") or {}
    adapter.pop("history", None)
    splits = {name: show_split(adapter[name]) for name in adapter if name.endswith("split")}
    print_fields(adapter | splits | summary)


def show_split(split: Sequence[Mapping[str, Any]] | None) -> list[str]:
    total = sum(side["weight"] for side in split or [])
    return [f"{side['adapter']} {100 * (side['weight'] / total):.4g}%" for side in split or []]


def show(value: object) -> str:
    if isinstance(value, dict):
        value = [f"{key}: {item}" for key, item in value.items()]
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if text.isprintable() else repr(text)


def format_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}"


def _make_cell(value: object) -> Text:
    if isinstance(value, int):
        return Text(f"{value:,}", justify="right")
    return Text("" if value is None else show(value))
