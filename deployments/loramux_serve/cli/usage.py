"""`loramux usage`."""

import calendar
import csv
import sys
from datetime import datetime
from typing import Annotated

import typer

from loramux.errors import RequestError
from loramux_serve.cli.client import DEFAULT_URL, ApiKey, AsJson, Client, Url
from loramux_serve.cli.printing import print_json, print_table

_GROUPS = ("day", "tenant", "adapter")
_COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")


def usage(
    month: Annotated[
        datetime | None, typer.Option(formats=["%Y-%m"], help="In place of --start and --end")
    ] = None,
    start: Annotated[str | None, typer.Option(help="The first day, as YYYY-MM-DD in UTC")] = None,
    end: Annotated[str | None, typer.Option(help="The last day, which is included")] = None,
    group_by: Annotated[str, typer.Option(help="Between commas")] = "tenant,adapter,day",
    tenant: Annotated[str | None, typer.Option(help="With an admin key: only its usage")] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV")] = False,
) -> None:
    """Show requests and tokens: with an admin key every tenant's, and otherwise your own."""
    if as_json and as_csv:
        raise RequestError("Give --json or --csv, not both")
    if month:
        if start or end:
            raise RequestError("Give --month, or --start and --end, not both")
        _, num_days = calendar.monthrange(month.year, month.month)
        start, end = f"{month:%Y-%m}-01", f"{month:%Y-%m}-{num_days}"
    given = {"start": start, "end": end, "group_by": group_by}
    query = {name: value for name, value in given.items() if value is not None}
    data = Client(url, api_key, tenant).call("GET", "/v1/usage", params=query)["data"]
    if as_json:
        print_json(data)
        return
    columns = [*(name for name in _GROUPS if name in group_by), *_COUNTS]
    rows = [[row[name] for name in columns] for row in data]
    if as_csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerows([columns, *([_as_text(cell) for cell in row] for row in rows)])
    else:
        print_table([name.removesuffix("_tokens") for name in columns], rows)


def _as_text(cell: object) -> object:
    """A tenant chooses its adapters' names, and a spreadsheet would run one that is a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
