"""What a client of the server may load: folders under `adapter_dirs`, and `allowed_sources`."""

import os
from collections.abc import Iterable
from itertools import product
from pathlib import Path

from loramux.adapters.files import MARKS
from loramux.adapters.ref import is_valid_name
from loramux.adapters.sources.folder import FolderSource, lies_within
from loramux.adapters.sources.parse import is_hub_id, parse_source
from loramux.adapters.sources.source import Source
from loramux.config import Settings, TenantTerms
from loramux.errors import ForbiddenError, RequestError, SettingsError


class AdapterDirs:
    """Folders of adapters, each served under its relative path. The first that has it wins."""

    def __init__(self, adapter_dirs: Iterable[Path]) -> None:
        self._roots = tuple(adapter_dirs)

    def find(self, name: str) -> FolderSource | None:
        # Hidden folders are where tools write before they rename, so this rules out more than "..".
        if not is_valid_name(name) or any(part[:1] in ("", ".") for part in name.split("/")):
            return None
        for root in self._roots:
            folder = root / name
            # Unlike pathlib's, this test never raises.
            is_marked = any(map(os.path.isfile, (folder / mark for mark in MARKS)))
            if is_marked and lies_within(folder, self._roots):
                return FolderSource(folder, self._roots)
        return None

    def names(self) -> list[str]:
        """Every name that `find` knows, short of those reached through a linked parent folder."""
        candidates = set()
        for root in self._roots:
            for parent, children, _ in os.walk(root):
                children[:] = [child for child in children if not child.startswith(".")]
                candidates |= {
                    Path(parent, child).relative_to(root).as_posix() for child in children
                }
        return sorted(filter(self.find, candidates))


class SourcePolicy:
    """Turns a client's text into a source, or refuses it without telling whether it exists."""

    def __init__(self, adapter_dirs: Iterable[Path], allowed_sources: Iterable[str]) -> None:
        allowed = list(allowed_sources)
        self._prefixes = [entry for entry in allowed if "://" in entry]
        folders = [Path(entry).expanduser().absolute() for entry in allowed if "://" not in entry]
        self._roots = (*adapter_dirs, *folders)

    def parse(self, text: str) -> Source:
        """A relative path is looked for under each allowed folder, then from the working folder."""
        if "://" in text:
            if self._allows_url(text):
                return parse_source(text)
        elif text and text.isprintable():
            path = Path(os.path.expanduser(text))  # noqa: PTH111 - never raises
            candidates = [*(root / path for root in self._roots), path.absolute()]
            allowed = [folder for folder in candidates if lies_within(folder, self._roots)]
            existing = list(filter(os.path.exists, allowed))
            if not existing and is_hub_id(text) and self._allows_url(f"hf://{text}"):
                return parse_source(f"hf://{text}")
            if allowed:
                return FolderSource((existing or allowed)[0], self._roots)
        raise ForbiddenError(
            f"The source {text[:300]!r} is not under adapter_dirs and matches no entry of "
            "allowed_sources. Add it to one of those settings, or upload the adapter's files",
            "source",
        )

    def _allows_url(self, url: str) -> bool:
        """Prefixes match whole components: `hf://acme` does not admit `hf://acme-labs/x`."""
        if not {".", ".."}.isdisjoint(url.split("/")):
            return False
        for prefix in self._prefixes:
            stem = prefix.removesuffix("/")
            is_repository = stem.startswith("hf://") and url.startswith(f"{stem}@")
            if url == stem or url.startswith(f"{stem}/") or is_repository:
                return True
        return False


def check_privacy(name: str, terms: TenantTerms, settings: Settings) -> None:
    """Refuse terms under which one tenant could load another's adapters by their path."""
    shared = [str(folder) for folder in settings.adapter_dirs]
    own = [str(folder) for folder in terms.adapter_dirs]
    for prefix in [*shared, *own, *([] if terms.admin else terms.allowed_sources)]:
        if settings.state_dir and _contains(prefix, settings.state_dir):
            raise SettingsError(
                f"state_dir lies under {prefix}, so a tenant could load another's adapter by its "
                "path. Move one of the two",
                "state_dir",
            )
    for folder, prefix in product(own, shared):
        if _contains(prefix, folder):
            raise SettingsError(
                f"The folder {folder} of the tenant {name!r} lies under {prefix}, which the "
                "server's adapter_dirs serves to every tenant. Move one of the two",
                "adapter_dirs",
            )


def check_grantable(name: str, terms: TenantTerms, settings: Settings) -> None:
    """For terms that came over HTTP: an admin's key grants no source that it may not name."""
    folders = [str(folder) for folder in terms.adapter_dirs]
    granted = {"allowed_sources": terms.allowed_sources, "adapter_dirs": folders}
    allowed = [*settings.allowed_sources, *map(str, settings.adapter_dirs)]
    for field, places in granted.items():
        for place in places:
            if not any(_contains(prefix, place) for prefix in allowed):
                message = f"{place[:300]!r} is not under the server's own allowed_sources"
                raise ForbiddenError(message, field)
    try:
        check_privacy(name, terms, settings)
    except SettingsError as error:
        raise RequestError(error.message, error.param) from None


def _contains(prefix: str, place: str) -> bool:
    if "://" in prefix or "://" in place:
        return f"{place}/".startswith(prefix.removesuffix("/") + "/")
    return lies_within(Path(place).expanduser(), [Path(prefix).expanduser()])
