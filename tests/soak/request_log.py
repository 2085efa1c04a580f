"""Holds the request log to what the clients saw, request by request."""

import contextlib
import time
from collections import defaultdict

from tests.api.server import wait_for
from tests.soak import billing


class RequestLog:
    def __init__(self):
        self._answered = {}  # by id: when, and what its line must say

    def note_answered(self, request_id, tenant, version, num_tokens):
        self._answered[request_id] = time.monotonic(), (tenant, version, num_tokens)

    def judge(self, read_lines, losses, tally):
        """A killed ingress may take along the lines of `losses`, but never leave a wrong one."""

        def find_faults():
            logged = defaultdict(list)
            for line in read_lines():
                num_tokens = line["prompt_tokens"] + line["completion_tokens"]
                logged[line["id"]].append((line["tenant"], line["version"], num_tokens))
            return [
                f"Request {request_id} was {told}, and is logged as {logged[request_id]}"
                for request_id, (at, told) in self._answered.items()
                if logged[request_id] != [told]
                and (logged[request_id] or not any(start <= at <= end for start, end in losses))
            ]

        with contextlib.suppress(AssertionError):
            wait_for(lambda: not find_faults(), billing.MOST_LOST_S)
        for fault in find_faults():
            tally.fail("log", fault)
        tally.figures["answers_held_to_the_log"] = len(self._answered)
