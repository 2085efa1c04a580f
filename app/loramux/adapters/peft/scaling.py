"""Each module's rank and scale, from `r`, `lora_alpha` and the patterns that override them."""

import math
import re
import time
from collections.abc import Mapping

import regex

from loramux.adapters.files import CONFIG, refusal
from loramux.adapters.peft.config import AdapterConfig

MAX_PATTERN_CHARACTERS = 500_000
_MAX_REPEATS = 10_000
_MATCH_TIMEOUT_S = 1.0
_TOTAL_TIMEOUT_S = 10.0
_SIMPLIFY = "Write rank_pattern and alpha_pattern with plain module names"

_Rules = list[tuple[regex.Pattern[str], float]]


class Scaling:
    """The patterns are an untrusted party's regexes, so their size and their time are bounded."""

    def __init__(self, config: AdapterConfig, added_prefix: str) -> None:
        """`added_prefix` begins our paths, but not those that PEFT matched in training."""
        if sum(map(len, [*config.rank_pattern, *config.alpha_pattern])) > MAX_PATTERN_CHARACTERS:
            cause = f"its patterns are over the limit of {MAX_PATTERN_CHARACTERS:,} characters"
            raise refusal(CONFIG, cause, _SIMPLIFY)
        self._config, self._added_prefix = config, added_prefix
        self._spent_s = 0.0
        self._ranks = self._compile(config.rank_pattern)
        self._alphas = self._compile(config.alpha_pattern)

    def at(self, path: str) -> tuple[int, float]:
        """The rank and the scale of the module or parameter at `path`."""
        config, path = self._config, path.removeprefix(self._added_prefix)
        lora_rank = int(self._first_match(self._ranks, path, config.r))
        alpha = self._first_match(self._alphas, path, config.lora_alpha)
        return lora_rank, alpha / (math.sqrt(lora_rank) if config.use_rslora else lora_rank)

    def _compile(self, patterns: Mapping[str, float]) -> _Rules:
        rules = []
        for key, value in patterns.items():
            started = time.thread_time()
            rules.append((_compile_pattern(key), value))
            self._charge(started)
        return rules

    def _first_match(self, rules: _Rules, path: str, default: float) -> float:
        for pattern, value in rules:
            started = time.thread_time()
            try:
                if pattern.match(path, timeout=_MATCH_TIMEOUT_S, concurrent=False):
                    return value
            except TimeoutError:
                self._spent_s = math.inf
            finally:
                self._charge(started)
        return default

    def _charge(self, started: float) -> None:
        self._spent_s += time.thread_time() - started
        if self._spent_s > _TOTAL_TIMEOUT_S:
            raise refusal(CONFIG, "its patterns take too long to match", _SIMPLIFY)


def _compile_pattern(key: str) -> regex.Pattern[str]:
    """A key matches whole dotted components at the end of a path."""
    # Compiling has no time-out, and unrolls repeats like {999}, so their counts are bounded first.
    # White space and comments are refused because they could hide a count from this search.
    counts = re.findall(r"\{(\d+)", key)
    if re.search(r"[\s#]", key) or sum(_log10(count) for count in counts) > math.log10(
        _MAX_REPEATS
    ):
        cause = f"the pattern {key[:80]!r} holds white space or repeats too often"
        raise refusal(CONFIG, cause, _SIMPLIFY)
    try:
        return regex.compile(rf"(.*\.)?({key})$", cache_pattern=False)
    except Exception as error:  # besides its own error, regex lets out several built-in ones
        raise refusal(CONFIG, f"{key[:80]!r} is not a regex ({error})", _SIMPLIFY) from None


def _log10(digits: str) -> float:
    return math.log10(max(float(digits), 1.0))
