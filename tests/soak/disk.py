"""A disk for `state_dir` that the soak can fill without harm to the machine's own."""

import contextlib
import os
import resource
import subprocess
from pathlib import Path

import psutil


def choose_disk(folder, size_mib):
    folder.mkdir()
    disk = SmallFileSystem(folder, size_mib)
    with contextlib.suppress(OSError):
        if subprocess.run([*disk.launcher, "true"], capture_output=True).returncode == 0:
            return disk
    return FileSizeLimit(folder)


class SmallFileSystem:
    """A tmpfs that only the server sees, and that vanishes with it."""

    error = "No space left on device"

    def __init__(self, folder, size_mib):
        self.folder = folder
        as_root = ["--map-root-user"] if os.geteuid() else []
        mount_and_run = f'mount -t tmpfs -o size={size_mib}m soak "$0" && exec "$@"'
        self.launcher = ["unshare", *as_root, "--mount", "sh", "-c", mount_and_run, str(folder)]

    def seen_by(self, server):
        return Path(f"/proc/{server.pid}/root{self.folder}")

    def fill(self, cluster):
        """Call it again and again: the store's collection frees space."""
        ballast = self.seen_by(cluster.server) / "ballast"
        with ballast.open("ab") as file, contextlib.suppress(OSError):
            space = os.fstatvfs(file.fileno())
            os.posix_fallocate(file.fileno(), file.tell(), space.f_bavail * space.f_frsize)

    def free(self, cluster):
        (self.seen_by(cluster.server) / "ballast").unlink(missing_ok=True)


class FileSizeLimit:
    """Where nothing may be mounted: the kernel lets the store's writers grow no file."""

    error = "File too large"
    launcher = ()

    def __init__(self, folder):
        self.folder = folder

    def seen_by(self, server):
        return self.folder

    def fill(self, cluster):
        self._limit(cluster, 0)

    def free(self, cluster):
        self._limit(cluster, resource.getrlimit(resource.RLIMIT_FSIZE)[0])

    def _limit(self, cluster, num_bytes):
        _, ceiling = resource.getrlimit(resource.RLIMIT_FSIZE)
        for process in cluster.processes("loramux:Ingress") + cluster.processes("loramux:Router"):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.rlimit(resource.RLIMIT_FSIZE, (num_bytes, ceiling))
