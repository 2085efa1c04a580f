"""How an adapter is referred to: by users with a name, and inside the server by its version."""

from typing import NamedTuple

from loramux.adapters.limits import MAX_NAME_LENGTH
from loramux.errors import AdapterError


class AdapterRef(NamedTuple):
    """One immutable version of an adapter, and the place where the store keeps its files."""

    version: str
    location: str


def is_valid_name(name: str) -> bool:
    return 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and "@" not in name


def check_name(name: str) -> None:
    if not is_valid_name(name):
        raise AdapterError(
            f"{name[:MAX_NAME_LENGTH]!r} cannot name an adapter: a name is 1 to {MAX_NAME_LENGTH} "
            "printable characters, without '@'",
            "name",
        )


def check_new_name(name: str, base_name: str) -> None:
    """A server asks more of a name that is being added than of one that its store holds."""
    check_name(name)
    if name.isspace():
        raise AdapterError("A name of only spaces cannot name an adapter", "name")
    if name == base_name:
        raise AdapterError(f"{name!r} is the name of the base model", "name")
