"""`loramux serve`."""

import contextlib
import io
import json
import logging
import os
import re
import shlex
import signal
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer

from loramux.api.config_keys import ConfigKeys
from loramux.api.keys import is_loopback
from loramux.config import Settings
from loramux.errors import LoramuxError, SettingsError, UnavailableError
from loramux_serve import APP_NAME, local_ray
from loramux_serve.cli.flags import read_settings, with_flags_for
from loramux_serve.defaults import complete


@with_flags_for(Settings.model_fields)
def serve(
    config: Annotated[
        Path | None, typer.Option(help="A Ray Serve config, or a YAML file of settings")
    ] = None,
    ray_address: Annotated[
        str | None, typer.Option(help="A Ray cluster to join; default: a private local one")
    ] = None,
    **flags: Any,
) -> None:
    """Start a server. Flags override the config file."""
    _start(read_settings(config, flags), ray_address)


def _start(settings: Settings, ray_address: str | None) -> None:
    _check_before_starting(settings, is_local=ray_address is None)
    if not (sys.stdout.isatty() and sys.stderr.isatty()):
        # Ray colours the name before each line of a worker's, and its count of repeated lines.
        os.environ.setdefault("RAY_COLOR_PREFIX", "0")
        os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    _interrupt_on_signals()
    with contextlib.suppress(KeyboardInterrupt), _connect(ray_address):
        _interrupt_on_signals()  # Ray has put in its own handler
        _run(settings, is_local=ray_address is None)


def _interrupt_on_signals() -> None:
    """SIGINT too: a script's `loramux serve &` begins with it ignored, and Python leaves it so."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


def _check_before_starting(settings: Settings, is_local: bool) -> None:
    if not (settings.tenants or settings.allow_open_access or is_loopback(settings.host)):
        raise SettingsError(
            f"With no tenants there are no API keys, so anyone who can reach {settings.host} could "
            "use the model and change its adapters. Configure tenants, or pass --allow-open-access"
        )
    if is_local:
        ConfigKeys(settings)
        for folder in settings.adapter_dirs:
            if not os.path.isdir(folder):  # noqa: PTH112 - never raises
                _say(f"Warning: adapter_dirs lists {folder}, which is not a folder yet")
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        try:
            socket.create_server((settings.host, settings.port), family=family).close()
        except OSError as error:
            raise SettingsError(
                f"Cannot listen on {settings.host}:{settings.port}: {error}. Try --port or --host"
            ) from None


@contextlib.contextmanager
def _connect(ray_address: str | None) -> Iterator[None]:
    if ray_address is None:
        _say("Starting Ray on this machine")
        local_ray.prepare_environment()
        with local_ray.private_ray() as address:
            _say(f"Ray is at {address} for programs that set {local_ray.STAY_ON_LOOPBACK}=0")
            yield
        return
    import ray

    _say(f"Joining Ray at {ray_address}")
    try:
        ray.init(address=ray_address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise LoramuxError(f"Ray at {ray_address} cannot be joined: {error}") from None
    yield


def _run(settings: Settings, is_local: bool) -> None:
    # Serve's throughput mode forbids calls from outside an event loop, which this process makes.
    # Ray has started, so its workers do not inherit this; Serve reads it on import.
    os.environ["RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP"] = "1"
    import ray
    from ray import serve

    from loramux_serve.app import assemble
    from loramux_serve.placement import plan_placement
    from loramux_serve.remote import identify_model

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    placement, started_at = plan_placement(settings, not is_local), time.monotonic()
    _say(
        f"Loading {settings.model} on {placement.device}: {settings.replicas} replica(s) of "
        f"{settings.tensor_parallel} shard(s). A first start also downloads it"
    )
    # The proxy would log each request again, under the route `/`. A cluster's logs are not ours.
    logs = {"enable_access_log": False} if is_local else None
    serve.start(http_options={"host": settings.host, "port": settings.port}, logging_config=logs)
    try:
        try:
            serve.run(assemble(settings, max_failures=1), name=APP_NAME)
        except RuntimeError as error:
            deployments = serve.status().applications[APP_NAME].deployments.values()
            tracebacks = "\n".join(each.message for each in deployments)
            causes = re.findall(r"loramux\.errors\.\w+: (.+)", tracebacks)
            raise LoramuxError(causes[-1] if causes else f"{error}\n{tracebacks}") from None
        router = serve.get_deployment_handle("Router", APP_NAME)

        def call_router(method: str, timeout_s: float | None = None) -> object:
            call: Any = router.call.remote(method, (), identify_model(settings))
            return call.result(timeout_s=timeout_s)

        while isinstance(call_router("check_serving"), UnavailableError):
            time.sleep(0.1)
        _say(f"Ready after {time.monotonic() - started_at:.0f} s")
        _welcome(complete(settings))
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                time.sleep(3600)
        _say("Stopping once the running requests have finished; interrupt again to stop now")
        with contextlib.suppress(TimeoutError):
            call_router("drain", settings.drain_timeout_s)
        if is_local:
            with contextlib.redirect_stdout(io.StringIO()):  # Ray reports its own actors' deaths
                serve.shutdown()
                ray.shutdown()
    finally:
        if not is_local:
            serve.delete(APP_NAME)


def _welcome(settings: Settings) -> None:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = httpx.URL(scheme="http", host=host, port=settings.port)
    model = next(iter(settings.adapters), settings.base_name)
    body = {"model": model, "messages": [{"role": "user", "content": "Why is the sky blue?"}]}
    key = ' -H "Authorization: Bearer $LORAMUX_API_KEY"' if settings.tenants else ""
    temporary = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    logs = Path(temporary, "ray/session_latest/logs/serve").resolve()  # another Ray moves it
    _say(
        f"\nServing {settings.base_name} at {url}\n"
        f"Adapters, usage and the request log are kept in {settings.state_dir}, and Ray's logs "
        f"in {logs}. Try:\n\n"
        f"  curl {url}/v1/chat/completions{key} -d {shlex.quote(json.dumps(body))}\n"
    )


def _say(text: str) -> None:
    print(text, flush=True)
