"""Work on adapter files, done in other processes.

Reading and packing an adapter makes thousands of small calls. In threads beside a GPU's loop they
fought it for the GIL, and doubled the p99 gap between tokens on an H100. So a GPU's shard keeps one
helper process, which has imported torch, and forks a child whenever a call finds none idle.
"""

import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import wait
from typing import Any, TypeVar

import numpy as np

from loramux.errors import UnavailableError

_Result = TypeVar("_Result")

_HELPER = "import sys; from loramux.concurrency.fork_server import serve; serve(int(sys.argv[1]))"
_HELPER_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",  # a process with threads cannot safely fork
    "OPENBLAS_NUM_THREADS": "1",
}
_PRELOADED = ("loramux.adapters.registry.catalogue", "loramux.adapters.packing")


class ForkServer:
    """Any number of threads may `call` at once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[socket.socket] = []
        self._start()

    def call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        """Return or raise what `function` does in a child. Everything must pickle."""
        try:
            with ExitStack() as on_failure:
                child = on_failure.enter_context(self._take_idle() or self._fork())
                _send(child, (function, arguments))
                result, error = _receive(child)
                on_failure.pop_all()
        except (OSError, EOFError) as cause:
            raise UnavailableError(f"The process that read the adapter died: {cause}") from None
        self._idle.append(child)
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
        self._requests.close()
        self._helper.kill()
        self._helper.wait()

    def _start(self) -> None:
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._helper = subprocess.Popen(
                [sys.executable, "-c", _HELPER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _HELPER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # out of reach of Ctrl-C; it ends when its socket closes
            )

    def _take_idle(self) -> socket.socket | None:
        with self._lock:
            while self._idle:
                child = self._idle.pop()
                if not wait([child], timeout=0):  # only its death makes an idle child readable
                    return child
                child.close()
        return None

    def _fork(self) -> socket.socket:
        """Ask the helper for a child, and return a socket to it."""
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            if self._helper.poll() is not None:
                self.close()
                self._start()
            socket.send_fds(self._requests, [b"!"], [theirs.fileno()])
        ours.setblocking(True)  # whatever default time-out the program has set
        return ours


def serve(descriptor: int) -> None:
    """The helper process: fork a child for each socket that arrives, until the shard has gone."""
    for module in _PRELOADED:
        importlib.import_module(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the system then reaps the children
    requests = socket.socket(fileno=descriptor)
    requests.setblocking(True)
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as caller:
            if os.fork() == 0:
                try:
                    requests.close()
                    caller.setblocking(True)
                    while True:  # until the socket closes
                        _answer(caller)
                finally:
                    os._exit(0)


def _answer(caller: socket.socket) -> None:
    function, arguments = _receive(caller)
    try:
        answer = function(*arguments), None
    except Exception as error:
        _send(caller, (None, error))
    else:
        _send(caller, answer)


def _send(connection: socket.socket, message: object) -> None:
    """A pickle, and after it the memory of its arrays, uncopied."""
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
