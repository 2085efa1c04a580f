"""An adapter under a prefix of an S3 bucket."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from loramux.adapters.files import check_size, is_adapter, list_stored_files, refusal, select_files
from loramux.adapters.sources.source import Files, changed_meanwhile
from loramux.adapters.storage import S3Storage
from loramux.errors import UnavailableError


@dataclass(frozen=True)
class S3Source:
    label: str

    def read_files(self) -> Files:
        storage = S3Storage(self.label)
        with self._explaining_failures():
            files = list_stored_files(storage, "")
            folders = [] if is_adapter(files) else storage.folders("")[-20:]
            nested = [folder for folder in folders if is_adapter(storage.files(folder))]
        if not files and not folders:
            raise refusal(self.label, "nothing is stored there", "Check the bucket and the prefix")
        names = select_files(files, self.label, nested)
        for name in names:
            check_size(name, files[name].num_bytes)
        for name in names:
            yield name, self._read(storage, name)
        if not {(name, files[name]) for name in names} <= list_stored_files(storage, "").items():
            raise changed_meanwhile(self.label)

    def _read(self, storage: S3Storage, name: str) -> Iterator[bytes]:
        with self._explaining_failures():
            yield from storage.stream(name)

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        """A 503 asks the client to try again, so it is kept for failures that may pass."""
        try:
            yield
        except UnavailableError as error:
            cause = error.__cause__
            if isinstance(cause, PermissionError) or type(cause).__name__ == "NoCredentialsError":
                remedy = "Check the server's keys, which must allow listing and reading"
                raise refusal(self.label, f"S3 denies access ({cause})", remedy) from None
            number = getattr(cause, "errno", None)
            if isinstance(cause, FileNotFoundError) or number == errno.EBUSY:  # s3fs's FileExpired
                raise changed_meanwhile(self.label) from None
            if number in (errno.EINVAL, errno.ENAMETOOLONG):
                raise refusal(self.label, f"S3 refuses it ({cause})", "Check the URL") from None
            raise
