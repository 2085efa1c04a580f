"""Holds the server's usage to what the clients saw, name by name."""

import time
from collections import Counter

from tests.api.server import wait_for

MOST_LOST_S = 5.0
"""Of what a killed ingress had answered, and had had room on the disk to store."""


class Billing:
    def __init__(self):
        self._answered = []  # when, the name, and the tokens
        self._most = Counter()

    def note(self, body, was_answered):
        """For every request but those that were told of an error. One cut short may count."""
        name, num_tokens = body["model"] or "base", len(body["prompt"]) + body["max_tokens"]
        self._most[name] += num_tokens
        if was_answered:
            self._answered.append((time.monotonic(), name, num_tokens))

    def judge(self, read_usage, losses, tally):
        """`losses` are the spans of time whose answers a killed ingress may have taken along."""
        least = Counter()
        for at, name, num_tokens in self._answered:
            if not any(start <= at <= end for start, end in losses):
                least[name] += num_tokens

        def count():
            rows = read_usage()
            return Counter(
                {e["adapter"]: e["prompt_tokens"] + e["completion_tokens"] for e in rows}
            )

        try:  # the other ingress stores its last second
            wait_for(lambda: count() >= least, MOST_LOST_S)
        except AssertionError:
            tally.fail("usage", f"Tokens are missing: {least - count()}")
        if excess := (counted := count()) - self._most:
            tally.fail("usage", f"Tokens were counted that nobody asked for: {excess}")
        tally.figures["usage"] = {
            "least": least.total(),
            "counted": counted.total(),
            "most": self._most.total(),
            "names_with_no_leeway": sum(least[name] == most for name, most in self._most.items()),
        }
