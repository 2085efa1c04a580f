"""Adds drafts to a step's decodes, and learns from how they fared.

A draft is a guessed token that runs as one more row. It is accepted if it equals the token sampled
at its position, so the output is that of plain decoding.

A step is planned while the last one's drafts are still *unsure*. The host plans as if none were
accepted, reserves pages as if all were, and sends a guess long enough for either. The device moves
each chunk on by the number that it accepted:

    position    7   8   9  10  11  12  13
    step n      x   d   d                    x is known, and d are drafts
    step n+1        x   d   d                as planned, and as run if no draft was accepted
    step n+1                x   d   d        as run if both were
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from loramux.engine.messages import EngineCounters, Output
from loramux.engine.scheduling.adapter_manager import Adapter
from loramux.engine.scheduling.drafting import drafters
from loramux.engine.scheduling.drafting.drafters import Drafter, Guess
from loramux.engine.scheduling.drafting.policy import (
    LEAST_CHANCE,
    MAX_DRAFT_ROWS,
    Acceptance,
    DraftLimits,
    share_rows,
)
from loramux.engine.scheduling.plan import Chunk, Draft, Verdict
from loramux.engine.scheduling.sequence import NEVER, Sequence
from loramux.results import TokenLogprobs

_HEADS = ("heads", 0)
_SEARCHES_PER_STEP = 32  # for sequences that nothing has been guessing well
_STEPS_BETWEEN_TRIALS = 32  # of Medusa heads that have not been paying

MakeRoom = Callable[[Sequence, int, int], bool]
"""Gives a sequence pages for a chunk from one position up to another, if there are any."""


@dataclass
class _Drafting:
    """What is kept about a sequence while it has a batch slot."""

    drafters: list[Drafter]
    text: str = ""
    next_search: int = 0
    from_heads: Guess | None = None
    """What its heads left on the device. That step's commit fills in the tokens."""
    heads_step: int = 0


@dataclass
class Attempt:
    """One chunk's part in speculation."""

    index: int
    chunk: Chunk
    sequence: Sequence
    num_unsure: int
    guesses: list[Guess] = field(default_factory=list)
    """All are scored, which costs no row."""
    best: Guess | None = None
    chance: float = 0.0
    num_drafts: int = 0
    next_guess: Guess | None = None

    @property
    def num_skipped(self) -> int:
        """How far the device moved the chunk on. Known once the step before has been committed."""
        return len(self.sequence.token_ids) - 1 - self.chunk.first_position

    @property
    def drafts(self) -> list[int]:
        """Likewise."""
        position = len(self.sequence.token_ids)
        return self.best.from_position(position)[: self.num_drafts] if self.best else []


class Speculator:
    def __init__(
        self, limits: DraftLimits, long_rope_threshold: int | None, counters: EngineCounters
    ) -> None:
        self._limits, self._counters = limits, counters
        self._long_rope_threshold = long_rope_threshold or NEVER
        self._answers = drafters.Answers()
        self._acceptance = Acceptance()
        self._states: dict[Sequence, _Drafting] = {}
        self._num_steps = 0

    def add_drafts(
        self,
        work: list[tuple[Chunk, Sequence]],
        budget: int,
        default_heads: Adapter | None,
        make_room: MakeRoom,
    ) -> tuple[list[Draft], dict[Sequence, Attempt]]:
        """Lengthen chunks of `work` in place, by at most `budget` rows in all."""
        limits, num_rows = self._limits, sum(chunk.num_tokens for chunk, _ in work)
        num_sampled = sum(chunk.samples for chunk, _ in work)
        spare = MAX_DRAFT_ROWS if limits.always else limits.count_spare_rows(num_rows, num_sampled)
        self._num_steps += 1
        attempts = [
            Attempt(index, chunk, sequence, sequence.num_unsure)
            for index, (chunk, sequence) in enumerate(work)
            if chunk.samples and (spare or sequence.num_unsure)
        ]
        rest = 0 if limits.always else num_sampled // _SEARCHES_PER_STEP
        offers = [self._gather(each, rest) if spare else (0.0, 0) for each in attempts]
        counts = share_rows(offers, num_rows, min(spare, budget), limits)
        heads = self._choose_heads(attempts, default_heads, num_rows) if spare else {}

        drafts = []
        for attempt, count in zip(attempts, counts, strict=True):
            chunk, sequence, guess = attempt.chunk, attempt.sequence, []
            # One token further than it writes, so that the chunk after it has its pages too.
            end = sequence.num_tokens + attempt.num_unsure + count
            if count and make_room(sequence, chunk.first_position, end):
                assert attempt.best
                attempt.num_drafts = count
                sequence.num_unsure += count
                work[attempt.index] = chunk._replace(num_tokens=1 + count), sequence
                if attempt.best.kind != _HEADS:
                    guess = attempt.best.from_position(chunk.first_position + 1)
            slot = heads.get(attempt.index, 0)
            if attempt.num_drafts or attempt.num_unsure or slot:
                follows = attempt.num_unsure > 0
                drafts.append(Draft(attempt.index, attempt.num_drafts, follows, guess, slot))
        return drafts, {attempt.sequence: attempt for attempt in attempts}

    def settle(
        self, attempt: Attempt, verdict: Verdict, token_id: int, logprobs: TokenLogprobs | None
    ) -> list[Output]:
        """Give a sequence its accepted drafts, and then the token that followed them."""
        sequence, num_accepted = attempt.sequence, len(verdict.accepted)
        tokens = [*verdict.accepted, (token_id, logprobs)]
        actual, position = [each for each, _ in tokens], len(sequence.token_ids)
        for guess in attempt.guesses:
            key = self._key(sequence, guess.kind)
            self._acceptance.record(key, guess.from_position(position), actual)
        if attempt.next_guess:
            attempt.next_guess.start = position + len(actual)
            attempt.next_guess.token_ids = verdict.guesses
        sequence.num_unsure -= attempt.num_drafts
        sequence.num_tokens += num_accepted
        sequence.num_computed_tokens += num_accepted

        outputs = []
        for number, (each, each_logprobs) in enumerate(tokens):
            outputs.append(sequence.accept(each, each_logprobs))
            if number < num_accepted:
                outputs[-1] = outputs[-1]._replace(was_drafted=True)
            if outputs[-1].is_last:
                break
        if attempt.num_drafts:
            num_used = min(num_accepted, len(outputs))
            outputs[-1] = outputs[-1]._replace(num_rejected_drafts=attempt.num_drafts - num_used)
            self._counters.draft_tokens += attempt.num_drafts
            self._counters.accepted_draft_tokens += num_used
        return outputs

    def stop(self, sequence: Sequence) -> None:
        """It has left its batch slot, for good or not."""
        self._states.pop(sequence, None)
        has_answer = len(sequence.token_ids) > sequence.num_prompt_tokens + 1
        if sequence.finished and has_answer and self._limits.remembers_answers:
            self._answers.add(_owner(sequence), sequence.token_ids, sequence.num_prompt_tokens)

    def _gather(self, attempt: Attempt, rest: int) -> tuple[float, int]:
        """Ask every drafter. Returns the best guess's chance, and how many drafts it can give."""
        sequence, first_draft = attempt.sequence, attempt.chunk.first_position + 1
        state = self._states.get(sequence) or self._start(sequence)
        from_heads = state.from_heads if state.heads_step == self._num_steps - 1 else None
        if attempt.chunk.num_tokens > 1 or first_draft <= sequence.num_prompt_tokens:
            return 0.0, 0
        offers = [(from_heads, len(from_heads.token_ids))] if from_heads else []
        searches = self._num_steps >= state.next_search
        if searches:
            state.text += drafters.as_text(sequence.token_ids[len(state.text) :])
            num_unknown = first_draft - len(state.text) + attempt.num_unsure
            for drafter in state.drafters:
                if guess := drafter.guess(state.text, num_unknown + self._limits.max_draft_tokens):
                    offers.append((guess, len(guess.token_ids) - num_unknown))

        length = 0
        for guess, available in offers:
            attempt.guesses.append(guess)
            chance = self._acceptance.chance(self._key(sequence, guess.kind))
            if available > 0 and (attempt.best is None or chance > attempt.chance):
                attempt.best, attempt.chance, length = guess, chance, available
        if searches and (attempt.chance < LEAST_CHANCE or attempt.best is from_heads):
            state.next_search = self._num_steps + 1 + rest
        end = min(sequence.final_length, NEVER if sequence.long_rope else self._long_rope_threshold)
        room = end - sequence.num_tokens - attempt.num_unsure
        return attempt.chance, max(min(length, self._limits.max_draft_tokens, room), 0)

    def _choose_heads(
        self, attempts: list[Attempt], default: Adapter | None, num_rows: int
    ) -> dict[int, int]:
        """For each chunk whose Medusa heads run, the adapter slot that holds them."""
        holders = [_find_heads(attempt.sequence, default) for attempt in attempts]
        num_users, limits = Counter(holders), self._limits
        is_trial = limits.always or self._num_steps % _STEPS_BETWEEN_TRIALS == 0
        chosen, heads_left = {}, MAX_DRAFT_ROWS
        for attempt, holder in zip(attempts, holders, strict=True):
            heads = holder.info.heads if holder and holder.info else None
            if holder is None or heads is None:
                continue
            count = min(heads.num_heads, limits.max_draft_tokens)
            chance = self._acceptance.chance(self._key(attempt.sequence, _HEADS))
            gain = sum(chance**depth for depth in range(1, count + 1))
            cost = heads.num_weights / limits.step_cost(num_rows) * len(attempts)
            pays = chance >= attempt.chance and gain >= LEAST_CHANCE + cost / num_users[holder]
            if (pays or is_trial) and count <= heads_left:
                heads_left -= count
                chosen[attempt.index] = holder.slot
                attempt.next_guess = Guess(_HEADS, NEVER, [0] * count)
                state = self._states[attempt.sequence]
                state.from_heads, state.heads_step = attempt.next_guess, self._num_steps
        return chosen

    def _start(self, sequence: Sequence) -> _Drafting:
        sources: list[Drafter] = [
            drafters.OwnNgrams(),
            drafters.EarlierAnswers(self._answers, _owner(sequence)),
        ]
        if predicted := sequence.request.predicted_token_ids:
            sources.insert(0, drafters.Prediction(predicted, sequence.num_prompt_tokens))
        self._states[sequence] = _Drafting(sources)
        return self._states[sequence]

    @staticmethod
    def _key(sequence: Sequence, kind: tuple[str, int]) -> Hashable:
        return _owner(sequence), kind


def _owner(sequence: Sequence) -> Hashable:
    """Guesses and acceptance show in a reply, so they are shared only as cached prefixes are."""
    request = sequence.request
    return request.tenant, request.cache_salt, request.adapter and request.adapter.version


def _find_heads(sequence: Sequence, default: Adapter | None) -> Adapter | None:
    own = sequence.adapter
    return own if own and own.info and own.info.heads else default
