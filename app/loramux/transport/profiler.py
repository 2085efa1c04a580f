"""Records a torch profile of some of an engine's steps, as a Chrome trace.

    recording = Recording(on_gpu=True, max_steps=10, max_seconds=5)
    recording.start()
    while not recording.stopped.done():
        outputs = recording.step(engine.step)
        recording.stop_if_over()
    trace = recording.export()

torch records the CPU operators of the thread that starts the profile, so `start`, `step` and the
stop belong on the engine's thread. On a GPU it also records the kernels. A trace holds names and
times: no tensor's shape or content, and no prompt.
"""

import gzip
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple, TypeVar

from loramux.errors import TooLargeError, UnavailableError

MAX_STEPS = 100
MAX_SECONDS = 30.0
MAX_TRACE_BYTES = 256 * 2**20
"""Before compression."""

_Result = TypeVar("_Result")


class Trace(NamedTuple):
    gzipped_json: bytes
    num_steps: int


class Recording:
    """If the profiler fails, `export` raises: the engine's thread never does."""

    def __init__(self, on_gpu: bool, max_steps: int, max_seconds: float) -> None:
        # Not at the top: a replica's own process imports this module, and never loads torch.
        from torch.profiler import ProfilerActivity, profile, record_function

        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
        self._profile, self._label = profile(activities=activities), record_function
        self._max_steps, self._max_seconds = max_steps, max_seconds
        self._num_steps = 0
        self.stopped: Future[None] = Future()

    def start(self) -> None:
        try:
            self._profile.start()
        except Exception as error:
            self.stopped.set_exception(error)
        self._ends_at = time.monotonic() + self._max_seconds

    def step(self, take_step: Callable[[], _Result]) -> _Result:
        self._num_steps += 1
        with self._label("Engine.step"):
            return take_step()

    def stop_if_over(self) -> None:
        if self._num_steps >= self._max_steps or time.monotonic() >= self._ends_at:
            self.stop()

    def stop(self) -> None:
        if not self.stopped.done():
            try:
                self._profile.stop()
                self.stopped.set_result(None)
            except Exception as error:
                self.stopped.set_exception(error)

    def export(self) -> Trace:
        try:
            self.stopped.result()
            with tempfile.TemporaryDirectory(prefix="loramux-profile-") as folder:
                path = Path(folder, "trace.json")
                self._profile.export_chrome_trace(str(path))
                num_bytes = path.stat().st_size
                content = path.read_bytes() if num_bytes <= MAX_TRACE_BYTES else None
        except Exception as error:
            raise UnavailableError(f"The profiler failed: {error}") from None
        if content is None:
            raise TooLargeError(
                f"The trace of {self._num_steps} steps takes {num_bytes} bytes, and the limit is "
                f"{MAX_TRACE_BYTES}. Ask for fewer steps",
                "steps",
            )
        return Trace(gzip.compress(content, compresslevel=1), self._num_steps)
