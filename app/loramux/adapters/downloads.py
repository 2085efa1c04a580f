"""Downloads from an S3 store, shared by the processes of one machine.

The shards of a replica all read an adapter at the same moment. The first to ask for a file
downloads it, and leaves a hard link to it in a folder that the others know. They wait for that
folder's lock, and then link to the same file. So nobody's copy can be deleted while it is read.
"""

import fcntl
import hashlib
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from loramux.adapters.storage import FileInfo, S3Storage, reporting

LINGER_S = 10.0
"""How long a download waits on disk for a shard that is late."""
_SLOWEST_DOWNLOAD_S = 3600


@contextmanager
def download(storage: S3Storage, folder: str, files: Mapping[str, FileInfo]) -> Iterator[Path]:
    """Yield a private local folder that holds `files`, which a listing of `folder` has shown."""
    with reporting(tempfile.gettempdir()):
        private = Path(tempfile.mkdtemp(prefix="loramux-"))
    shares = {name: _find_share(f"{storage.root}/{folder}/{name}", files[name]) for name in files}
    try:
        for name, share in shares.items():
            with reporting(private.parent):
                (private / name).parent.mkdir(exist_ok=True)
                _fetch(storage, f"{folder}/{name}", share, private / name)
        yield private
    except BaseException:
        for share in shares.values():  # the download itself may be what is wrong
            shutil.rmtree(share, ignore_errors=True)
        raise
    finally:
        shutil.rmtree(private, ignore_errors=True)
        if shares:
            sweeper = threading.Timer(LINGER_S + 1, _sweep, [_shares_root()])
            sweeper.daemon = True
            sweeper.start()


def _fetch(storage: S3Storage, path: str, share: Path, target: Path) -> None:
    with _taking_turns(share) as is_shared:
        if is_shared and _link(share / "file", target):
            return
        with target.open("wb") as file:
            file.writelines(storage.stream(path))
        if is_shared:
            _link(target, share / "file")


@contextmanager
def _taking_turns(share: Path) -> Iterator[bool]:
    """Hold the lock of `share`. False if this process must do without sharing."""
    descriptor, is_locked = None, False
    with suppress(OSError):
        share.parent.mkdir(mode=0o700, exist_ok=True)
        if _is_ours(share.parent):
            share.mkdir(exist_ok=True)
            descriptor = os.open(share, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            is_locked = True
    try:
        yield is_locked
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _link(existing: Path, new: Path) -> bool:
    try:
        os.link(existing, new)
    except OSError:
        return False
    return True


def _sweep(root: Path) -> None:
    """Delete old downloads, also those of processes that have ended."""
    with suppress(OSError):
        for share in root.iterdir() if _is_ours(root) else ():
            with suppress(OSError):
                linger_s = LINGER_S if (share / "file").exists() else _SLOWEST_DOWNLOAD_S
                if time.time() - share.stat().st_mtime > linger_s:
                    shutil.rmtree(share)


def _find_share(url: str, info: FileInfo) -> Path:
    """An object that has been replaced gets another folder."""
    return _shares_root() / hashlib.sha256(repr((url, info)).encode()).hexdigest()


def _shares_root() -> Path:
    return Path(tempfile.gettempdir(), f"loramux-downloads-{os.getuid()}")


def _is_ours(folder: Path) -> bool:
    """Another user could have made a folder of that name, to read tenants' adapters."""
    return folder.lstat().st_uid == os.getuid()
