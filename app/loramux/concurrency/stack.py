"""A call with a stack of known size, for native code that recurses as deep as its input."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from loramux.concurrency.child import Arguments, Result

_setting = threading.Lock()  # the size of new threads' stacks belongs to the whole process


def call_with_stack(
    stack_bytes: int, function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    with ThreadPoolExecutor(1) as thread:
        with _setting:
            usual = threading.stack_size(stack_bytes)
            try:
                result = thread.submit(function, *arguments)
            finally:
                threading.stack_size(usual)
        return result.result()
