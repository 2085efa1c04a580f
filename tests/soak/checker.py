"""Picks the answers to check, and checks them in other processes while the traffic runs."""

import asyncio
import multiprocessing
import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor

CHECKS_PER_S_PER_PROCESS = 5

_reference = None


class Checker:
    def __init__(self, base, tally):
        num_processes = max(1, len(os.sched_getaffinity(0)) // 4)
        spawn = multiprocessing.get_context("spawn")
        self._processes = ProcessPoolExecutor(num_processes, spawn, _start, (base,))
        self._interval_s = 1 / (CHECKS_PER_S_PER_PROCESS * num_processes)
        self._most_pending = 2 * num_processes
        self._tally, self._pending, self._next_at = tally, set(), 0.0

    def offer(self, answer, label, route, disturbed):
        """An answer that a fault may have `disturbed` is always checked, and others in passing."""
        is_due = time.monotonic() >= self._next_at and len(self._pending) < self._most_pending
        if disturbed or is_due:
            self._next_at = time.monotonic() + self._interval_s
            self._pending.add(task := asyncio.create_task(self._check(answer, label, route)))
            task.add_done_callback(self._pending.remove)

    async def finish(self):
        await asyncio.gather(*self._pending)

    def close(self):
        for task in self._pending:
            task.cancel()
        self._processes.shutdown(cancel_futures=True)

    async def _check(self, answer, label, route):
        try:
            fault, error = await asyncio.wrap_future(self._processes.submit(_check, answer))
        except Exception as failure:
            self._tally.fail("answers", f"{label} could not be checked: {failure!r}")
            return
        self._tally.counts.update({f"checked {route}": 1, "checked_tokens": answer.num_tokens})
        self._tally.keep_largest("largest_error", error)
        if fault:
            self._tally.fail("answers", f"{label}: {fault}")


def _start(base):
    global _reference
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    import torch

    from tests.soak.reference import Reference

    torch.set_num_threads(1)
    _reference = Reference(base)


def _check(answer):
    return answer.check(_reference)
