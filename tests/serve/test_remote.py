"""Calls to another process, with a stand-in for Ray's handle."""

import asyncio
from functools import partial
from types import SimpleNamespace

import pytest

from loramux.errors import AdapterError, UnavailableError
from loramux_serve import remote


def call(method):
    target = SimpleNamespace(method=method)
    handle = SimpleNamespace(remote=partial(remote.call_locally, target))
    return asyncio.run(remote.Remote(handle, "The router").method())


def test_a_call_that_nobody_takes_ends_in_a_503(monkeypatch):
    monkeypatch.setattr(remote, "MAX_OUTAGE_S", 0.01)
    with pytest.raises(UnavailableError, match="The router did not answer: TimeoutError"):
        call(asyncio.Event().wait)


@pytest.mark.parametrize(
    ("raised", "arrives_as", "message"),
    [
        (AdapterError("no such rank"), AdapterError, "^no such rank$"),
        (KeyError("a bug"), UnavailableError, "did not answer: KeyError: 'a bug'"),
        (asyncio.CancelledError(), UnavailableError, "The router dropped a call"),
    ],
)
def test_our_errors_arrive_as_themselves_and_others_as_a_503(raised, arrives_as, message):
    async def fail():
        raise raised

    with pytest.raises(arrives_as, match=message):
        call(fail)
