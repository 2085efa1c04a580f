"""Holds the server's usage to what the clients saw, for each tenant and adapter."""

import time
from collections import Counter

from tests.api.server import wait_for

MOST_LOST_S = 5.0
"""Of what a killed ingress had answered, and had had room on the disk to store."""


class Billing:
    def __init__(self):
        self._answered = []  # when, the account, and the tokens
        self._most = Counter()

    def note_answered(self, account, num_tokens):
        """An account is a tenant and an adapter."""
        self._most[account] += num_tokens
        self._answered.append((time.monotonic(), account, num_tokens))

    def note_cut_short(self, account, most_tokens):
        """It may count, unlike a request that was told of an error."""
        self._most[account] += most_tokens

    def judge(self, read_usage, losses, tally):
        """`losses` are the spans of time whose answers a killed ingress may have taken along."""
        least = Counter()
        for at, account, num_tokens in self._answered:
            if not any(start <= at <= end for start, end in losses):
                least[account] += num_tokens

        def count():
            rows = read_usage()
            return Counter(
                {
                    (e["tenant"], e["adapter"]): e["prompt_tokens"] + e["completion_tokens"]
                    for e in rows
                }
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
            "accounts_with_no_leeway": sum(
                least[account] == most for account, most in self._most.items()
            ),
        }
