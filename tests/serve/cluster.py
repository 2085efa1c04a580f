"""Real servers in child processes. Ray stays on loopback, and only our own children are killed."""

import contextlib
import itertools
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import psutil
import yaml

from loramux_serve.local_ray import LOOPBACK_ENVIRONMENT, ensure_token, make_ray_home
from tests.api.checks import Stream
from tests.api.server import read_metrics, wait_for

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
LORAMUX = [sys.executable, "-m", "loramux_serve.cli"]
START_TIMEOUT_S = 280


def free_port():
    """Not one of the system's or Ray's own range, which Ray's start could take before Serve."""
    for port in random.SystemRandom().sample(range(20_000, 30_000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


class Cluster:
    """A home folder, an environment and a port. Whatever is started in it ends with it."""

    def __enter__(self):
        self.home = Path(tempfile.mkdtemp(prefix="lm"))  # short, since Ray puts sockets under it
        (self.home / "log").touch()
        make_ray_home(self.home)
        ensure_token(self.home)
        cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "XDG_DATA"))}
        self.env = {
            "HF_HOME": str(cache / "huggingface"),
            **inherited,
            **LOOPBACK_ENVIRONMENT,
            "HOME": str(self.home),
            "RAY_TMPDIR": str(self.home),
            "RAY_ADDRESS": "local",
            "CUDA_VISIBLE_DEVICES": "",
        }
        self.logs = self.home / "ray/session_latest/logs"
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=120)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self._started = []
        return self

    def __exit__(self, failure, *_):
        if failure:
            print(self.log())
        self.http.close()
        processes = self.processes("")
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for process in self._started:
            process.wait()
        shutil.rmtree(self.home, ignore_errors=True)

    def write_config(self, **args):
        """The repository's own serve_config.yaml, on our port and with more settings."""
        config = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
        config["http_options"]["port"] = self.port
        config["applications"][0]["args"].update(args)
        (path := self.home / "config.yaml").write_text(yaml.safe_dump(config))
        return path

    def start(self, *command):
        with (self.home / "log").open("a") as log:
            process = subprocess.Popen(
                list(map(str, command)), env=self.env, cwd=self.home, stdout=log, stderr=log
            )
        self._started.append(process)
        return process

    def run(self, *command):
        """Run a command to its end, and return what it printed."""
        result = subprocess.run(
            list(map(str, command)), env=self.env, cwd=self.home, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def use_production_set_up(self):
        """HAProxy's files and side ports are fixed unless told otherwise, and would be shared."""
        files = {
            "CONFIG_FILE_LOC": "haproxy.cfg",
            "SOCKET_PATH": "admin.sock",
            "EXPORTER_SOCKET_PATH": "exporter.sock",
            "METRICS_SOCKET_PATH": "metrics.sock",
            "SERVER_STATE_BASE": "",
            "SERVER_STATE_FILE": "server-state",
        }
        own = {name: self.home / "haproxy" / file for name, file in files.items()}
        own |= {"METRICS_PORT": free_port(), "STATS_PORT": free_port()}
        self.env |= {f"RAY_SERVE_HAPROXY_{name}": str(value) for name, value in own.items()}
        self.env["RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE"] = "1"  # so that the logs can be read
        self.env |= {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1", "RAY_SERVE_ENABLE_HA_PROXY": "1"}

    def serve(self, launcher=(), **args):
        """Start `loramux serve`, and let later commands join its Ray."""
        config = self.write_config(**args)
        server = self.server = self.start(*launcher, *LORAMUX, "serve", "--config", config)
        wait_for(lambda: "Try:" in self.log() or server.poll() is not None, START_TIMEOUT_S)
        assert server.poll() is None, self.log()
        self.env["RAY_ADDRESS"] = self.log().split("Ray is at ")[1].split()[0]
        return server

    def log(self):
        return (self.home / "log").read_text()

    def serve_log(self, component):
        return "".join(log.read_text() for log in self.logs.glob(f"serve/*{component}*"))

    def status(self):
        """Empty while the server does not answer."""
        with contextlib.suppress(httpx.HTTPError):
            return self.http.get("/v1/status", timeout=5).raise_for_status().json()
        return {}

    def serving(self):
        replicas = self.status().get("replicas", [])
        return {each["name"]: each for each in replicas if each["state"] == "serving"}

    def wait_for_replicas(self, count, without=()):
        def has_them():
            names = self.serving().keys()
            return len(names) == count and names.isdisjoint(without)

        wait_for(has_them, START_TIMEOUT_S)

    def metrics(self):
        return read_metrics(self.http.get("/metrics").text)

    def processes(self, title):
        """Those of our descendants whose title contains `title`, oldest first."""
        found = []
        for root in self._started:
            if root.poll() is None:
                parent = psutil.Process(root.pid)
                for process in [parent, *parent.children(recursive=True)]:
                    with contextlib.suppress(psutil.Error):
                        found += [process] if title in " ".join(process.cmdline()) else []
        return sorted(found, key=lambda process: process.create_time())


class Streams:
    """Greedy and seeded streams that a test disturbs once each has begun."""

    OPTIONS = ({"temperature": 0}, {"temperature": 1.0, "seed": 1}, {"temperature": 0.7, "seed": 2})

    def __init__(self, cluster, models, max_tokens):
        def start(case):
            model, options = case
            return Stream(cluster.client, model, [40, 7, 8, 9], max_tokens, **options).read(1)

        with ThreadPoolExecutor(32) as pool:
            self._streams = list(pool.map(start, itertools.product(models, self.OPTIONS)))

    def finish(self):
        return [(each.read().token_ids, each.text) for each in self._streams]
