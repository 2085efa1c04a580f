"""The child processes that run what nobody has vouched for: chat templates and schemas."""

import atexit
import functools

from loramux.concurrency.fork_server import ForkServer

MEMORY_LIMIT_BYTES = 2**30


@functools.cache
def sandbox() -> ForkServer:
    """One for the whole process, started by the first call."""
    forks = ForkServer(preload=["loramux.text.chat.traits", "loramux.text.grammar"])
    atexit.register(forks.close)
    return forks
