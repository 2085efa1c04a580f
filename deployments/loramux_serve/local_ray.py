"""A Ray of our own, on this machine, that contacts no other host."""

import contextlib
import logging
import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

STAY_ON_LOOPBACK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
"""Unless this is 0, a process that starts or joins Ray swaps 127.0.0.1 for the outside address."""
LOOPBACK_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    STAY_ON_LOOPBACK: "0",
}
_DEFAULTS = {
    "RAY_SERVE_LOG_TO_STDERR": "0",  # Serve's log, requests included, still goes to its files
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "1",  # there is no load balancer to wait for
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "3600",  # at Ray's 120, a reload cuts long requests
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",  # at Ray's 5, a busy machine fails to start
    "RAY_worker_niceness": "0",  # at Ray's 15, anything else on the machine starves the server
    "RAY_enable_worker_prestart": "0",  # such workers would have the wrong HOME
    "PYTHONWARNINGS": "ignore:This API is deprecated",  # Serve's controller warns about itself
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "loramux_serve:proxy_middleware",
    "NCCL_SOCKET_IFNAME": "lo",
}


def prepare_environment() -> None:
    """Call this before Ray is imported, which is when it reads some of these."""
    os.environ.update(LOOPBACK_ENVIRONMENT)
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)


def make_ray_home(folder: Path) -> None:
    """Ray asks cloud metadata addresses where it runs, unless its home folder holds this file."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")


def ensure_token(home: Path) -> Path:
    """Ray's token stays in its usual place, where `ray.init` in another process looks for it."""
    path = home / ".ray" / "auth_token"
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with os.fdopen(descriptor, "w") as file:
            file.write(secrets.token_hex(32))
    return path


@contextlib.contextmanager
def private_ray(runtime_env: Mapping[str, Any] = {}) -> Iterator[str]:
    """Start Ray, yield its address, and stop it."""
    import ray

    home = Path.home()
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        os.environ["RAY_AUTH_TOKEN_PATH"] = str(ensure_token(home))
    # Workers get the real home back, for the user's model cache and cloud credentials.
    variables = {**runtime_env.get("env_vars", {}), "HOME": str(home)}
    with tempfile.TemporaryDirectory(prefix="loramux-ray-") as ray_home:
        make_ray_home(Path(ray_home))
        os.environ["HOME"] = ray_home
        try:
            ray.init(
                address="local",
                include_dashboard=False,
                logging_level=logging.ERROR,
                runtime_env={**runtime_env, "env_vars": variables},
            )
        finally:
            os.environ["HOME"] = str(home)
        try:
            yield str(ray.get_runtime_context().gcs_address)
        finally:
            ray.shutdown()
