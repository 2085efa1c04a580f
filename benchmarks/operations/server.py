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
PROGRAM = """
import functools, os, sys
from loramux_serve import cli, local_ray
if hook := sys.argv.pop():
    variables = {"PYTHONPATH": os.pathsep.join(sys.path)}
    runtime_env = {"worker_process_setup_hook": hook, "env_vars": variables}
    local_ray.private_ray = functools.partial(local_ray.private_ray, runtime_env)
cli.main()
"""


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
def serving(state_dir: str, worker_hook: str = "", **settings: Any) -> Iterator[Server]:
    """Each of Ray's workers first calls `worker_hook`. Leaving stops the server as Ctrl-C does."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        json.dump({**SETTINGS, "state_dir": state_dir, "port": port, **settings}, config)
        config.flush()
        command = [sys.executable, "-c", PROGRAM, "serve", "--config", config.name, worker_hook]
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
