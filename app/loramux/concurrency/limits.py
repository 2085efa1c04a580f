"""Limits on a call in a child process, for input that might take all the time or memory.

A thread cannot be stopped inside Rust or a huge multiplication, but a process can:

    forks.call(Limits(wall_s=5, memory_bytes=2**30).apply, function, *arguments)
"""

import resource
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass

from loramux.concurrency.child import Arguments, Result


@dataclass(frozen=True, kw_only=True)
class Limits:
    wall_s: float
    cpu_s: float = 0.0
    """0 is no limit. Unlike the time on the clock, this does not depend on the machine's load."""
    memory_bytes: int

    def apply(self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Make the call. Past a time limit the system kills this process, parent or no parent."""
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if sys.platform == "linux":  # macOS refuses the limit
            resource.setrlimit(resource.RLIMIT_AS, (self.memory_bytes, self.memory_bytes))
        signal.pthread_sigmask(signal.SIG_SETMASK, [])  # a parent's mask and ignores are inherited
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, self.wall_s)
        signal.setitimer(signal.ITIMER_PROF, self.cpu_s)
        try:
            return function(*arguments)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_PROF, 0)
