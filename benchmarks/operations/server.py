"""`loramux serve` in a child process, with the default model on the CPU, and an admin."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import httpx
import psutil

ADMIN = {"authorization": "Bearer admin-key"}
SETTINGS = {
    "device": "cpu",
    "served_name": "base",
    "tenants": {"admin": {"keys": ["admin-key"], "admin": True}},
}


class Server(NamedTuple):
    http: httpx.Client
    """An admin's."""
    process: psutil.Popen

    def find_processes(self, title: str = "") -> list[psutil.Process]:
        found = []
        for process in [self.process, *self.process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                found += [process] if title in " ".join(process.cmdline()) else []
        return found

    def count_cpu_s(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.find_processes())

    def wait_until_healthy(self) -> None:
        while self.process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                if self.http.get("/health").is_success:
                    return
            time.sleep(0.2)
        raise RuntimeError("The server has stopped")


@contextlib.contextmanager
def serving(state_dir: str, **settings: Any) -> Iterator[Server]:
    """Leaving stops it as Ctrl-C does."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        json.dump({**SETTINGS, "state_dir": state_dir, "port": port, **settings}, config)
        config.flush()
        command = [sys.executable, "-m", "loramux_serve.cli", "serve", "--config", config.name]
        with (
            psutil.Popen(command, stdout=subprocess.DEVNULL) as process,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=ADMIN, timeout=600) as http,
        ):
            try:
                (server := Server(http, process)).wait_until_healthy()
                yield server
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGINT)
