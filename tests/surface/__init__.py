"""Lists all that a program can be written against, one promise to a line.

Each argument, flag and field has a line of its own, so an addition never changes an older line.
A line with ` needs ` is the reverse of a promise: it names what a caller must give.
"""

import tempfile

from tests.api.server import Server
from tests.surface import declared, observed

ADMIN_KEY, USER_KEY = "admin-key", "user-key"


def list_surface(zoo, known=()):
    """`known` are earlier lines: their import paths are tried even if no page uses them now."""
    entry = zoo["rank_3"]
    settings = {
        "adapters": {"sql": entry.adapter},
        "allowed_sources": [str(entry.adapter)],
        "tenants": {
            "root": {"keys": [ADMIN_KEY], "admin": True},
            "user": {"keys": [USER_KEY], "tokens_per_minute": 1},
        },
    }
    with tempfile.TemporaryDirectory() as state, Server(entry.base, state, **settings) as server:
        groups = {
            "python": declared.python_names(),
            "import": declared.import_paths(known),
            "setting": declared.settings(),
            "command": [*declared.commands(), *observed.printed(server, entry, ADMIN_KEY)],
            "http": [
                *declared.requests(server.http.get("/openapi.json").json()),
                *observed.responses(server, entry, ADMIN_KEY, USER_KEY),
            ],
            "error": declared.error_codes(),
            "metric": observed.metrics(server, ADMIN_KEY),
        }
        surface = {f"{group}: {line}" for group, lines in groups.items() for line in lines}
    return surface - _typed_fields(surface)


def find_breaks(promised, surface):
    """The lines of `promised` that `surface` does not keep, and what it newly asks of callers."""
    kept, old = surface | _typed_fields(surface), promised | _typed_fields(promised)

    def is_kept(line):
        field, _, form = line.partition(" as ")
        wider = form.split(" ")[0]  # any string, in place of a few listed ones
        if " takes " in field and wider == "integer" and f"{field} as number" in kept:
            return True
        return " needs " in line or line in kept or f"{field} as {wider}" in kept

    demands = [line for line in surface - promised if line.partition(" needs ")[0] in old]
    return sorted(
        [line for line in promised if not is_kept(line)]
        + [line for line in demands if " needs " in line]
    )


def _typed_fields(lines):
    return {line.partition(" as ")[0] for line in lines if " as " in line}
