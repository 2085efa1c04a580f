"""Whether a draft pays: how often guesses have been right, against what a row costs a step."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

MAX_DRAFT_ROWS = 256
"""The most drafts in one step, and the most Medusa heads. Buffers are sized for this."""
LEAST_CHANCE = 0.15
"""A step with drafts has small costs of its own, which a less likely one does not repay."""

_MEMORY = 0.97  # what is left of a verdict after each later one
_MOST_RECORDS = 2**16
_UNTRIED = (0.5, 1.0)


@dataclass(frozen=True, kw_only=True)
class DraftLimits:
    max_draft_tokens: int
    always: bool = False
    """Whether to draft whenever there is a guess, whatever it costs."""
    remembers_answers: bool = True
    """Whether a request's answer may guide later ones."""
    balanced_rows: int = 256
    """How many rows take a step as long to compute as one row's weights take to read."""
    dense_weights: int = 1
    expert_weights: int = 0
    """Those of all the experts."""
    expert_density: float = 1.0
    """The share of the experts that one row reads."""

    def count_weights_read(self, num_rows: float) -> float:
        reached = 1 - (1 - self.expert_density) ** num_rows
        return float(self.dense_weights + self.expert_weights * reached)

    def step_cost(self, num_rows: int) -> float:
        """Its time, as a number of weights that could be read in it."""
        computing = num_rows / self.balanced_rows * self.count_weights_read(1)
        return self.count_weights_read(num_rows) + computing

    def count_spare_rows(self, num_rows: int, num_sampled: int) -> int:
        """None in a step that is near to being bound by arithmetic."""
        spare = int(self.balanced_rows / self.expert_density) - num_rows
        return min(spare if spare >= num_sampled else 0, MAX_DRAFT_ROWS)

    def count_most_sampled(self, max_sequences: int) -> int:
        """The most rows, drafts among them, that a step takes logits for."""
        if self.always:
            return max_sequences + MAX_DRAFT_ROWS
        return max(n + self.count_spare_rows(n, n) for n in range(1, max_sequences + 1))


class Acceptance:
    """For each key, the recent share of guessed tokens that were right, if those before were."""

    def __init__(self) -> None:
        self._records: OrderedDict[Hashable, tuple[float, float]] = OrderedDict()

    def chance(self, key: Hashable) -> float:
        hits, trials = self._records.get(key, _UNTRIED)
        return hits / trials

    def record(self, key: Hashable, guessed: Sequence[int], actual: Sequence[int]) -> None:
        hits, trials = self._records.pop(key, _UNTRIED)
        for guess, token_id in zip(guessed, actual, strict=False):
            hits, trials = hits * _MEMORY + (guess == token_id), trials * _MEMORY + 1
            if guess != token_id:
                break
        self._records[key] = hits, trials
        if len(self._records) > _MOST_RECORDS:
            self._records.popitem(last=False)


def share_rows(
    offers: Sequence[tuple[float, int]], num_rows: int, spare_rows: int, limits: DraftLimits
) -> list[int]:
    """How many drafts each sequence gets, from its guess's chance and length.

    The n-th draft of a chain gains chance ** n tokens. The likeliest go first, for as long as each
    adds a larger share to the step's tokens than to its time.
    """
    rows = [
        (chance**depth, index)
        for index, (chance, length) in enumerate(offers)
        for depth in range(1, length + 1)
    ]
    counts, num_tokens = [0] * len(offers), float(len(offers))
    cost = limits.step_cost(num_rows)
    for gain, index in sorted(rows, reverse=True)[:spare_rows]:
        num_rows += 1
        earlier_cost, cost = cost, limits.step_cost(num_rows)
        if not limits.always and gain < max(LEAST_CHANCE, num_tokens * (cost / earlier_cost - 1)):
            break
        counts[index] += 1
        num_tokens += gain
    return counts
