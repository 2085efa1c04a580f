"""Runs `text/grammar.py`'s trial compilation off the event loop, once for each grammar."""

import asyncio
import hashlib
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

from loramux.text.grammar import Grammar, try_compiling

MAX_PARALLEL_TRIALS = 4
MAX_REMEMBERED = 4096


class GrammarCheck:
    def __init__(self) -> None:
        # Apart from the default threads, so that costly schemas never hold up tokenising.
        self._threads = ThreadPoolExecutor(MAX_PARALLEL_TRIALS, "grammars")
        self._passed: OrderedDict[bytes, None] = OrderedDict()  # least recently used first

    async def write(self, grammar: Grammar) -> str:
        """The grammar's text, for the engine. Raises `RequestError`."""
        text = await asyncio.to_thread(grammar.write)
        digest = hashlib.sha256(text.encode()).digest()
        if digest not in self._passed:
            loop = asyncio.get_running_loop()
            await loop.run_in_executor(self._threads, try_compiling, text, grammar.param)
        self._passed[digest] = None
        self._passed.move_to_end(digest)
        if len(self._passed) > MAX_REMEMBERED:
            self._passed.popitem(last=False)
        return text
