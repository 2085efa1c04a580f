"""The whole server on a private Ray, with stand-in shards and an admin."""

import contextlib
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

from loramux_serve import APP_NAME, local_ray

ADMIN = {"authorization": "Bearer admin-key"}
SETTINGS = {
    "device": "cpu",
    "served_name": "base",
    "tenants": {"admin": {"keys": ["admin-key"], "admin": True}},
}


@contextlib.contextmanager
def start_ray() -> Iterator[None]:
    local_ray.prepare_environment()
    hook = {
        "worker_process_setup_hook": "benchmarks.stand_in_shards.replace_shards",
        "env_vars": {"PYTHONPATH": str(Path(__file__).parents[2])},
    }
    with local_ray.private_ray(hook):
        yield


@contextlib.contextmanager
def serving(state_dir: str, **settings: Any) -> Iterator[httpx.Client]:
    """An admin's client of a server that is ready. Leaving stops the server cleanly."""
    from ray import serve

    from loramux_serve import build_app

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        serve.run(build_app({**SETTINGS, "state_dir": state_dir, **settings}), name=APP_NAME)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=ADMIN, timeout=600) as http:
            while not http.get("/health").is_success:
                time.sleep(0.1)
            yield http
    finally:
        serve.shutdown()
