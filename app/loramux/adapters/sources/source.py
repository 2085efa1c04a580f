"""What every source of an adapter offers: its files, as blocks of bytes for the store to copy."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from loramux.adapters.files import refusal
from loramux.errors import AdapterError

Files = Iterator[tuple[str, Iterable[bytes]]]


class Source(Protocol):
    @property
    def label(self) -> str:
        """Where the adapter is from, for messages and listings."""

    def read_files(self) -> Files:
        """Yield each file's name and blocks. Use up one file before asking for the next."""


def changed_meanwhile(label: str) -> AdapterError:
    cause = "its files changed while they were copied"
    return refusal(label, cause, "Try again once they are written")
