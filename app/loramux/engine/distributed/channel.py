"""Small Python messages among the shards, pickled and broadcast through gloo."""

import pickle
from typing import Any, TypeVar

import torch

Message = TypeVar("Message")

_FIRST_MESSAGE_BYTES = 16384  # a decode step's plan fits, and so takes one broadcast


class Channel:
    """Every shard must make the matching call, in the same order. With no group there is one."""

    def __init__(self, group: Any = None) -> None:
        self._group = group

    def send(self, message: object) -> None:
        """Give `message` to every other shard, which must call `receive`."""
        if self._group is not None:
            payload = pickle.dumps(message)
            self._broadcast(self._group.rank(), len(payload).to_bytes(8) + payload)

    def receive(self, sender: int) -> Any:
        return pickle.loads(self._broadcast(sender, b""))

    def all_gather(self, message: Message) -> list[Message]:
        """Every shard's `message`, on every shard."""
        if self._group is None:
            return [message]
        messages = []
        for sender in range(self._group.size()):
            if sender == self._group.rank():
                self.send(message)
                messages.append(message)
            else:
                messages.append(self.receive(sender))
        return messages

    def _broadcast(self, sender: int, framed: bytes) -> bytearray:
        """A fixed number of bytes, which begin with the length; then any that did not fit."""
        data = bytearray(framed.ljust(_FIRST_MESSAGE_BYTES, b"\0"))
        first = torch.frombuffer(data, dtype=torch.uint8)[:_FIRST_MESSAGE_BYTES]
        self._group.broadcast(first, sender).wait()
        size = 8 + int.from_bytes(data[:8])
        if size > _FIRST_MESSAGE_BYTES:
            data = data.ljust(size, b"\0")
            rest = torch.frombuffer(data, dtype=torch.uint8)[_FIRST_MESSAGE_BYTES:]
            self._group.broadcast(rest, sender).wait()
        return data[8:size]
