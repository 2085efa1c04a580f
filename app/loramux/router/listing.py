"""Adapters as the admin routes show them, and how a search picks among their names."""

import unicodedata
from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel

from loramux.adapters.peft.summary import AdapterSummary


class AdapterInfo(BaseModel, frozen=True):
    """One name. A folder that is not yet loaded has no version."""

    name: str
    version: str | None = None
    previous_version: str | None = None
    source: str | None = None
    shared: bool = True
    pinned: bool = False
    summary: AdapterSummary | None = None
    resident: dict[str, str] | None = {}
    """For each replica that holds the current version: `pool` or `host`. None for a tenant's own
    adapter: equal files are one version, so it would tell that another tenant is using them."""
    error: str | None = None
    """Why its folder could not be loaded, or what is damaged in the store."""


class AdapterList(BaseModel, frozen=True):
    """One page of a listing."""

    object: Literal["list"] = "list"
    data: list[AdapterInfo]
    has_more: bool
    total: int
    """The names that match the search, on all pages."""


def search_names(names: Iterable[str], search: str) -> list[str]:
    """The names that contain `search`, whatever its case, its accents and the spaces around it."""
    wanted = _fold(search).strip()
    return [name for name in names if wanted in _fold(name)]


def _fold(text: str) -> str:
    if text.isascii():
        return text.lower()
    letters = unicodedata.normalize("NFKD", text).casefold()
    unaccented = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return unaccented.replace("\N{LATIN SMALL LETTER DOTLESS I}", "i")
