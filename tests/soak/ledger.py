"""Which versions, or sides, each name may have pointed to, and until when, as clients can tell."""

import math
import time
from collections import defaultdict

from tests.soak.adapters import make_files, version_of

ABSENT = "absent"
"""In place of a version: the name does not exist."""


class Ledger:
    """A change whose reply is lost stays possible until the name's next change is confirmed."""

    def __init__(self):
        self.numbers = {}
        """Each version's adapter number."""
        self._possible_until = defaultdict(dict)

    def make_adapter(self, number):
        """Return its files and its version."""
        files = make_files(number)
        self.numbers[version := version_of(files)] = number
        return files, version

    def history(self, name):
        """In the order in which each first came."""
        return list(self._possible_until[name])

    def current(self, name):
        return {each for each, until in self._possible_until[name].items() if until == math.inf}

    def expect(self, name, versions):
        """From now on `name` points to one of these."""
        possible_until = self._possible_until[name]
        possible_until |= dict.fromkeys(self.current(name), time.monotonic())
        possible_until |= dict.fromkeys(versions, math.inf)

    def allows(self, name, version, since):
        return self._possible_until[name].get(version, -math.inf) >= since
