"""The two hashes of the store: SHA-256 names a version, and XXH3 notices damage.

SHA-256 keeps one tenant from forging another's version, but takes several times as long as loading
the adapter. So it is computed once, on the way in, and each later read is checked with XXH3, which
runs at the speed of memory. That guards against accidents, not against whoever can write the store.
"""

import hashlib
import mmap
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO, NamedTuple, Self

import xxhash
from pydantic import BaseModel, ConfigDict, ValidationError

_LARGE_FILE_BYTES = 2**20
_CHECKSUM_FIELD = re.compile(rb',"checksum":"([0-9a-f]{16})"\}\s*')
_CHECKSUM_FIELD_START = b',"checksum":'


class Record(BaseModel):
    """A JSON file of the store. Its last field, `checksum`, covers all that comes before it.

    Release 0.1.0 wrote no such field, so a record without one is taken as it is. Unknown fields are
    forbidden so that damage to the field's own name does not pass for its absence.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    def to_bytes(self) -> bytes:
        content = self.model_dump_json().encode()
        return b'%s,"checksum":"%s"}' % (content[:-1], _digest(content))

    @classmethod
    def from_bytes(cls, content: bytes | None) -> Self | None:
        """None if the file is missing or damaged."""
        if content is None:
            return None
        try:  # a checksum that does not match stays in, as an unknown field
            return cls.model_validate_json(strip_checksum(content) or content)
        except ValidationError:
            return None


def strip_checksum(content: bytes) -> bytes | None:
    """A record's JSON without that field. None unless it has one that matches."""
    if field := _CHECKSUM_FIELD.fullmatch(content, content.rfind(_CHECKSUM_FIELD_START)):
        rest = content[: field.start()] + b"}"
        return rest if _digest(rest) == field[1] else None
    return None


def _digest(content: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(content).encode()


class FileChecksum(NamedTuple):
    num_bytes: int
    xxh3: str


class Checksums(Record):
    """The format of checksums.json."""

    version: str
    files: dict[str, FileChecksum]


class VersionHasher:
    """Works out an adapter's version and checksums from its files, as they stream past."""

    def __init__(self) -> None:
        self._sha256: dict[str, str] = {}
        self._files: dict[str, FileChecksum] = {}

    def watch(self, name: str, blocks: Iterable[bytes]) -> Iterator[bytes]:
        """Pass on the blocks of one file."""
        sha256, xxh3, num_bytes = hashlib.sha256(), xxhash.xxh3_64(), 0
        # SHA-256 takes longer than reading and writing a block together, so it runs beside them.
        with ThreadPoolExecutor(1, "loramux-hash") as beside:
            hashing: list[Future[None]] = []
            for block in blocks:
                hashing.append(beside.submit(sha256.update, block))
                xxh3.update(block)
                num_bytes += len(block)
                yield block
                if len(hashing) > 1:
                    hashing.pop(0).result()
        self._sha256[name] = sha256.hexdigest()
        self._files[name] = FileChecksum(num_bytes, xxh3.hexdigest())

    def result(self) -> Checksums:
        """The version is the hash of what `sha256sum` would print for the files."""
        listing = "".join(f"{self._sha256[name]}  {name}\n" for name in sorted(self._sha256))
        version = hashlib.sha256(listing.encode()).hexdigest()[:32]
        return Checksums(version=version, files=self._files)


def checksum_file(file: BinaryIO) -> FileChecksum:
    """A large file is mapped and hashed in one call, which copies nothing and releases the GIL."""
    xxh3, num_bytes = xxhash.xxh3_64(), os.fstat(file.fileno()).st_size
    if num_bytes < _LARGE_FILE_BYTES:
        xxh3.update(file.read())
    else:
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped, memoryview(mapped) as view:
            xxh3.update(view)
    return FileChecksum(num_bytes, xxh3.hexdigest())
