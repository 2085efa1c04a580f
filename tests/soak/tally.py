"""What happened in a soak, and where it fell short."""

import time
from collections import Counter

BARS = {
    "answers": "no wrong token, and no answer from a stale version",
    "hangs": "no hung request",
    "errors": "no error but those documented for a fault under way",
    "usage": "usage never too high, and short only of a killed ingress's last seconds",
    "log": "one true line in the request log for each answer, with the same exception",
    "pages": "every page back at the end",
    "memory": "flat memory",
    "descriptors": "flat file descriptors",
    "coverage": "everything that it means to provoke has happened",
}
_JUDGED_WITH = {
    "usage": "usage",
    "log": "answers_held_to_the_log",
    "pages": "left_at_the_end",
    "memory": "processes",
    "descriptors": "processes",
}
_MOST_EXAMPLES = 10


class Tally:
    def __init__(self):
        self.counts = Counter()
        self.figures = {}
        self.failures = {bar: [] for bar in BARS}
        self._started_at = time.monotonic()

    def say(self, text):
        print(f"[{time.monotonic() - self._started_at:6.1f} s] {text}", flush=True)

    def keep_largest(self, name, value):
        self.figures[name] = max(self.figures.get(name, 0), float(f"{value:.3g}"))

    def fail(self, bar, text):
        self.failures[bar].append(text)
        if len(self.failures[bar]) <= _MOST_EXAMPLES:
            self.say(f"FAILED {bar}: {text}")

    def report(self):
        failures = {bar: len(texts) for bar, texts in self.failures.items()}
        for bar, figure in _JUDGED_WITH.items():
            if figure not in self.figures:
                failures[bar] = None
        return {
            "passed": not any(self.failures.values()),
            "failures": failures,
            "examples": [text for each in self.failures.values() for text in each[:_MOST_EXAMPLES]],
            "counts": dict(sorted(self.counts.items())),
            **self.figures,
        }
