"""Lets a loader's thread trade one message with the same read on every other shard.

Only the stepping threads may talk to each other, so the messages travel with the engine's polls.
"""

import queue
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Generic, TypeVar

Message = TypeVar("Message")


class Exchange(Generic[Message]):
    """Each shard posts once for each read of a version."""

    def __init__(self, num_shards: int) -> None:
        self._num_shards = num_shards
        self._outgoing: queue.SimpleQueue[tuple[str, Message]] = queue.SimpleQueue()
        self._received: defaultdict[str, dict[int, Message]] = defaultdict(dict)
        self._replies: dict[str, Future[list[Message]]] = {}
        self._closed: Future[list[Message]] = Future()

    def post(self, version: str, message: Message) -> Future[list[Message]]:
        reply = Future[list[Message]]()
        if self._num_shards == 1:
            reply.set_result([message])
        else:
            self._replies[version] = reply
            self._outgoing.put((version, message))
        return reply

    def wait(self, reply: Future[list[Message]]) -> list[Message]:
        """Every shard's message, in the shards' order."""
        return wait([reply, self._closed], return_when=FIRST_COMPLETED).done.pop().result()

    def take(self) -> list[tuple[str, Message]]:
        """What was posted here since the last call. Every shard's must then be delivered."""
        return [self._outgoing.get() for _ in range(self._outgoing.qsize())]

    def deliver(self, sender: int, messages: Iterable[tuple[str, Message]]) -> None:
        for version, message in messages:
            self._received[version][sender] = message
            if len(self._received[version]) == self._num_shards:
                by_sender = self._received.pop(version)
                self._replies.pop(version).set_result([by_sender[i] for i in sorted(by_sender)])

    def close(self) -> None:
        """Make every wait raise, now or later."""
        self._closed.set_exception(RuntimeError("the engine has closed"))
