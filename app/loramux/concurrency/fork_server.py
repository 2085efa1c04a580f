"""A pool of child processes that grows in milliseconds.

One helper process imports the slow modules once, and forks a child whenever a call finds none idle.

A GPU's shard reads and packs adapters in one. That work makes thousands of small calls: in threads
they fought the engine's loop for the GIL, and doubled the p99 gap between tokens on an H100.
"""

import importlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from multiprocessing.connection import wait

from loramux.concurrency.child import Arguments, Result, answer_calls, ask, start
from loramux.errors import UnavailableError

_HELPER_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",  # a process with threads cannot safely fork
    "OPENBLAS_NUM_THREADS": "1",
}


class ChildDiedError(UnavailableError):
    """A child process ended in the middle of a call."""


class ForkServer:
    """`preload` names the modules that calls will need. Any number of threads may `call`."""

    def __init__(self, preload: Sequence[str] = ()) -> None:
        self._preload = preload
        self._lock = threading.Lock()
        self._idle: list[socket.socket] = []
        self._start()

    def call(self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Return or raise what `function` does in a child. Everything must pickle."""
        try:
            with ExitStack() as on_failure:
                child = on_failure.enter_context(self._take_idle() or self._fork())
                outcome = ask(child, function, *arguments)
                on_failure.pop_all()
        except (OSError, EOFError) as cause:
            raise ChildDiedError(f"The child process that did the work died: {cause}") from None
        self._idle.append(child)
        return outcome.unwrap()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
        self._requests.close()
        self._helper.kill()
        self._helper.wait()

    def _start(self) -> None:
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._helper = start(
                _fork_children,
                theirs.fileno(),
                self._preload,
                environment=_HELPER_ENVIRONMENT,
                descriptors=[theirs.fileno()],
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


def _fork_children(descriptor: int, preload: Sequence[str]) -> None:
    """The helper process: fork a child for each socket that arrives, until the parent has gone."""
    for module in preload:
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
                    answer_calls(caller)
                finally:
                    os._exit(0)
