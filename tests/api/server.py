"""The whole server in one process, without Ray: real router, ingress, HTTP and engines."""

import asyncio
import itertools
import json
import math
import pickle
import socket
import ssl
import threading
import time

import httpx
import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from loramux.adapters.registry.name_index import NameIndex
from loramux.api.app import create_app
from loramux.config import Settings
from loramux.engine.engine import Engine
from loramux.errors import UnavailableError
from loramux.gateway.gateway import Gateway
from loramux.gateway.state import open_store
from loramux.models.description import ModelDescription
from loramux.router.router import Router
from loramux.text.tokenizer import Tokenizer
from loramux.transport.engine_host import EngineHost
from loramux.transport.reporter import Reporter

NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
"""Each client would spend 30 ms on loading them, to speak plain HTTP."""


def wait_for(condition, timeout_s=120):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def read_metrics(text):
    """Each sample's value, by its name followed by its label values."""
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def read_events(response):
    lines = response.content.split(b"\n")
    return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


class Line:
    """Stands for the network: what crosses it is pickled, and cutting it fails calls in flight."""

    def __init__(self, target):
        self.target, self._calls = target, set()

    def cut(self):
        self.target = None
        for call in self._calls:
            call.cancel()

    def __getattr__(self, method):
        async def call(*arguments):
            if self.target is None:
                raise UnavailableError("cut")
            arguments = pickle.loads(pickle.dumps(arguments))
            task = asyncio.create_task(getattr(self.target, method)(*arguments))
            self._calls.add(task)
            try:
                await asyncio.wait([task])
            finally:
                self._calls.discard(task)
                task.cancel()
            if task.cancelled():
                raise UnavailableError("cut")
            if error := task.exception():
                raise pickle.loads(pickle.dumps(error))
            return pickle.loads(pickle.dumps(task.result()))

        return call


class GatedEngine:
    """Takes `steps_left` steps that give output, so that a test can stop a stream half-way."""

    def __init__(self, engine, steps_left):
        self.engine, self.steps_left = engine, steps_left

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def step(self):
        if self.steps_left <= 0:
            time.sleep(0.002)
            return []
        outputs = self.engine.step()
        self.steps_left -= bool(outputs)
        return outputs


class Replica:
    def __init__(self, name, host, engine, reporter):
        self.name, self.host, self.engine, self.reporter = name, host, engine, reporter
        self.line = Line(host)
        self.reporting = asyncio.create_task(reporter.run(interval_s=0.02))


class Server:
    def __init__(self, model, state_dir, start_engine=Engine.start, garbage_age_s=60, **settings):
        defaults = {"served_name": "base", "device": "cpu", "pool_bytes": "16MiB"}
        defaults["speculation"] = "off"  # tests count on one token a step
        self.settings = Settings.parse(
            {"model": model, "state_dir": state_dir, **defaults, **settings}
        )
        self.description = ModelDescription.load(self.settings.model)
        self.tokenizer = Tokenizer.load(self.description)
        self.replicas = {}
        self._start_engine, self._garbage_age_s = start_engine, garbage_age_s
        self._numbers, self._ingresses = itertools.count(), []
        self._router_line = Line(None)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        self.start_router()
        self.url, self.gateway = self.add_ingress()
        self.http = httpx.Client(base_url=self.url, timeout=120, verify=NO_CERTIFICATES)
        self.client = self.client_for("none")
        for _ in range(self.settings.replicas):
            self.add_replica()
        return self

    def __exit__(self, *_):
        async def stop():
            for gateway, web, serving in self._ingresses:
                serving.cancel()  # uvicorn's own way out sleeps for 0.15 s
                for listening in web.servers:
                    listening.close()
                for connection in list(web.server_state.connections):
                    connection.shutdown()
                await gateway.close()
            for replica in self.replicas.values():
                replica.reporting.cancel()
                await replica.host.stop()
            await self.router.stop()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        self.http.close()
        self.run(stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def run(self, coroutine):
        return self.start(coroutine).result(120)

    def start(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def client_for(self, key, strict=True):
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(verify=NO_CERTIFICATES),
            _strict_response_validation=strict,
        )

    def status(self):
        return self.run(self.router.status())

    def metrics(self):
        return read_metrics(self.run(self.router.metrics()).decode())

    def allow_steps(self, count=math.inf):
        for replica in self.replicas.values():
            replica.engine.steps_left = count

    def wait_until_idle(self):
        """Nothing is leased, queued or running, and no page holds KV."""

        def is_idle():
            status = self.status()
            serving = [each for each in status["replicas"] if each["state"] == "serving"]
            busy = [e["num_running"] + e["num_waiting"] + e["pages"]["kv"] for e in serving]
            return not (status["num_requests"] or status["num_queued"] or any(busy))

        wait_for(is_idle)

    def start_router(self):
        store = open_store(self.settings, self.description)
        names = NameIndex(store, self._garbage_age_s, self.settings.keep_versions)
        self.router = Router(self.settings, names)
        self.run(self.router.start())
        self._router_line.target = self.router

    def kill_router(self):
        async def kill():
            self._router_line.cut()
            await self.router.stop()

        self.run(kill())

    def add_ingress(self):
        async def connect(name):
            return self.replicas[name].line

        async def start():
            store = open_store(self.settings, self.description)
            positions = self.description.spec.max_positions
            gateway = Gateway(
                self.settings, self.tokenizer, positions, store, self._router_line, connect
            )
            config = uvicorn.Config(create_app(gateway), log_config=None, lifespan="off")
            web = uvicorn.Server(config)
            self._ingresses.append((gateway, web, asyncio.create_task(web.serve([listener]))))
            return gateway

        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return f"http://127.0.0.1:{listener.getsockname()[1]}", self.run(start())

    def add_replica(self, steps_left=math.inf):
        async def start():
            name, host = f"replica{next(self._numbers)}", EngineHost(self.settings.step_timeout_s)
            engine = GatedEngine(self._start_engine(self.settings), steps_left)
            await host.start(lambda: engine)
            reporter = Reporter(name, host, self._router_line)
            self.replicas[name] = Replica(name, host, engine, reporter)
            return self.replicas[name]

        replica = self.run(start())
        wait_for(lambda: replica.name in [each["name"] for each in self.status()["replicas"]])
        return replica

    def kill_replica(self, replica):
        async def kill():
            replica.reporting.cancel()
            replica.line.cut()
            await replica.host.stop()

        self.run(kill())
