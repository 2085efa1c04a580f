"""The one way to read the files of a stored adapter. It checks them, so damage is never served.

Packing, composition, and whatever reads an adapter's tokenizer all come through `local_folder`.
"""

import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from loramux.adapters.checksums import Checksums, FileChecksum, VersionHasher, checksum_file
from loramux.adapters.downloads import download
from loramux.adapters.files import ADAPTER_FILES, list_stored_files, read_blocks
from loramux.adapters.storage import FileInfo, S3Storage, Storage, open_storage
from loramux.errors import DamagedAdapterError, UnavailableError

CHECKSUMS = "checksums.json"

_STORED_LOCATION = re.compile(r"(?P<root>.*)/versions/(?P<version>[0-9a-f]{32})", re.DOTALL)


def local_folder(
    location: str, names: Collection[str] = ADAPTER_FILES
) -> AbstractContextManager[Path]:
    """Enter a local folder with those of `names` that the adapter at `location` has.

    For a version in a store, they are checked while the block runs, and leaving it raises
    `DamagedAdapterError` if any has changed. So use what the block has read only after it.
    Any other folder is taken as it is.
    """
    if found := _STORED_LOCATION.fullmatch(location):
        storage = open_storage(found["root"], durable=False)
        return StoredFiles(storage, found["version"]).open(names)
    return nullcontext(Path(location).expanduser())


class StoredFiles:
    """The folder of one version in a store."""

    def __init__(self, storage: Storage, version: str) -> None:
        self._storage, self._version = storage, version
        self._folder = f"versions/{version}"

    @contextmanager
    def open(self, names: Collection[str] = ADAPTER_FILES) -> Iterator[Path]:
        """See `local_folder`. Files other than `names` are checked by their size alone."""
        listing = self._list()
        expected = (self._read_checksums() or self._derive_checksums(listing)).files
        self._compare_sizes(listing, expected)
        wanted = {name: info for name, info in listing.items() if name in names}
        with self._fetch(wanted) as folder, ExitStack() as stack:
            # Opened before the block opens them. Otherwise it could read a damaged file, and the
            # check the sound one that an upload has just put in its place.
            with self._reading():
                files = {name: stack.enter_context((folder / name).open("rb")) for name in wanted}
            thread = stack.enter_context(ThreadPoolExecutor(1, "loramux-check"))
            check = thread.submit(self._compare_contents, files, expected)
            try:
                yield folder
            finally:
                check.result()  # if the block has failed too, damage is the true cause

    def _list(self) -> dict[str, FileInfo]:
        listing = list_stored_files(self._storage, self._folder)
        if listing.keys().isdisjoint(ADAPTER_FILES):
            raise self._damage("its files are missing")
        return {name: info for name, info in listing.items() if name in ADAPTER_FILES}

    def _fetch(self, files: Mapping[str, FileInfo]) -> AbstractContextManager[Path]:
        if isinstance(self._storage, S3Storage):
            return download(self._storage, self._folder, files)
        return nullcontext(Path(self._storage.root, self._folder))

    def _read_checksums(self) -> Checksums | None:
        (content,) = self._storage.read([f"{self._folder}/{CHECKSUMS}"])
        checksums = Checksums.from_bytes(content)
        return checksums if checksums and checksums.version == self._version else None

    def _derive_checksums(self, listing: Mapping[str, FileInfo]) -> Checksums:
        """The slow check, against the version itself. It saves the checksums for next time.

        This is for a version that release 0.1.0 stored, or whose checksums are what is damaged.
        """
        hasher = VersionHasher()
        with self._fetch(listing) as folder, self._reading():
            for name in listing:
                with (folder / name).open("rb", buffering=0) as file:
                    deque(hasher.watch(name, read_blocks(file)), maxlen=0)
            checksums = hasher.result()
            if checksums.version != self._version:
                raise self._damage("one of its files has been changed, cut short or deleted")
        with suppress(UnavailableError):  # this process may only be allowed to read
            self._storage.write(f"{self._folder}/{CHECKSUMS}", checksums.to_bytes())
        return checksums

    def _compare_sizes(
        self, listing: Mapping[str, FileInfo], expected: Mapping[str, FileChecksum]
    ) -> None:
        for name in sorted({*listing, *expected}):
            if name not in listing:
                raise self._damage(f"{name} is missing")
            if name not in expected:
                raise self._damage(f"{name} has been added to it")
            found_bytes, stored_bytes = listing[name].num_bytes, expected[name].num_bytes
            if found_bytes != stored_bytes:
                raise self._damage(f"{name} has {found_bytes:,} bytes, not {stored_bytes:,}")

    def _compare_contents(
        self, files: Mapping[str, BinaryIO], expected: Mapping[str, FileChecksum]
    ) -> None:
        with self._reading():
            for name, file in files.items():
                if checksum_file(file) != expected[name]:
                    raise self._damage(f"{name} has changed since it was stored")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._damage(f"a file cannot be read ({error})") from None

    def _damage(self, cause: str) -> DamagedAdapterError:
        return DamagedAdapterError(
            f"The adapter store is damaged at {self._storage.root}/{self._folder}: {cause}. "
            "Add the adapter again to mend it",
            version=self._version,
        )
