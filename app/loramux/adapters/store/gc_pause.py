"""For reading much of the store at once."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pausing_gc() -> Iterator[None]:
    """The collector would walk the new objects again and again, for half of the time or more."""
    if not gc.isenabled():  # perhaps by another thread, which then also ends the pause
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
