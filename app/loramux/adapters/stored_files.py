"""The one way to read the files of a stored adapter."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from loramux.adapters.files import ADAPTER_FILES
from loramux.adapters.storage import S3Storage, is_s3


@contextmanager
def local_folder(location: str, names: Collection[str] = ADAPTER_FILES) -> Iterator[Path]:
    """Yield a folder with those of `names` that `location` has, downloading them from S3."""
    if not is_s3(location):
        yield Path(location).expanduser()
        return
    storage = S3Storage(location)
    with tempfile.TemporaryDirectory(prefix="loramux-") as folder:
        for name in storage.files("").keys() & names:
            with Path(folder, name).open("wb") as file:
                file.writelines(storage.stream(name))
        yield Path(folder)
