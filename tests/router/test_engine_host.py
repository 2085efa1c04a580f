"""What shard 0 keeps for an ingress, and how it reports a step that hangs or fails."""

import asyncio
import threading

import pytest

from loramux import SamplingParams
from loramux.engine.messages import Request
from loramux.errors import UnavailableError
from loramux.transport.engine_host import EngineHost
from tests.api.echo_engine import EchoEngine

PROMPT = list(range(50, 70))


def run_host(test, **options):
    async def main():
        host = EngineHost(**{"step_timeout_s": 60, **options})
        engine = EchoEngine(type("Settings", (), {"max_sequences": 8}))
        await host.start(lambda: engine)
        await host.open("ingress")
        async with asyncio.timeout(60):
            await test(host, engine)
        await host.stop()

    asyncio.run(main())


def request(max_tokens):
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
    return Request(id="r", prompt_token_ids=PROMPT, params=params)


def test_outputs_are_repeated_until_they_are_acknowledged():
    async def test(host, _):
        await host.send("ingress", [request(5)], [])
        while len((await host.poll("ingress", 0)).rows) < 5:
            await asyncio.sleep(0)
        assert [row[1] for row in (await host.poll("ingress", 3)).rows] == PROMPT[3:5]
        assert (await host.report(None)).num_undelivered == 2

    run_host(test)


def test_a_silent_ingress_has_its_requests_aborted():
    async def test(host, engine):
        await host.send("ingress", [request(10**9)], [])
        while (await host.report(None)).num_undelivered or engine.has_work:
            await asyncio.sleep(0.01)
        with pytest.raises(UnavailableError, match="silent"):
            await host.poll("ingress", 0)

    run_host(test, silence_limit_s=0.1)


@pytest.mark.parametrize("cause", ["more than 0.5 s", "ZeroDivisionError"])
def test_a_hung_or_failed_step_fails_reports_and_polls(cause):
    released = threading.Event()

    async def test(host, engine):
        engine.step = (lambda: 1 / 0) if "Error" in cause else (lambda: released.wait() and [])
        await host.send("ingress", [request(5)], [])
        polling = asyncio.create_task(host.poll("ingress", 0))
        with pytest.raises(UnavailableError, match=cause):
            while await host.report(None):
                await asyncio.sleep(0.01)
        with pytest.raises(UnavailableError, match=cause):
            await polling
        released.set()

    run_host(test, step_timeout_s=60 if "Error" in cause else 0.5)
