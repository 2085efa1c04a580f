"""Adapters on the Hugging Face hub, whose client supplies the token, time-outs and retries."""

import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Self
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub import errors as hub_errors

from loramux.adapters.files import (
    ADAPTER_FILES,
    MARKS,
    check_size,
    list_adapter_files,
    read_blocks,
    refusal,
    select_from_tree,
)
from loramux.adapters.sources.source import Files
from loramux.errors import AdapterError, LoramuxError, UnavailableError
from loramux.progress import LateBar

_TIMEOUT_S = 30
_RETRY_DELAYS_S: tuple[float, ...] = (0.5, 2.0)
_MOST_LISTED_FILES = 1000  # past this, or with none, the hub's listing may leave files out
_URL = re.compile(
    r"hf://(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/pr/\d+|\w[^/]*))?"
    r"(?:/(?P<subfolder>.*))?"
)


@dataclass(frozen=True)
class HubSource:
    label: str
    repository: str
    revision: str | None
    subfolder: PurePosixPath

    @classmethod
    def parse(cls, url: str) -> Self:
        """Read `hf://owner/repository[@revision][/subfolder]`; a slash in a revision is `%2F`."""
        found = _URL.fullmatch(url)
        subfolder = PurePosixPath(found["subfolder"] or "") if found else PurePosixPath()
        if found is None or subfolder.is_absolute() or ".." in unquote(url).split("/"):
            raise AdapterError(
                f"The source {url!r} is not hf://owner/repository[@revision][/subfolder]", "source"
            )
        revision = unquote(found["revision"]) if found["revision"] else None
        return cls(url, found["repository"], revision, subfolder)

    def read_files(self) -> Files:
        # Not the hub's own cache, where a removed adapter would go on taking up the disk.
        with tempfile.TemporaryDirectory(prefix="loramux-") as downloads:
            with self._explaining_failures():
                paths = self._fetch(downloads)
            for name, path in paths.items():
                with path.open("rb", buffering=0) as file:
                    yield name, read_blocks(file)

    def _download(self, downloads: str) -> dict[str, Path]:
        info = huggingface_hub.HfApi().model_info(
            self.repository, revision=self.revision, timeout=_TIMEOUT_S
        )
        commit = info.sha  # so that a push meanwhile cannot mix two adapters' files
        tree = [PurePosixPath(file.rfilename) for file in info.siblings or []]
        if not 0 < len(tree) <= _MOST_LISTED_FILES:
            # Not the client's paged listing, which has no time-out.
            for name in ADAPTER_FILES:
                with suppress(hub_errors.EntryNotFoundError):
                    self._measure(name, commit)
                    tree.append(self.subfolder / name)
        names = select_from_tree(tree, self.subfolder, self.label)
        for name in names:
            check_size(name, self._measure(name, commit))
        return {name: self._get(name, revision=commit, cache_dir=downloads) for name in names}

    def _measure(self, name: str, commit: str | None) -> int:
        file = str(self.subfolder / name)
        url = huggingface_hub.hf_hub_url(self.repository, file, revision=commit)
        return huggingface_hub.get_hf_file_metadata(url, timeout=_TIMEOUT_S).size or 0

    def _get(self, name: str, **options: Any) -> Path:
        file = str(self.subfolder / name)
        return Path(
            huggingface_hub.hf_hub_download(self.repository, file, tqdm_class=LateBar, **options)
        )

    def _find_cached(self) -> dict[str, Path]:
        for mark in MARKS:
            with suppress(hub_errors.LocalEntryNotFoundError):
                folder = self._get(mark, revision=self.revision, local_files_only=True).parent
                return {name: folder / name for name in list_adapter_files(folder, self.label)}
        cause = "HF_HUB_OFFLINE is set, and the hub's cache does not hold it"
        raise refusal(self.label, cause, "Fetch it with `hf download` first")

    def _fetch(self, downloads: str) -> dict[str, Path]:
        """The client resumes a broken download by itself, but tries a listing only once."""
        if huggingface_hub.is_offline_mode():
            return self._find_cached()
        for delay_s in _RETRY_DELAYS_S:
            with suppress(UnavailableError), self._explaining_failures():
                return self._download(downloads)
            time.sleep(delay_s)
        return self._download(downloads)

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except LoramuxError:
            raise
        except hub_errors.RevisionNotFoundError:
            cause = f"the repository has no revision {self.revision!r}"
            raise refusal(self.label, cause, "Give a branch, a tag or a commit") from None
        except hub_errors.GatedRepoError:
            remedy = "Accept its terms on the hub with the account of the server's HF_TOKEN"
            raise refusal(self.label, "the repository is gated", remedy) from None
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (400, 401, 403, 404) or isinstance(error, hub_errors.HFValidationError):
                raise refusal(
                    self.label,
                    "the hub has no such repository, or does not let this server read it",
                    "Check the name and the server's HF_TOKEN; write a folder as ./folder",
                ) from None
            raise UnavailableError(f"{self.label} cannot be downloaded: {error}") from error
