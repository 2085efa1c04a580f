"""Steps an engine until one call's work is done, on a thread that Ctrl-C stops between steps."""

import threading
from collections.abc import Sequence
from functools import partial

from tqdm import tqdm

from loramux.concurrency.interruptible import InterruptibleThread
from loramux.engine.engine import Engine
from loramux.engine.messages import Request
from loramux.progress import BAR_DELAY_S
from loramux.standby import Standby
from loramux.text.transcript import Transcript

Work = Sequence[tuple[Request, Transcript]]


class Driver(InterruptibleThread):
    def __init__(self, engine: Engine) -> None:
        super().__init__("loramux-engine")
        self._engine = engine

    def complete(self, work: Work, progress: bool) -> None:
        """Fill each transcript. After an error or an interrupt, no request stays in the engine."""
        self.run(partial(self._complete, work, progress))

    def give_back(self, parts: frozenset[str]) -> None:
        """Be without just these parts of the device's memory."""

        def change(_: threading.Event) -> None:
            self._engine.settle()
            self._engine.stand_by(Standby(given_back=parts))

        self.run(change)

    def finish_transfers(self) -> None:
        def step_until_idle(interrupted: threading.Event) -> None:
            while self._engine.has_work and not interrupted.is_set():
                self._engine.step()

        self.run(step_until_idle)

    def _complete(self, work: Work, progress: bool, interrupted: threading.Event) -> None:
        self._engine.standby.check_awake()
        unfinished = {request.id: transcript for request, transcript in work}
        bar = tqdm(total=len(work), unit="prompt", delay=BAR_DELAY_S, disable=not progress or None)
        try:
            for request, _ in work:
                self._engine.add(request)
            while unfinished and not interrupted.is_set():
                for output in self._engine.step():
                    transcript = unfinished.get(output.request_id)
                    if transcript is None:  # a stop string came earlier among this step's tokens
                        continue
                    transcript.add(output)
                    if transcript.finish_reason:
                        self._engine.abort(output.request_id)  # a stop string is news to the engine
                        del unfinished[output.request_id]
                        bar.update()
        finally:
            bar.close()
            for request_id in unfinished:
                self._engine.abort(request_id)
