"""The one way to talk to a child process: send it a function and its arguments.

A call travels as a pickle, which names its function by module. So the child needs no table of
commands, and mypy checks the arguments as for any other call.

    start(function, *arguments)       a new interpreter that makes this one call, then exits
    ask(socket, function, *arguments) one call in a child that runs `answer_calls`

`multiprocessing` would not do: it runs the user's script again, or forks a process with threads.
"""

import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NoReturn, TypeVar, TypeVarTuple, cast

import numpy as np

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

_MAIN = "import pickle, sys; pickle.load(sys.stdin.buffer)()"


@dataclass(frozen=True)
class Outcome(Generic[Result]):
    """What a call returned or raised, which is told apart from a failure to reach the child."""

    value: Result | None = None
    error: Exception | None = None

    def unwrap(self) -> Result:
        if self.error:
            raise self.error
        return cast(Result, self.value)


def start(
    function: Callable[[*Arguments], object],
    *arguments: *Arguments,
    environment: Mapping[str, str] | None = None,
    descriptors: Sequence[int] = (),
) -> subprocess.Popen[bytes]:
    """The child imports from where this process does, and inherits only `descriptors`."""
    call = pickle.dumps(partial(function, *arguments))
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", _MAIN, function.__module__],  # the last is a label for `ps`
        stdin=subprocess.PIPE,
        pass_fds=descriptors,
        env={**os.environ, **(environment or {}), "PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C interrupts the parent's call, and leaves the child whole
    )
    assert process.stdin
    with process.stdin:
        process.stdin.write(call)
    return process


def ask(
    child: socket.socket, function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Outcome[Result]:
    """Raises `OSError` or `EOFError` if the child dies."""
    _send(child, partial(function, *arguments))
    return cast(Outcome[Result], _receive(child))


def answer_calls(parent: socket.socket) -> NoReturn:
    """The child's side of `ask`. Raises `EOFError` once the parent has closed its socket."""
    while True:
        _send(parent, _make(_receive(parent)))


def _make(call: Callable[[], Result]) -> Outcome[Result]:
    try:
        return Outcome(call())
    except Exception as error:
        return Outcome(error=error.with_traceback(None))


def _send(connection: socket.socket, message: object) -> None:
    """The number and sizes of the parts, a pickle, and then the memory of its arrays, uncopied."""
    arrays: list[pickle.PickleBuffer] = []
    parts = [memoryview(pickle.dumps(message, 5, buffer_callback=arrays.append))]
    parts += [array.raw() for array in arrays]
    connection.sendall(np.array([len(parts), *map(len, parts)], np.int64).tobytes())
    for part in parts:
        connection.sendall(part)


def _receive(connection: socket.socket) -> Any:
    """Arrays are written straight into their final place, while the GIL is released."""

    def receive_exactly(size: int) -> np.typing.NDArray[np.uint8]:
        data = rest = np.empty(size, np.uint8)
        while len(rest):
            count = connection.recv_into(rest.data, 0, socket.MSG_WAITALL)
            if count == 0:
                raise EOFError("it sent no whole answer")
            rest = rest[count:]
        return data

    (num_parts,) = receive_exactly(8).view(np.int64)
    pickled, *arrays = map(receive_exactly, receive_exactly(8 * num_parts).view(np.int64))
    return pickle.loads(pickled.data, buffers=arrays)
