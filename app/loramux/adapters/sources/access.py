"""What a client of the server may load: folders under `adapter_dirs`, and `allowed_sources`."""

import os
from collections.abc import Iterable
from pathlib import Path

from loramux.adapters.files import CONFIG
from loramux.adapters.ref import is_valid_name
from loramux.adapters.sources.folder import FolderSource, lies_within
from loramux.adapters.sources.parse import is_hub_id, parse_source
from loramux.adapters.sources.source import Source
from loramux.errors import ForbiddenError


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
            has_config = os.path.isfile(folder / CONFIG)  # noqa: PTH113 - never raises
            if has_config and lies_within(folder, self._roots):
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
