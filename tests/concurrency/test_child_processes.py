import math
import os
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from loramux.concurrency import child
from loramux.concurrency.fork_server import ChildDiedError, ForkServer
from loramux.concurrency.limits import Limits
from loramux.errors import UnavailableError


@pytest.fixture(scope="module")
def forks():
    with closing(ForkServer(preload=["colorsys"])) as server:
        yield server


def test_a_new_interpreter_makes_one_call_and_its_failure_is_its_exit_status(tmp_path):
    path = tmp_path / "made"
    assert child.start(Path.write_text, path, "é").wait() == 0 and path.read_text() == "é"
    assert child.start(sys.exit, 3).wait() == 3


def test_a_call_gives_its_arrays_or_raises_its_own_error(forks):
    doubled = forks.call(np.multiply, np.arange(10**6), 2)
    assert doubled.flags.writeable and np.array_equal(doubled, np.arange(0, 2 * 10**6, 2))
    with pytest.raises(FileNotFoundError):  # an OSError, yet not the child's death
        forks.call(os.stat, "/no/such/file")


def test_children_start_with_the_modules_that_were_named(forks):
    assert forks.call(eval, "'colorsys' in __import__('sys').modules")
    assert not forks.call(eval, "'torch' in __import__('sys').modules")


def test_limits_stop_a_call_and_leave_the_next_one_alone(forks):
    on_cpu = Limits(wall_s=60, cpu_s=0.1, memory_bytes=2**30)
    assert forks.call(on_cpu.apply, time.sleep, 0.2) is None
    with pytest.raises(ChildDiedError):
        forks.call(on_cpu.apply, math.factorial, 10**7)
    with pytest.raises(ChildDiedError):
        forks.call(Limits(wall_s=0.1, memory_bytes=2**30).apply, time.sleep, 60)
    if sys.platform == "linux":
        with pytest.raises(MemoryError):
            forks.call(on_cpu.apply, bytearray, 2**31)
    assert forks.call(on_cpu.apply, abs, -1) == 1


def test_a_crash_fails_one_call_and_dead_processes_are_replaced():
    with closing(ForkServer()) as forks:
        with pytest.raises(UnavailableError, match="died"):
            forks.call(os._exit, 1)
        child = psutil.Process(forks.call(os.getpid))
        assert forks.call(os.getpid) == child.pid
        child.kill()
        child.wait()
        forks._helper.kill()
        forks._helper.wait()
        assert forks.call(os.getppid) == forks._helper.pid
        child = psutil.Process(forks.call(os.getpid))
    deadline_s = time.monotonic() + 30
    with suppress(psutil.NoSuchProcess):
        while child.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline_s, "a child outlived its server"
            time.sleep(0.01)
